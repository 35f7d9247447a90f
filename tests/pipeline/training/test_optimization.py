import numpy as np
import pytest

from pipeline.models.framework import keras, tf
from pipeline.params.candidate import Candidate
from pipeline.training import update_rules
from pipeline.training.schedules import (
    compute_plateau_factor,
    compute_rate_factor,
    generate_epoch_batches,
)


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_fused_update_matches_keras(name):
    rng = np.random.default_rng(0)
    actual, reference = (keras.Variable(np.ones((3, 4), "f")) for _ in range(2))
    pairs = [(getattr(update_rules, name), actual), (getattr(keras.optimizers, name), reference)]
    optimizers = [
        (optimizer_class(0.1, weight_decay=0.1), weight) for optimizer_class, weight in pairs
    ]

    for gradient in rng.normal(size=(5, 3, 4)).astype("f"):
        for optimizer, weight in optimizers:
            optimizer.apply([tf.constant(gradient)], [weight])

    np.testing.assert_allclose(actual.numpy(), reference.numpy(), atol=1e-5)


@pytest.mark.parametrize("shape", [(72, 8), (8, 40)])
def test_orthogonalization_approximates_svd_orthogonal_factor(shape):
    matrix = np.random.default_rng(0).normal(0, 1e-4, shape).astype("f")
    left, _, right = np.linalg.svd(matrix, full_matrices=False)

    scales = (
        left.T @ update_rules.orthogonalize_matrix(tf.constant(matrix), "float32").numpy() @ right.T
    )

    np.testing.assert_allclose(scales, np.diag(np.diag(scales)), atol=1e-3)
    np.testing.assert_allclose(np.diag(scales), 1, atol=0.35)


def test_cosine_schedule_matches_keras():
    reference = keras.optimizers.schedules.CosineDecay(1.0, decay_steps=90)

    actual = [compute_rate_factor(Candidate(warmup=0.1), step, 100) for step in range(100)]

    assert 0 < actual[0] < actual[9] < 1
    np.testing.assert_allclose(actual[10:], [reference(step) for step in range(90)], atol=1e-6)


def test_inverse_time_decay_matches_keras():
    reference = keras.optimizers.schedules.InverseTimeDecay(1.0, decay_steps=1, decay_rate=0.01)
    candidate = Candidate(schedule="inverse_time", rate_decay=0.01, warmup=0)

    actual = [compute_rate_factor(candidate, step, 50) for step in range(50)]

    np.testing.assert_allclose(actual, [reference(step) for step in range(50)], atol=1e-6)


def test_plateau_factor_matches_keras():
    losses = [5, 4, 4, 4.5, 3, 3.1, 2.9, 3, 3, 3, 3, 3, 3, 3]
    candidate = Candidate(learning_rate=1, plateau={"patience": 2, "factor": 0.5, "floor": 0.1})
    model = keras.Sequential()
    model.compile(keras.optimizers.SGD(1.0))
    reference = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_lr=0.1, min_delta=0)
    reference.set_model(model)

    for epoch, loss in enumerate(losses, start=1):
        reference.on_epoch_end(epoch, {"val_loss": loss})
        rate = float(model.optimizer.learning_rate)
        assert compute_plateau_factor(candidate, losses[:epoch]) == pytest.approx(rate)
    assert rate == pytest.approx(0.1)


def test_epoch_covers_every_example_unless_classes_are_balanced():
    classes = np.repeat([0, 1], [90, 10])

    unbalanced = generate_epoch_batches(
        classes, Candidate(batch_size=16, balance_classes=False), epoch=0
    )
    balanced = generate_epoch_batches(classes, Candidate(batch_size=16), epoch=0)

    assert set(unbalanced.ravel()) == set(range(100))
    assert classes[balanced].mean() == pytest.approx(0.5, abs=0.03)


def test_long_epoch_reshuffles_each_pass():
    candidate = Candidate(batch_size=10, epoch_steps=15, balance_classes=False)

    passes = generate_epoch_batches(np.zeros(50, int), candidate, epoch=0).reshape(3, 50)

    assert (np.sort(passes) == np.arange(50)).all()
    assert (passes[0] != passes[1]).any()
