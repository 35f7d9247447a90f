"""The trade-off between precision and coverage that a confidence threshold sets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.scores import SplitPredictions
from serving.common.vectors import Vectors
from serving.engine.decision import round_confidences

# Predictions round their confidence to this step.
_CONFIDENCE_STEP = 1e-4
_DEFAULT_LABEL_THRESHOLD = 0.5
# For a label that the model cannot predict, F1 is highest if almost every image is accepted.
_MIN_LABEL_THRESHOLD = 0.2


class PrecisionCurve(NamedTuple):
    """One point per distinct confidence, in descending order."""

    thresholds: NDArray[np.float64]
    accepted_counts: NDArray[np.int64]
    error_counts: NDArray[np.int64]


class OperatingPoint(NamedTuple):
    threshold: float
    is_verified: bool  # False if the held-out images are too few or too inaccurate to show it


def compute_precision_curve(predictions: SplitPredictions) -> PrecisionCurve:
    """Count the labels accepted at each confidence, among those that the similarity accepts."""
    unknown_threshold = predictions.unknown_threshold
    min_similarity = -np.inf if unknown_threshold is None else unknown_threshold
    known = [
        prediction
        for prediction in predictions.answers
        if prediction.similarity_score is not None and prediction.similarity_score >= min_similarity
    ]
    return _build_curve(
        np.array([prediction.confidence for prediction in known]),
        np.array([prediction.is_correct for prediction in known], bool),
    )


def _build_curve(confidences: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> PrecisionCurve:
    negated, bins = np.unique(-confidences, return_inverse=True)
    errors = np.bincount(bins, ~is_correct)
    return PrecisionCurve(-negated, np.bincount(bins).cumsum(), errors.cumsum().astype(np.int64))


def fit_confidence_threshold(
    predictions: SplitPredictions, target_precision: float
) -> OperatingPoint:
    return _fit_precision_threshold(compute_precision_curve(predictions), target_precision)


def fit_label_threshold(
    probabilities: Vectors, is_present: NDArray[np.bool_], target_precision: float | None
) -> OperatingPoint:
    """Return the threshold that maximizes one label's F1, raised to reach `target_precision`.

    For calibrated probabilities, the optimum is half of the maximum F1. That varies much less than
    the position of the maximum, if few images have the label.
    """
    curve = _build_curve(round_confidences(probabilities), is_present)
    threshold = _DEFAULT_LABEL_THRESHOLD
    if is_present.any():
        true_positives = curve.accepted_counts - curve.error_counts
        max_f1 = (2 * true_positives / (curve.accepted_counts + is_present.sum())).max()
        threshold = max(_MIN_LABEL_THRESHOLD, round(float(max_f1) / 2, 4))
    if not target_precision:
        return OperatingPoint(threshold, is_verified=True)
    point = _fit_precision_threshold(curve, target_precision)
    return point._replace(threshold=max(threshold, point.threshold))


def _fit_precision_threshold(curve: PrecisionCurve, target_precision: float) -> OperatingPoint:
    """Return the lowest threshold at which the held-out precision reaches the target.

    One extra error is counted, as in conformal selection, which offsets the optimism of choosing
    the best of many thresholds. A target of 99% therefore needs at least 99 accepted images.
    """
    error_rates = (curve.error_counts + 1) / (curve.accepted_counts + 1)
    feasible = curve.thresholds[error_rates <= 1 - target_precision + 1e-9]
    if len(feasible):
        return OperatingPoint(float(feasible[-1]), is_verified=True)
    # Otherwise rely on the calibration, and also exclude every error that was observed.
    most_confident_error = curve.thresholds[curve.error_counts > 0].max(initial=0)
    threshold = max(target_precision, most_confident_error + _CONFIDENCE_STEP)
    return OperatingPoint(min(1.0, round(float(threshold), 4)), is_verified=False)
