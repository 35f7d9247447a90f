"""Score each label by cross-validation, with duplicates of an image kept in its fold.

The classifier is a linear discriminant. It has a closed form, so 1,000 classes cost little more
than two, and a few mislabeled images barely move a class mean. Multi-label data has no class
means, and uses a logistic regression per label.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import logsumexp

from pipeline.artifacts.dataset import Targets
from pipeline.artifacts.labels import ABSENT, PRESENT
from pipeline.evaluation.calibration import fit_temperature
from pipeline.evaluation.folds import FOLD_COUNT, assign_folds
from pipeline.evaluation.logistic import LogisticRegression
from pipeline.evaluation.tasks import MULTI_LABEL
from serving.common.vectors import Vectors

type Indices = NDArray[np.int64]

SHRINKAGE = 0.5
# The temperature is fitted to a sample, so that its cost does not grow with the dataset.
_TEMPERATURE_SAMPLE_SIZE = 500
_CHUNK_SIZE = 1024


class LabelScores(NamedTuple):
    """Covers only the images whose class has another image that is not a duplicate."""

    indices: Indices
    predicted_classes: Indices
    log_odds: NDArray[np.float32]  # that the label is incorrect


def compute_label_scores(
    features: Vectors, classes: Indices, group_ids: Sequence[str]
) -> LabelScores:
    """Score each image out of fold. Images with the same group id are duplicates."""
    folds = assign_folds(classes, group_ids)
    fold_scores = [_score_fold(features, classes, folds == fold) for fold in range(FOLD_COUNT)]
    return LabelScores(*(np.concatenate(column) for column in zip(*fold_scores, strict=True)))


def compute_label_set_scores(
    features: Vectors, targets: Targets, group_ids: Sequence[str]
) -> tuple[Indices, Vectors]:
    """Return the indices of the scored images, and the log-odds against each target."""
    result = LogisticRegression(targets.shape[1], task=MULTI_LABEL).cross_validate(
        features, targets, group_ids, [features.shape[1]], use_all_folds=True
    )
    targets = targets[result.indices]
    logits = MULTI_LABEL.fit_calibration(result.logits, targets).apply(result.logits)
    log_odds = np.select([targets == PRESENT, targets == ABSENT], [-logits, logits], -np.inf)
    return result.indices, log_odds


def fit_discriminant(features: Vectors, classes: Indices) -> Callable[[Vectors], Vectors]:
    """Return a function from features to logits for classes 0 to n.

    The prior is uniform, or the labels of a rare class would look incorrect.
    """
    membership = csr_array((np.ones(len(classes), np.float32), (classes, np.arange(len(classes)))))
    means = membership @ features / membership.sum(axis=1)[:, None]
    residuals = features - means[classes]
    covariance = residuals.T @ residuals / len(features)
    # With one image per class the covariance is zero, which leaves a nearest-mean classifier.
    isotropic = max(covariance.diagonal().mean(), 1e-6) * np.eye(len(covariance), dtype=np.float32)
    weights = np.linalg.solve((1 - SHRINKAGE) * covariance + SHRINKAGE * isotropic, means.T)
    offsets = (means.T * weights).sum(axis=0) / 2
    return lambda queries: queries @ weights - offsets


def _score_fold(features: Vectors, classes: Indices, is_held_out: NDArray[np.bool_]) -> LabelScores:
    train_classes = np.unique(classes[~is_held_out])
    indices = np.flatnonzero(is_held_out & np.isin(classes, train_classes))
    if not len(indices) or len(train_classes) < 2:
        return LabelScores(indices[:0], indices[:0], np.empty(0, np.float32))
    targets = np.searchsorted(train_classes, classes)
    compute_logits = fit_discriminant(features[~is_held_out], targets[~is_held_out])
    sample = indices[:: len(indices) // _TEMPERATURE_SAMPLE_SIZE + 1]
    sample_logits = compute_logits(features[sample])
    logit_std = max(float(sample_logits.std(axis=1).mean()), 1e-6)
    temperature = logit_std * fit_temperature(sample_logits / logit_std, targets[sample])

    predicted_classes, log_odds = [], []
    for chunk in np.array_split(indices, len(indices) // _CHUNK_SIZE + 1):
        logits = compute_logits(features[chunk]) / temperature
        is_target = targets[chunk, None] == np.arange(len(train_classes))
        predicted_classes.append(train_classes[logits.argmax(axis=1)])
        log_odds.append(logsumexp(np.where(is_target, -np.inf, logits), axis=1) - logits[is_target])
    return LabelScores(indices, np.concatenate(predicted_classes), np.concatenate(log_odds))
