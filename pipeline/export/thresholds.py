"""Fit the similarity threshold below which a prediction is `unknown`."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from pipeline.models.prototypes import Gallery
from serving.common.vectors import Vectors, l2_normalize, sum_by_class

_CHUNK_SIZE = 512
# Validation images share the training images' source, so allow for distribution shift.
_SHIFT_MARGIN = 0.1
# Many exemplars give images of their own source close neighbors, which valid images from another
# source lack. The margin for leave-one-out scores grows linearly between these score counts.
_MAX_SHIFT_MARGIN = 0.4
_MARGIN_COUNTS = (200, 600)
# A small dataset uses its third-lowest leave-one-out score, if that is at most about four times the
# requested rank. Lower scores are often outliers, and reject few unknown images.
_ROBUST_RANK = 3
_MAX_RANK_FACTOR = 4
# Two classes whose prototypes' similarity exceeds `min_threshold` by this much are one person.
_SAME_IDENTITY_MARGIN = 0.25
# A smaller gallery may be one family, whose similarities say nothing about those of strangers.
_MIN_CHANCE_SAMPLE = 20
# Extra prototypes and unenrolled look-alikes add false accepts, which only a large gallery notices.
_LARGE_GALLERY_MARGIN = 0.01
_MAX_CHANCE_SAMPLE = 1000
_CHANCE_PAIR_COUNT = 0.1  # expected above the chance limit
# A higher threshold would reject many of the person's own faces.
_MAX_LOOK_ALIKE_MARGIN = 0.12


def compute_unknown_threshold(
    scores: NDArray[np.float32], unknown_rate: float, *, is_leave_one_out: bool = False
) -> float | None:
    """Return a threshold that rejects at most about `unknown_rate` of new in-distribution images.

    `scores` are the similarity scores of held-out images. With fewer than 3, return None.
    With few leave-one-out scores, the rate can be a few times `unknown_rate`.
    """
    scores = scores[~np.isnan(scores)]
    count = len(scores)
    if count < 3 or not unknown_rate:
        return None
    # A new score is below the kth lowest of n with probability k / (n + 1).
    expected_rank = unknown_rate * (count + 1)
    # Avoid the lowest score, so that one outlier cannot set the threshold.
    rank = max(2, math.floor(expected_rank)) if expected_rank >= 1 else 0
    if is_leave_one_out:
        rank = max(rank, min(_ROBUST_RANK, round(_MAX_RANK_FACTOR * expected_rank), count // 2))
    if rank:
        threshold = np.sort(scores)[rank - 1]
    else:
        # Too few scores for this quantile, so extrapolate with a prediction interval. Cosine
        # distances are skewed, and their logarithms are closer to normal.
        log_distances = np.log(np.maximum(1 - scores, 1e-6), dtype=float)
        t_quantile = stdtrit(count - 1, 1 - unknown_rate)
        half_width = t_quantile * log_distances.std(ddof=1) * math.sqrt(1 + 1 / count)
        threshold = min(scores.min(), 1 - math.exp(min(1, log_distances.mean() + half_width)))
    margin = _SHIFT_MARGIN
    if is_leave_one_out:
        margin = float(np.interp(count, _MARGIN_COUNTS, (_SHIFT_MARGIN, _MAX_SHIFT_MARGIN)))
    threshold -= margin * (np.median(scores) - threshold)
    # Rounding differs between devices, and must not reject the image at the threshold.
    return float(threshold) - 1e-3


def compute_person_thresholds(
    gallery: Gallery,
    embeddings: Vectors,
    classes: NDArray[np.int64],
    false_accept_rate: float,
    min_threshold: float,
) -> NDArray[np.float64]:
    """Return each person's threshold, so that about `false_accept_rate` of impostors are named.

    Each face is an impostor for every person but its own. With few people this underestimates the
    scores of real impostors, hence `min_threshold`. Look-alikes raise only their own thresholds.
    """
    person_count = len(gallery.prototype_indices)
    scores, pairs = _score_impostors(gallery, embeddings, classes, min_threshold)
    means = gallery.prototypes[:person_count]
    is_beyond_chance = np.vecdot(*means[pairs.T]) > _estimate_chance_limit(means)
    look_alikes = np.unique(pairs[is_beyond_chance & (scores >= min_threshold)], axis=0)
    masks = [(pairs == pair).all(axis=1) for pair in look_alikes]
    is_ordinary = ~np.logical_or.reduce([np.zeros(len(scores), bool), *masks])

    lower_bound = min_threshold + _LARGE_GALLERY_MARGIN * (person_count >= _MIN_CHANCE_SAMPLE)

    def fit_threshold(mask: NDArray[np.bool_]) -> float:
        quantile = np.quantile(scores[mask], 1 - false_accept_rate) if mask.any() else -1
        return max(lower_bound, float(quantile))

    common_threshold = fit_threshold(is_ordinary)
    thresholds = np.full(person_count, common_threshold)
    for pair, mask in zip(look_alikes, masks, strict=True):
        threshold = min(fit_threshold(mask), common_threshold + _MAX_LOOK_ALIKE_MARGIN)
        np.maximum.at(thresholds, pair, threshold)
    return thresholds


def _estimate_chance_limit(means: Vectors) -> float:
    """Return a similarity that hardly any two unrelated people in a gallery of this size reach."""
    if len(means) < _MIN_CHANCE_SAMPLE:
        return -1
    sample = means[:_MAX_CHANCE_SAMPLE]
    similarities = (sample @ sample.T)[np.triu_indices(len(sample), 1)]
    # A normal distribution, fitted to quartiles so that look-alikes do not affect it.
    lower, median, upper = np.quantile(similarities, [0.25, 0.5, 0.75])
    z_score = -ndtri(_CHANCE_PAIR_COUNT / math.comb(len(means), 2))
    return float(median + z_score * (upper - lower) / (2 * ndtri(0.75)))


def _score_impostors(
    gallery: Gallery, embeddings: Vectors, classes: NDArray[np.int64], min_threshold: float
) -> tuple[Vectors, NDArray[np.int64]]:
    """Return each face's best score for another person, and the sorted pair of those two people."""
    class_count = len(gallery.prototype_indices)
    class_sums = sum_by_class(embeddings, classes, class_count)
    means = l2_normalize(class_sums)
    is_same_identity = means @ means.T > min_threshold + _SAME_IDENTITY_MARGIN
    np.fill_diagonal(is_same_identity, True)
    has_other_faces = np.bincount(classes, minlength=class_count) > 1
    score_chunks, pair_chunks = [], []
    for start in range(0, len(classes), _CHUNK_SIZE):
        faces = l2_normalize(embeddings[start : start + _CHUNK_SIZE])
        true_classes = classes[start : start + _CHUNK_SIZE]
        by_person = np.where(is_same_identity[true_classes], -1, gallery.compute_scores(faces))
        scores = by_person.max(axis=1)
        genuine_scores = (faces * l2_normalize(class_sums[true_classes] - faces)).sum(axis=1)
        # One mislabeled face would otherwise raise the threshold above every genuine score.
        is_mislabeled = has_other_faces[true_classes] & (
            scores > np.maximum(genuine_scores, min_threshold)
        )
        pairs = np.sort(np.column_stack([true_classes, by_person.argmax(axis=1)]))
        score_chunks.append(scores[~is_mislabeled])
        pair_chunks.append(pairs[~is_mislabeled])
    return np.concatenate(score_chunks), np.concatenate(pair_chunks)
