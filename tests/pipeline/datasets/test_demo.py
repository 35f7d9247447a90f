"""The demo stage, which populates data/ only if it is missing or empty."""

import shutil
from pathlib import Path

import pytest

from pipeline.artifacts.data_version import read_data_version
from pipeline.datasets.demo import DEMO_VERSION
from serving.common.yaml_files import read_yaml
from tests.support.environment import REPOSITORY, run_command
from tests.support.images import write_color_dataset


@pytest.fixture
def fresh_clone():
    for name in ("pipeline", "serving"):
        shutil.copytree(REPOSITORY / name, name)
    Path(".dvc").mkdir()
    dvc_files = ("dvc.yaml", "data.dvc", ".dvcignore", ".dvc/config")
    for name in (*dvc_files, "params.yaml", "constraints.txt", ".gitignore"):
        shutil.copy(REPOSITORY / name, name)
    run_command("git", "init", "--quiet")


def test_data_dvc_has_two_deps():
    # With a single dep, DVC treats the file as an import and replaces data/.
    assert len(read_yaml(REPOSITORY / "data.dvc")["deps"]) == 2


@pytest.mark.usefixtures("fresh_clone")
def test_fresh_clone_installs_demo_without_changing_data_dvc():
    result = run_command("dvc", "repro", "preprocess")

    assert "40 classes: 278 train, 40 validation, 40 test, 0 skipped." in result.stderr
    assert read_data_version(Path("data.dvc")) == DEMO_VERSION
    assert Path("data.dvc").read_text() == (REPOSITORY / "data.dvc").read_text()
    held_out = {path.read_bytes() for path in Path("images").iterdir()}
    assert len(held_out) == 40
    assert not held_out & {path.read_bytes() for path in Path("data").rglob("*.pgm")}


@pytest.mark.usefixtures("fresh_clone")
def test_demo_never_replaces_user_data():
    user_paths = sorted(write_color_dataset(Path("data"), red=3, blue=3).rglob("*"))

    run_command("dvc", "repro", "--force", "preprocess")

    assert sorted(Path("data").rglob("*")) == user_paths
    assert read_data_version(Path("data.dvc")) != DEMO_VERSION

    for name in ("data", "build", ".dvc/cache"):
        shutil.rmtree(name)
    assert "run `dvc pull`" in run_command("dvc", "repro", "preprocess", expect=255).stderr
    assert not Path("data").exists()
