import json
import logging
from pathlib import Path

import numpy as np
import pytest

from pipeline.params.candidate import Candidate
from pipeline.training.checkpoints import Checkpoint, CheckpointSchedule, compute_checkpoint_id
from tests.support.images import (
    TINY_NETWORK,
    make_params,
    preprocess_dataset,
    write_color_dataset,
)
from tests.support.training import fit_model

SAVE_EVERY_STEP = CheckpointSchedule(min_interval_seconds=0, max_time_fraction=float("inf"))
VERSION_1_SETTINGS = {
    "layers": [
        {"conv": 4, "batch_norm": True},
        {"pool": 2},
        {"residual": [{"conv": 4}]},
        {"global_pool": "average"},
        {"dropout": 0.3},
        {"dense": 6},
    ],
    "augment": {"rotate": 20},
    "plateau": {"patience": 2},
    "epochs": 6,
    "batch_size": 8,
    "precision": "float32",
}


@pytest.fixture
def dataset():
    write_color_dataset(Path("data"), red=20, blue=20)
    return preprocess_dataset()


def flatten_weights(fitted):
    weights = [*fitted.backbone.get_weights(), *fitted.head.get_weights()]
    return np.concatenate([weight.ravel() for weight in weights])


def test_resumed_run_matches_uninterrupted_run(dataset, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    layers = [*TINY_NETWORK["layers"], {"dropout": 0.3}]
    params = make_params(TINY_NETWORK | {"layers": layers, "augment": {"rotate": 20}})
    uninterrupted = fit_model(params, dataset)

    def interrupt_run(epoch, _metrics):
        if epoch == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_model(params, dataset, interrupt_run, checkpoint_schedule=SAVE_EVERY_STEP)
    epochs = []
    resumed = fit_model(params, dataset, lambda epoch, _: epochs.append(epoch))

    assert "Resuming at step 19 of 32" in caplog.text
    assert epochs == list(range(1, 9))
    np.testing.assert_allclose(flatten_weights(resumed), flatten_weights(uninterrupted), atol=1e-5)
    assert not list(Path(".facecli/checkpoints").iterdir())


def test_checkpoint_accumulates_elapsed_time_across_resumes():
    schedule = CheckpointSchedule(get_time=lambda: now, get_cpu_time=lambda: 2 * now)
    for start_time, save_times in ((100, (110, 130)), (5000, (5007,))):
        now = start_time
        checkpoint = Checkpoint(Path("checkpoint.npz"), [], schedule)
        state, _ = checkpoint.restore()
        for now in save_times:  # noqa: B007
            checkpoint.save_if_due(state, [])

    state, _ = checkpoint.restore()

    assert (state.earlier_seconds, state.earlier_cpu_seconds) == (37, 74)


@pytest.mark.parametrize(
    ("settings", "backbone_id", "version_1_id"),
    [
        (VERSION_1_SETTINGS, None, "5c0191fe1ca47e695f27d5ae"),
        (
            {"backbone": "resnet18", "trial": {"against": "vgg16"}},
            "backbone-id",
            "25a35dee420af17a8e702e57",
        ),
    ],
)
def test_checkpoint_id_matches_version_1(settings, backbone_id, version_1_id):
    assert compute_checkpoint_id(Candidate(**settings), "dataset-id", backbone_id) == version_1_id


def test_training_resumes_from_version_1_checkpoint_layout(dataset, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    # The array shapes and JSON keys of a checkpoint that version 1 wrote for these settings.
    model_shapes = [
        (2,),
        (3, 3, 3, 4),
        *[(4,)] * 4,
        (3, 3, 4, 4),
        (4,),
        (2,),
        (4, 6),
        (6,),
        (6, 2),
        (2,),
    ]
    trainable_shapes = [(3, 3, 3, 4), (4,), (4,), (3, 3, 4, 4), (4,), (4, 6), (6,), (6, 2), (2,)]
    optimizer_shapes = [(), (), *(shape for shape in trainable_shapes for _ in range(2))]
    metrics = {"train_loss": 0.5, "validation_loss": 0.4, "validation_accuracy": 1.0}
    state = {
        "step": 23,
        "loss_sum": 1.0,
        "accuracy_sum": 2.5,
        "history": [metrics] * 5,
        "best_epoch": 1,
        "earlier_seconds": 60.0,
        "earlier_cpu_seconds": 90.0,
    }
    params = make_params(VERSION_1_SETTINGS)
    checkpoint_id = compute_checkpoint_id(params.models["net"], dataset.id, None)
    Path(".facecli/checkpoints").mkdir(parents=True)
    arrays = [np.ones(shape, "i") for shape in model_shapes + optimizer_shapes]
    np.savez(f".facecli/checkpoints/{checkpoint_id}", *arrays, position=json.dumps(state))

    fitted = fit_model(params, dataset)

    assert "Resuming at step 23 of 24" in caplog.text
    assert fitted.state.history[:-1] == state["history"]
    assert fitted.state.earlier_seconds == 60
    np.testing.assert_allclose(fitted.head.get_weights()[0], 1, atol=0.01)
