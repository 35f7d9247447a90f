import numpy as np
import pytest

from serving.engine import drift
from serving.engine.decision import DecisionRule

RULE = DecisionRule(["a", "b", "c"])


def draw_sample(rng, count, shift=0, outlier_count=0, weights=(5, 4, 1), confidence_shape=5):
    classes = rng.choice(3, count, p=np.divide(weights, sum(weights)))
    embeddings = rng.normal(size=(count, 300)) + 1
    embeddings[:, :30] += shift
    embeddings[:outlier_count] *= -1
    confidences = rng.beta(confidence_shape, 1, count)
    return drift.DriftSample.from_observations(
        drift.create_observation(RULE, embedding, RULE.labels[index], confidence, 1)
        for embedding, index, confidence in zip(embeddings, classes, confidences, strict=True)
    )


def detect_signals(seed, **changes):
    rng = np.random.default_rng(seed)
    reference = drift.DriftSample.from_reference(draw_sample(rng, 120).to_reference())
    return drift.detect_drift(reference, draw_sample(rng, 200, **changes)).drifted_signals


def test_identical_distributions_rarely_raise_an_alarm():
    assert sum(bool(detect_signals(seed)) for seed in range(40)) <= 1


@pytest.mark.parametrize(
    ("changes", "signal"),
    [
        ({"shift": 0.5}, "embeddings"),
        ({"outlier_count": 40}, "outliers"),
        ({"weights": (2, 4, 4)}, "labels"),
        ({"confidence_shape": 2}, "confidence"),
    ],
)
def test_each_kind_of_change_raises_its_signal(changes, signal):
    assert signal in detect_signals(0, **changes)


def test_constant_samples_are_not_drift():
    observation = drift.create_observation(RULE, np.ones(3), "a", 1, 1)
    sample = drift.DriftSample.from_observations([observation] * 20)

    assert drift.detect_drift(sample, sample).drifted_signals == []


def test_sketch_is_stable_across_releases():
    sketch = drift.create_observation(RULE, np.ones(4), "a", 1, 1).sketch

    assert sketch[:5].tolist() == [0.5, -0.5, -0.5, 0.5, 0.0]
