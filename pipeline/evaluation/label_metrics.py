"""Average precision and F1 of multi-label predictions. IGNORED targets count nowhere."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from pipeline.artifacts.labels import ABSENT, IGNORED, PRESENT, LabelMatrix
from pipeline.artifacts.scores import LabelOutputs
from serving.common.vectors import Vectors
from serving.engine.decision import accept_labels

type Floats = NDArray[np.float64]

_MAX_JACKKNIFE_GROUPS = 50
# A label's value once its only positive image is deleted. Being equal for all models, it makes
# their whole difference on that label count as variance, as the null hypothesis implies.
_UNDEFINED_REPLICATE = 0.5
_PERMUTATION_COUNT = 199


class LabelMetrics(NamedTuple):
    label: str
    image_count: int
    precision: float | None  # None if the label was never accepted
    recall: float | None  # None if no image has the label
    average_precision: float | None  # None if no image, or every image, has the label
    threshold: float


class Jackknife(BaseModel):
    """A mean average precision and its replicates. The field names are the stored JSON keys."""

    score: float
    replicates: list[float]  # its values with each group of images deleted in turn


class DecisionCounts(NamedTuple):
    """One count per label."""

    true_positives: NDArray[np.int64]
    false_positives: NDArray[np.int64]
    false_negatives: NDArray[np.int64]


def compute_average_precisions(
    probabilities: Vectors, targets: LabelMatrix, subsets: NDArray[np.bool_] | None = None
) -> Floats:
    """Return the non-interpolated average precision as [subset, label].

    Each row of `subsets` selects images; the default is one row with all of them. The result is
    NaN for a label without both a positive and a negative image.
    """
    if subsets is None:
        subsets = np.ones((1, len(targets)), bool)
    results = np.full((len(subsets), targets.shape[1]), np.nan)
    for column in range(targets.shape[1] if len(targets) else 0):
        order = np.argsort(-probabilities[:, column])
        sorted_targets, is_included = targets[order, column], subsets[:, order]
        # Images with equal probabilities are accepted together.
        tie_ends = np.flatnonzero(np.diff(probabilities[order, column], append=-np.inf))
        positives = (is_included & (sorted_targets == PRESENT)).cumsum(axis=1)[:, tie_ends]
        accepted = (is_included & (sorted_targets != IGNORED)).cumsum(axis=1)[:, tie_ends]
        areas = (np.diff(positives, prepend=0) * positives / accepted.clip(min=1)).sum(axis=1)
        is_defined = (positives[:, -1] > 0) & (positives[:, -1] < accepted[:, -1])
        results[is_defined, column] = areas[is_defined] / positives[is_defined, -1]
    return results


def compute_mean_average_precision(probabilities: Vectors, targets: LabelMatrix) -> float | None:
    """Return the mean over the labels that have an average precision, or None if none has."""
    values = compute_average_precisions(probabilities, targets)
    return None if np.isnan(values).all() else float(np.nanmean(values))


def compute_jackknife(probabilities: Vectors, targets: LabelMatrix) -> Jackknife | None:
    """Return the mean average precision and its replicates, or None if no label has one.

    Groups depend only on the row index, so two models' replicates form pairs.
    """
    group_count = min(len(targets), _MAX_JACKKNIFE_GROUPS)
    # The last subset deletes no group.
    subsets = np.arange(len(targets)) % group_count != np.arange(group_count + 1)[:, None]
    values = compute_average_precisions(probabilities, targets, subsets)
    values = values[:, ~np.isnan(values[-1])]
    if not values.size:
        return None
    *replicates, score = np.nan_to_num(values, nan=_UNDEFINED_REPLICATE).mean(axis=1)
    return Jackknife(score=score, replicates=replicates)


def estimate_standard_error(replicates: ArrayLike, image_count: int) -> float:
    """Return a delete-a-group jackknife's standard error.

    The minimum is one image's share, because a perfect ranking has no variance.
    """
    values = np.asarray(replicates)
    return max(float(np.sqrt((len(values) - 1) * values.var())), 1 / image_count)


def compute_chance_scores(probabilities: Vectors, targets: LabelMatrix) -> Floats:
    """Return the mean average precision for each of many random orders of the predictions."""
    rng = np.random.default_rng(0)
    orders = (rng.permutation(len(targets)) for _ in range(_PERMUTATION_COUNT))
    return np.array([compute_mean_average_precision(probabilities[o], targets) for o in orders])


def count_decisions(outputs: LabelOutputs) -> DecisionCounts:
    is_accepted = accept_labels(outputs.probabilities, outputs.thresholds)
    return DecisionCounts(
        (is_accepted & (outputs.targets == PRESENT)).sum(axis=0),
        (is_accepted & (outputs.targets == ABSENT)).sum(axis=0),
        (~is_accepted & (outputs.targets == PRESENT)).sum(axis=0),
    )


def compute_f1_scores(outputs: LabelOutputs) -> dict[str, float | None]:
    """Return the mean F1 of the labels that an image has, and the F1 of all decisions pooled."""
    true_positives, false_positives, false_negatives = count_decisions(outputs)
    totals = 2 * true_positives + false_positives + false_negatives
    has_images = true_positives + false_negatives > 0
    if not has_images.any():
        return {"macro_f1": None, "micro_f1": None}
    return {
        "macro_f1": float((2 * true_positives[has_images] / totals[has_images]).mean()),
        "micro_f1": float(2 * true_positives.sum() / totals.sum()),
    }


def compute_label_metrics(outputs: LabelOutputs) -> list[LabelMetrics]:
    """Return each label's metrics in ascending order of average precision, unmeasured last."""
    true_positives, false_positives, false_negatives = count_decisions(outputs)
    image_counts = true_positives + false_negatives
    with np.errstate(invalid="ignore"):
        precisions = true_positives / (true_positives + false_positives)
        recalls = true_positives / image_counts
    (average_precisions,) = compute_average_precisions(outputs.probabilities, outputs.targets)

    def to_optional(value: float) -> float | None:
        return None if np.isnan(value) else float(value)

    return [
        LabelMetrics(
            outputs.labels[index],
            int(image_counts[index]),
            to_optional(precisions[index]),
            to_optional(recalls[index]),
            to_optional(average_precisions[index]),
            outputs.thresholds[index],
        )
        for index in np.argsort(average_precisions, kind="stable")  # NaN sorts last.
    ]
