from pathlib import Path

import numpy as np
import pytest

from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, TrainingRecord
from pipeline.models.network import BACKBONE_LAYER, build_backbone
from pipeline.models.transfer import require_dependency
from pipeline.params.loading import load_params
from pipeline.scaffold.project import create_project
from serving.common.yaml_files import read_yaml
from serving.errors import UserError
from tests.support.environment import run_command
from tests.support.images import TINY_NETWORK, make_params, preprocess_dataset, write_color_dataset
from tests.support.training import export_model, fit_model

SOURCE = Path("source_project/build/trained/net")
AUGMENTED = TINY_NETWORK | {"augment": {"flip": True}, "size": 12, "precision": "float32"}


def write_project(params, **record):
    """Write the outputs of `dvc repro` that transfer reads."""
    record = {"run_id": "0123456789", "git_commit": None, "input_shape": (16, 16, 3), **record}
    TrainingRecord(name="net", candidate=params.models["net"], **record).write(SOURCE)
    Path("source_project/params.yaml").touch()
    Path("source_project/metrics.json").write_text('{"model": "net"}')


@pytest.fixture
def untrained_source():
    params = make_params(AUGMENTED)
    write_project(params)
    np.savez(
        SOURCE / BACKBONE_WEIGHTS_FILE,
        *build_backbone(params.models["net"], (16, 16, 3)).get_weights(),
    )


def test_transfer_copies_source_weights_and_fine_tunes_at_backbone_rate():
    write_color_dataset(Path("data"), red=10, blue=10)
    source = fit_model(make_params(AUGMENTED), preprocess_dataset())
    source.save(SOURCE)
    write_project(make_params(AUGMENTED))
    write_color_dataset(Path("data"), green=10)
    dataset = preprocess_dataset()
    images = dataset.shards.read(dataset.get_examples("train").tensors)
    frozen_params = make_params({"backbone": "source_project", "learning_rate": 0.05})
    tuned_params = make_params({"backbone": str(SOURCE), "fine_tune": True, "epochs": 3})

    backbone = build_backbone(frozen_params.models["net"], (16, 16, 3))
    np.testing.assert_allclose(backbone(images), source.backbone(images), atol=1e-5)
    assert export_model(frozen_params, dataset).validation.is_correct.mean() >= 0.8

    fitted = fit_model(tuned_params, dataset)
    pairs = zip(
        source.backbone.get_weights(),
        fitted.backbone.get_layer(BACKBONE_LAYER).get_weights(),
        strict=True,
    )
    kernel_change, *batch_norm_changes = (np.abs(before - after).max() for before, after in pairs)
    assert 0 < kernel_change < 2e-4
    assert not any(batch_norm_changes)
    assert export_model(tuned_params, dataset, fitted).parity_gap < 1e-4


def test_init_adds_source_weights_to_train_dependencies(untrained_source, monkeypatch):
    write_color_dataset(Path("images"), red=3, blue=3)
    Path("recipe.yaml").write_text(
        "models: {a: {backbone: source_project}, b: {backbone: source_project}}"
    )
    weights = (SOURCE / BACKBONE_WEIGHTS_FILE).read_bytes()

    create_project(Path("target_project"), Path("images"), "recipe.yaml", [])

    monkeypatch.chdir("target_project")
    (copied_directory,) = {Path(candidate.backbone) for candidate in load_params().models.values()}
    assert copied_directory == Path("pretrained/net-01234567")
    assert (copied_directory / BACKBONE_WEIGHTS_FILE).read_bytes() == weights
    assert "pretrained" in read_yaml(Path("dvc.yaml"))["stages"]["train"]["do"]["deps"]
    tracked = run_command("git", "ls-files").stdout
    assert "pretrained.dvc" in tracked
    assert BACKBONE_WEIGHTS_FILE not in tracked
    require_dependency(copied_directory)
    with pytest.raises(UserError, match="not a dependency of the train stage"):
        require_dependency(".." / SOURCE)


@pytest.mark.parametrize(
    ("modify_source", "settings", "message"),
    [
        (lambda: Path("source_project/metrics.json").unlink(), {}, "has no trained model"),
        (lambda: (SOURCE / BACKBONE_WEIGHTS_FILE).unlink(), {}, "does not exist: run `dvc pull`"),
        (
            lambda: (SOURCE / BACKBONE_WEIGHTS_FILE).write_text("truncated"),
            {},
            "corrupt or does not match",
        ),
        (lambda: (SOURCE / "record.json").write_text("{"), {}, "invalid training record"),
        (
            lambda: write_project(make_params({"backbone": "resnet18"})),
            {},
            "use backbone: resnet18",
        ),
        (lambda: write_project(make_params(), is_transferred=True), {}, "transferred from another"),
        (lambda: write_project(make_params(), input_shape=(16, 16, 1)), {}, "set preprocess.grey"),
        (lambda: None, {"size": 32}, r"trained at \[16, 16\]"),
        (lambda: None, {"backbone_output": "conv2d"}, "must be null"),
    ],
)
def test_invalid_source_is_rejected_with_reason(untrained_source, modify_source, settings, message):
    modify_source()

    with pytest.raises(UserError, match=message):
        build_backbone(
            make_params({"backbone": "source_project", **settings}).models["net"], (16, 16, 3)
        )


def test_stored_record_is_readable_without_its_backbone_directory():
    Path("checkpoint").mkdir()
    write_project(make_params({"backbone": "checkpoint"}))
    Path("checkpoint").rmdir()

    assert TrainingRecord.read(SOURCE).candidate.backbone == "checkpoint"
    with pytest.raises(UserError, match="neither a known backbone nor a directory"):
        make_params({"backbone": "checkpoint"})
