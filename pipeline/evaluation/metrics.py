"""Accuracy, calibration error and confidence intervals.

scipy.stats is imported inside functions, because it is slow to import.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.scores import SplitPredictions

_CALIBRATION_BIN_COUNT = 15


class CalibrationBins(NamedTuple):
    """The non-empty, equal-width confidence bins."""

    image_counts: NDArray[np.int64]
    correct_counts: NDArray[np.int64]
    mean_confidences: NDArray[np.float64]


def compute_accuracy_interval(correct_count: int, image_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval."""
    from scipy.stats import binomtest

    low, high = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    return float(low), float(high)


def compute_calibration_bins(
    confidences: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> CalibrationBins:
    bin_ids = (confidences * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
    _, bin_indices, image_counts = np.unique(bin_ids, return_inverse=True, return_counts=True)
    return CalibrationBins(
        image_counts,
        np.bincount(bin_indices[is_correct], minlength=len(image_counts)),
        np.bincount(bin_indices, confidences) / image_counts,
    )


def compute_calibration_error(
    confidences: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> float:
    """Return the expected calibration error: |confidence - accuracy|, weighted by bin size."""
    bins = compute_calibration_bins(confidences, is_correct)
    errors = np.abs(bins.mean_confidences * bins.image_counts - bins.correct_counts)
    return float(errors.sum() / len(is_correct))


def compute_metrics(predictions: SplitPredictions) -> dict[str, float | None]:
    """Return a split's metrics. Accuracy is top-1, before the unknown threshold, or None."""
    is_correct = predictions.is_correct
    if not len(is_correct):
        return {"accuracy": None, "images": 0}
    true_labels = [prediction.label for prediction in predictions.answers]
    _, classes = np.unique(true_labels, return_inverse=True)
    low, high = compute_accuracy_interval(int(is_correct.sum()), len(is_correct))
    fractions = {
        "accuracy": is_correct.mean(),
        "accuracy_low": low,
        "accuracy_high": high,
        # scikit-learn's balanced_accuracy_score would allocate a classes x classes matrix.
        "balanced_accuracy": (np.bincount(classes, is_correct) / np.bincount(classes)).mean(),
        "calibration_error": compute_calibration_error(predictions.confidence, is_correct),
        "unknown_rate": np.mean([prediction.is_unknown for prediction in predictions.answers]),
    }
    rounded_fractions = {name: round(float(value), 6) for name, value in fractions.items()}
    return {**rounded_fractions, "images": len(is_correct)}
