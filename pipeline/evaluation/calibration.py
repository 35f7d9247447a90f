"""Temperature and Platt scaling, so that predictions with 90% confidence have 90% accuracy."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax

from pipeline.artifacts.labels import ABSENT, PRESENT, LabelMatrix
from serving.common.vectors import Vectors

_LOG_TEMPERATURE_BOUNDS = (math.log(0.02), math.log(50))
# Standard deviations of the priors, which decide the result for a label with few held-out images.
_LOG_TEMPERATURE_SPREAD = 0.3  # around the mean of all labels
_OFFSET_SPREAD = 3.0


class Calibration(NamedTuple):
    temperature: float | Vectors = 1.0  # shared, or one per label
    offsets: Vectors | None = None

    def apply(self, logits: Any) -> Any:
        """Calibrate a NumPy array or a TensorFlow tensor."""
        scaled = logits / self.temperature
        return scaled if self.offsets is None else scaled + self.offsets


def fit_temperature(logits: NDArray[np.float32], classes: NDArray[np.int64]) -> float:
    """Return the divisor of `logits` that minimizes the negative log-likelihood of `classes`."""
    indices = np.arange(len(classes))
    other_logits = logits.copy()
    other_logits[indices, classes] = -np.inf
    runner_up_classes = other_logits.argmax(axis=1)
    # With no error among n images, the optimal temperature is 0. As in Platt scaling, assume an
    # error rate of 1 / (n + 2).
    smoothing = 1 / (len(classes) + 2) if (logits.argmax(axis=1) == classes).all() else 0.0

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits / math.exp(log_temperature), axis=1)
        true_terms = (1 - smoothing) * log_probabilities[indices, classes]
        runner_up_terms = smoothing * log_probabilities[indices, runner_up_classes]
        return -float(np.mean(true_terms + runner_up_terms))

    result = minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded")
    return math.exp(result.x)


def fit_label_calibration(logits: Vectors, targets: LabelMatrix) -> Calibration:
    """Fit a temperature and an offset per label, by Platt's method with a prior on each."""
    is_present, is_absent = targets == PRESENT, targets == ABSENT
    present_counts, absent_counts = is_present.sum(axis=0), is_absent.sum(axis=0)
    # A label without both kinds of image only follows the priors.
    is_scored = (is_present | is_absent) & (present_counts > 0) & (absent_counts > 0)
    # Platt's smoothed targets keep the optimum finite if a label is perfectly separated.
    smoothed = np.where(is_present, 1 - 1 / (present_counts + 2), 1 / (absent_counts + 2))

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_temperatures, offsets = np.split(parameters, 2)
        scaled = logits / np.exp(log_temperatures)
        calibrated = scaled + offsets
        losses = np.logaddexp(0, calibrated) - smoothed * calibrated
        errors = (expit(calibrated) - smoothed) * is_scored
        deviations = np.concatenate([log_temperatures - log_temperatures.mean(), offsets])
        prior_gradient = deviations * prior_precisions
        gradient = np.concatenate([-(errors * scaled).sum(axis=0), errors.sum(axis=0)])
        return (
            losses.sum(where=is_scored) + deviations @ prior_gradient / 2,
            gradient + prior_gradient,
        )

    label_count = targets.shape[1]
    prior_precisions = np.repeat([_LOG_TEMPERATURE_SPREAD, _OFFSET_SPREAD], label_count) ** -2
    bounds = [_LOG_TEMPERATURE_BOUNDS] * label_count + [(None, None)] * label_count
    solution = minimize(compute_objective, np.zeros(2 * label_count), jac=True, bounds=bounds).x
    log_temperatures, offsets = np.split(solution.astype(np.float32), 2)
    return Calibration(np.exp(log_temperatures), offsets)
