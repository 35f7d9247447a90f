"""Paired significance tests of two models on the same images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.label_metrics import Jackknife, estimate_standard_error


@dataclass(frozen=True)
class SplitScore:
    """One model's inputs to a paired test. They contain no paths or labels."""

    is_correct: NDArray[np.bool_]  # per image; an exact match for a multi-label model
    jackknife: Jackknife | None = None  # of a multi-label model's mean average precision

    @property
    def metric(self) -> str:
        return "mean_average_precision" if self.jackknife else "accuracy"

    @property
    def value(self) -> float:
        return self.jackknife.score if self.jackknife else float(self.is_correct.mean())


class ScoreComparison(NamedTuple):
    gain: float  # the model's score minus the baseline's
    standard_error: float
    p_value: float  # one-sided, for the model being better

    def is_tie(self, margin: float, significance: float) -> bool:
        """Return whether the gain is both within `margin` and not significant."""
        return self.gain <= margin and self.p_value >= significance


def convert_to_common_metric(scores: Sequence[SplitScore]) -> list[SplitScore]:
    """Fall back to accuracy for all `scores` if one has no mean average precision."""
    if all(score.jackknife for score in scores):
        return list(scores)
    return [SplitScore(score.is_correct) for score in scores]


def compare_scores(model: SplitScore, baseline: SplitScore) -> ScoreComparison:
    """Use a z-test on the jackknife of the mean average precision, or else McNemar's exact test."""
    image_count = len(model.is_correct)
    if model.jackknife and baseline.jackknife:
        gain = model.value - baseline.value
        differences = np.subtract(model.jackknife.replicates, baseline.jackknife.replicates)
        standard_error = estimate_standard_error(differences, image_count)
        return ScoreComparison(gain, standard_error, NormalDist().cdf(-gain / standard_error))
    win_count, loss_count = count_discordant_images(model, baseline)
    return ScoreComparison(
        (win_count - loss_count) / image_count,
        math.sqrt(max(1, win_count + loss_count)) / image_count,
        _compute_mcnemar_p_value(win_count, loss_count),
    )


def count_discordant_images(model: SplitScore, baseline: SplitScore) -> tuple[int, int]:
    """Return the number of images on which only `model` is correct, and only `baseline`."""
    return (
        int((model.is_correct & ~baseline.is_correct).sum()),
        int((baseline.is_correct & ~model.is_correct).sum()),
    )


def summarize_paired_test(model: SplitScore, baseline: SplitScore) -> dict[str, float]:
    """Return the keys of `--json` for a comparison. `p_value` is two-sided."""
    win_count, loss_count = count_discordant_images(model, baseline)
    p_better = compare_scores(model, baseline).p_value
    p_worse = compare_scores(baseline, model).p_value
    return {
        "only_model_correct": win_count,
        "only_baseline_correct": loss_count,
        "p_value": min(1.0, 2 * min(p_better, p_worse)),
        "p_value_worse": p_worse,
    }


def _compute_mcnemar_p_value(win_count: int, loss_count: int) -> float:
    if not win_count:
        return 1.0

    from scipy.stats import binomtest  # Slow to import.

    return float(binomtest(win_count, win_count + loss_count, alternative="greater").pvalue)
