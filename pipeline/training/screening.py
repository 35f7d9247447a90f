"""Compare an expensive backbone with baselines on a sample, before it embeds every image."""

import logging

import numpy as np

from pipeline.artifacts.dataset import Dataset, Examples
from pipeline.evaluation.folds import FOLD_COUNT
from pipeline.evaluation.logistic import LogisticRegression
from pipeline.evaluation.tasks import get_task
from pipeline.features.extractor import load_frozen_extractor
from pipeline.params.candidate import Candidate, Trial

logger = logging.getLogger(__name__)

_MIN_SAMPLE_FRACTION = 0.1
# Above this baseline accuracy, the remaining errors are too few to justify a slower backbone.
_SUFFICIENT_ACCURACY = 0.98
_MIN_MARGIN = 0.01
# If the sample is this much of the training split, skipping the candidate would save little time.
_MAX_SCREENED_FRACTION = 0.5


def find_skip_reason(candidate: Candidate, trial: Trial, dataset: Dataset) -> str | None:
    """Return why `candidate` should not be trained, or None if it should be."""
    train = dataset.get_examples("train")
    sample = _sample_examples(train, trial.photos)
    if len(np.unique(sample.classes)) < 2:
        return None
    accuracies = {}
    for baseline in trial.baselines:
        accuracies[baseline] = _cross_validate_probe(Candidate(backbone=baseline), dataset, sample)
        # The Jeffreys estimate, because a perfect score on a dozen images shows little.
        estimate = (accuracies[baseline] * len(sample) + 0.5) / (len(sample) + 1)
        if estimate >= _SUFFICIENT_ACCURACY:
            summary = _format_score(baseline, accuracies[baseline], sample)
            return f"{summary}, so no significant improvement is possible"
    best = max(accuracies, key=accuracies.__getitem__)
    summary = _format_score(best, accuracies[best], sample)
    if len(sample) >= _MAX_SCREENED_FRACTION * len(train):
        return None
    accuracy = _cross_validate_probe(candidate, dataset, sample)
    summary += f" and {candidate.backbone} {accuracy:.1%}"
    if accuracy - accuracies[best] < _MIN_MARGIN:
        return f"{summary}, which is less than {100 * _MIN_MARGIN:g} point higher"
    logger.info("Screening passed: %s.", summary)
    return None


def _format_score(backbone: str, accuracy: float, sample: Examples) -> str:
    return f"on {len(sample)} training images {backbone} scored {accuracy:.1%}"


def _sample_examples(train: Examples, min_size: int) -> Examples:
    """Sample from as many classes as can each contribute one image to every fold."""
    sample_size = max(min_size, round(_MIN_SAMPLE_FRACTION * len(train)))
    eligible_classes = np.flatnonzero(np.bincount(train.classes) >= FOLD_COUNT)
    classes = np.random.default_rng(0).permutation(eligible_classes)[: sample_size // FOLD_COUNT]
    return train.take(np.flatnonzero(np.isin(train.classes, classes))).sample_balanced(sample_size)


def _cross_validate_probe(candidate: Candidate, dataset: Dataset, sample: Examples) -> float:
    """Return the out-of-fold score of a linear probe, or 0 if no image can be held out."""
    extractor = load_frozen_extractor(candidate, dataset)
    features = extractor.embed(dataset.shards, sample.tensors)
    task = get_task(dataset)
    result = LogisticRegression(len(dataset.labels), task=task).cross_validate(
        features, sample.targets, sample.group_ids, extractor.block_widths or [features.shape[1]]
    )
    return task.score_logits(result.logits, sample.targets[result.indices])
