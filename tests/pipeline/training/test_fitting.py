from pathlib import Path

import numpy as np
import pytest

from pipeline.models.framework import keras
from pipeline.training.data_loaders import create_image_loader
from serving.errors import UserError
from tests.support.images import (
    TINY_NETWORK,
    generate_image,
    make_params,
    preprocess_dataset,
    write_color_dataset,
)
from tests.support.training import export_model, fit_model


@pytest.fixture
def dataset():
    write_color_dataset(Path("data"), red=20, blue=20)
    return preprocess_dataset()


def test_early_stopping_restores_best_epoch():
    # Random labels make the validation loss rise early.
    for index in range(60):
        path = Path("data", "ab"[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        generate_image(index).save(path)
    dataset = preprocess_dataset()
    params = make_params({"layers": [{"dense": 32}], "epochs": 200, "patience": 3, "warmup": 0})

    fitted = fit_model(params, dataset)

    losses = [epoch["validation_loss"] for epoch in fitted.state.history]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 200
    validation = dataset.get_examples("validation")
    logits, _ = fitted.head(fitted.backbone(dataset.shards.read(validation.tensors)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(validation.classes, logits)
    assert float(loss) == pytest.approx(min(losses), abs=1e-5)


def test_class_balancing_learns_class_with_one_percent_of_images():
    write_color_dataset(Path("data/train"), red=200, blue=2)
    write_color_dataset(Path("data/val"), start=500, red=10, blue=10)
    params = make_params(TINY_NETWORK | {"epochs": 2}, preprocess={"size": 16, "test": 0})

    assert (
        fit_model(params, preprocess_dataset(params)).state.history[-1]["validation_accuracy"]
        >= 0.95
    )


def test_non_finite_loss_raises_error_naming_learning_rate(dataset):
    params = make_params({"layers": [{"dense": 8}] * 3, "optimizer": "sgd", "learning_rate": 1e30})

    with pytest.raises(UserError, match=r"learning_rate: the loss became (nan|inf) at step"):
        fit_model(params, dataset)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns_and_exports_as_float32(dataset, precision):
    params = make_params(TINY_NETWORK | {"precision": precision})
    fitted = fit_model(params, dataset)

    assert fitted.backbone.layers[-1].compute_dtype == precision.removeprefix("mixed_")
    assert export_model(params, dataset, fitted).validation.is_correct.all()


def test_step_limit_ends_run_mid_epoch_and_plateau_reduces_rate(dataset):
    # The rate is too low to change the loss, so every epoch after the first is a plateau.
    settings = {"steps": 8, "epoch_steps": 3, "learning_rate": 1e-20, "plateau": {"patience": 1}}

    state = fit_model(make_params(settings | {"schedule": "constant", "warmup": 0}), dataset).state

    assert state.step == 8
    rates = [epoch["learning_rate"] * 1e20 for epoch in state.history]
    assert rates == pytest.approx([1, 1, 0.1])


def test_sigmoid_classifier_trains_until_stop_below(dataset):
    settings = {"classifier": "sigmoid", "stop_below": 0.3, "epochs": 50, "optimizer": "muon"}
    params = make_params(TINY_NETWORK | settings | {"precision": "float32"})

    fitted = fit_model(params, dataset)

    *previous_losses, final_loss = (epoch["validation_loss"] for epoch in fitted.state.history)
    assert final_loss < 0.3 <= min(previous_losses)
    validation = dataset.get_examples("validation")
    kernel, bias = fitted.head.get_weights()
    logits = fitted.backbone(dataset.shards.read(validation.tensors)) @ kernel + bias
    loss = keras.losses.BinaryCrossentropy(from_logits=True)(validation.classes[:, None], logits)
    assert float(loss) == pytest.approx(final_loss, abs=1e-5)
    assert export_model(params, dataset, fitted).validation.is_correct.all()


def test_sigmoid_classifier_rejects_three_classes():
    write_color_dataset(Path("data"), red=3, green=3, blue=3)

    with pytest.raises(UserError, match="sigmoid requires 2 classes, got 3"):
        fit_model(make_params({"classifier": "sigmoid"}), preprocess_dataset())


def test_disk_loader_yields_same_batches_as_memory_loader(dataset):
    examples = dataset.get_examples("train")
    batch_indices = np.random.default_rng(0).integers(0, 28, (9, 4))
    memory_loader = create_image_loader(dataset.shards, examples)

    disk_loader = create_image_loader(dataset.shards, examples, max_memory_bytes=0)

    assert callable(disk_loader.inputs)
    np.testing.assert_equal(
        list(disk_loader.iterate_batches(batch_indices)),
        list(memory_loader.iterate_batches(batch_indices)),
    )
