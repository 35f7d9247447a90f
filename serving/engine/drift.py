"""Two-sample tests of new images against the reference sample in a model file."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from serving.common.vectors import Vectors, l2_normalize
from serving.engine.classification import ImageResult
from serving.engine.decision import DecisionRule
from serving.runtime.model_reference import DriftReference

FALSE_ALARM_RATE = 0.01
# The tests take quadratic time, and already detect small shifts at this size.
MAX_SAMPLE_SIZE = 500
MIN_SAMPLE_SIZE = 20
UNKNOWN_CLASS = -1

_SKETCH_WIDTH = 256
_PERMUTATION_COUNT = 1999
_NEIGHBOR_COUNT = 3
_OUTLIER_QUANTILE = 0.95


class Observation(NamedTuple):
    """One image's subject, reduced to the values that the tests need."""

    sketch: Vectors
    class_index: int  # of the predicted label, or UNKNOWN_CLASS
    confidence: float


@dataclass(frozen=True)
class DriftReport:
    p_values: dict[str, float]  # by signal

    @property
    def drifted_signals(self) -> list[str]:
        """The signals that are significant after a Bonferroni correction."""
        threshold = FALSE_ALARM_RATE / len(self.p_values)
        return [signal for signal, p_value in self.p_values.items() if p_value <= threshold]


@dataclass(frozen=True)
class DriftSample:
    sketches: Vectors
    classes: NDArray[np.int64]
    confidences: NDArray[np.float64]

    @classmethod
    def from_observations(cls, observations: Iterable[Observation]) -> Self:
        return cls(*map(np.array, zip(*observations, strict=True)))

    @classmethod
    def from_reference(cls, reference: DriftReference) -> Self:
        sketches = np.frombuffer(reference.sketches, "<f2").reshape(len(reference.classes), -1)
        classes, confidences = np.array(reference.classes), np.array(reference.confidences)
        return cls(sketches.astype(np.float32), classes, confidences)

    def to_reference(self) -> DriftReference:
        return DriftReference(
            sketches=self.sketches.astype("<f2").tobytes(),
            classes=self.classes.tolist(),
            confidences=self.confidences.tolist(),
        )

    def compute_distances(self, sketches: Vectors) -> Vectors:
        """Return the mean distance from each sketch to its nearest neighbors in this sample."""
        return _average_nearest(_compute_squared_distances(sketches, self.sketches))


def observe_image(result: ImageResult, rule: DecisionRule) -> Observation | None:
    """Return the observation of an image, or of its primary face. Return None if it has no face."""
    index = result.find_primary_index(rule.min_face_size)
    if index is None or result.embeddings is None:
        return None
    label, confidence = result.predictions[index].top[0]
    return create_observation(
        rule, result.embeddings[index], label, confidence, result.similarities[index]
    )


def create_observation(
    rule: DecisionRule, embedding: Vectors, label: str, confidence: float, similarity: float
) -> Observation:
    # `--no-unknown` and `--min-confidence` must not look like a change in the label mix.
    class_index = rule.labels.index(label) if rule.is_known(similarity) else UNKNOWN_CLASS
    return Observation(_sketch_embedding(embedding), class_index, confidence)


def _sketch_embedding(embedding: Vectors) -> Vectors:
    """Reduce the L2-normalized embedding with a count sketch, which about preserves distances.

    The projection is fixed. One fitted to the reference would fit new images worse, and so would
    report drift where there is none.
    """
    signs = _get_sketch_signs(len(embedding))
    padded = np.zeros(signs.size, np.float32)
    padded[: len(embedding)] = l2_normalize(embedding)
    return (padded.reshape(signs.shape) * signs).sum(axis=0)


def detect_drift(reference: DriftSample, sample: DriftSample) -> DriftReport:
    """Test the hypothesis that both samples come from one distribution."""
    from scipy import stats

    pooled = np.concatenate([reference.sketches, sample.sketches])
    squared_distances = _compute_squared_distances(pooled, pooled)
    count = len(reference.sketches)
    # One-sided, because only lower confidence is harmful, and a refit raises it.
    confidence_test = stats.mannwhitneyu(
        sample.confidences, reference.confidences, alternative="less"
    )
    return DriftReport(
        {
            "embeddings": _test_mean_discrepancy(squared_distances, count),
            "outliers": _test_outlier_rate(squared_distances, count),
            "labels": _test_label_mix(reference.classes, sample.classes),
            "confidence": float(np.nan_to_num(confidence_test.pvalue, nan=1)),
        }
    )


def _test_mean_discrepancy(squared_distances: Vectors, reference_count: int) -> float:
    """Return the permutation p-value of the maximum mean discrepancy, with a Gaussian kernel."""
    total = len(squared_distances)
    kernel = np.exp(-squared_distances / max(float(np.median(squared_distances)), 1e-6))
    is_reference = np.arange(total) < reference_count
    weights = np.where(is_reference, 1 / reference_count, -1 / (total - reference_count))
    assignments = np.tile(weights.astype(np.float32), (_PERMUTATION_COUNT + 1, 1))
    assignments[1:] = np.random.default_rng(0).permuted(assignments[1:], axis=1)
    discrepancies = ((assignments @ kernel) * assignments).sum(axis=1)
    return float((discrepancies >= discrepancies[0] - 1e-7).mean())


def _test_outlier_rate(squared_distances: Vectors, reference_count: int) -> float:
    """Return Fisher's p-value for new images lying far from the reference more often."""
    from scipy import stats

    to_reference = squared_distances[:, :reference_count].copy()
    np.fill_diagonal(to_reference[:reference_count], np.inf)
    distances = _average_nearest(to_reference)
    # A pooled quantile keeps the table's margins fixed, as the test assumes.
    is_outlier = distances > np.quantile(distances, _OUTLIER_QUANTILE)
    groups = is_outlier[reference_count:], is_outlier[:reference_count]
    table = [[group.sum(), (~group).sum()] for group in groups]
    return float(stats.fisher_exact(table, "greater").pvalue)


def _test_label_mix(reference_classes: NDArray[np.int64], classes: NDArray[np.int64]) -> float:
    """Return a Monte Carlo chi-square p-value, which stays valid for rare labels."""
    from scipy import stats

    groups = np.repeat([0, 1], [len(reference_classes), len(classes)])
    table = stats.contingency.crosstab(groups, np.concatenate([reference_classes, classes])).count
    if table.shape[1] == 1:
        return 1.0
    method = stats.MonteCarloMethod(n_resamples=_PERMUTATION_COUNT, rng=np.random.default_rng(0))
    return float(stats.chi2_contingency(table, correction=False, method=method).pvalue)


def _compute_squared_distances(first: Vectors, second: Vectors) -> Vectors:
    squared_norms = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return (squared_norms - 2 * first @ second.T).clip(min=0).astype(np.float32)


def _average_nearest(squared_distances: Vectors) -> Vectors:
    nearest = np.partition(squared_distances, _NEIGHBOR_COUNT - 1, axis=1)[:, :_NEIGHBOR_COUNT]
    return np.sqrt(nearest).mean(axis=1, dtype=np.float32)


@cache
def _get_sketch_signs(width: int) -> Vectors:
    # Stored references depend on these signs, and NumPy's generators may change between releases.
    size = -(-width // _SKETCH_WIDTH) * _SKETCH_WIDTH
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"facecli").digest(size // 8), np.uint8))
    return (2 * bits.astype(np.float32) - 1).reshape(-1, _SKETCH_WIDTH)
