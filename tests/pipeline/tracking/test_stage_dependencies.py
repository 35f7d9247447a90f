"""The `deps` in dvc.yaml: imported code and local weights."""

from pathlib import Path

import grimp
import pytest

from pipeline.tracking.stage_dependencies import update_weight_dependencies
from serving.common.yaml_files import read_yaml
from tests.support.environment import REPOSITORY
from tests.support.images import make_params


def read_dependencies(stages_file, stage):
    entry = read_yaml(stages_file)["stages"][stage]
    return entry.get("do", entry)["deps"]


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph(
        "pipeline", "serving", exclude_type_checking_imports=True, cache_dir=None
    )


@pytest.mark.parametrize("stage", ["preprocess", "train", "export", "select", "report"])
def test_stage_dependencies_cover_transitive_imports(import_graph, stage):
    dependencies = read_dependencies(REPOSITORY / "dvc.yaml", stage)
    code_paths = [path for path in dependencies if path.startswith(("pipeline/", "serving/"))]
    assert [path for path in code_paths if not (REPOSITORY / path).exists()] == []

    module = f"pipeline.stages.{stage}"
    # The package itself only dispatches to the stages.
    modules = {module, *import_graph.find_upstream_modules(module)} - {"pipeline.stages"}
    prefixes = [Path(path).with_suffix("") for path in code_paths]
    assert {
        name for name in modules if not any(map(Path(*name.split(".")).is_relative_to, prefixes))
    } == set()


def test_weight_dependencies_track_params():
    stages_file = Path("dvc.yaml")
    stages_file.write_text(original_text := (REPOSITORY / stages_file).read_text())
    Path("weights").mkdir()
    for name in ("weights/config.json", "old.onnx", "new.onnx"):
        Path(name).touch()

    for embedder in ("old.onnx", "new.onnx"):
        faces = {"enabled": True, "embedder": embedder}
        params = make_params({"backbone": "weights"}, faces=faces, preprocess={"size": 112})
        update_weight_dependencies(stages_file, params)

        dependencies = read_dependencies(stages_file, "preprocess")
        assert [path for path in dependencies if path.endswith(".onnx")] == [embedder]
        assert read_dependencies(stages_file, "train").count("weights") == 1

    update_weight_dependencies(stages_file, make_params())
    assert stages_file.read_text() == original_text
