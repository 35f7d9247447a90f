"""The nearest-class-mean classifier, which needs no gradient steps and only one image per class."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage

from serving.common.vectors import Vectors, l2_normalize, sum_by_class

_MAX_APPEARANCES = 16
# Grouping takes quadratic time and memory, so a person with more faces is sampled.
_MAX_GROUPED_FACES = 2000


def compute_prototypes(
    embeddings: Vectors, classes: NDArray[np.int64], class_count: int
) -> Vectors:
    """Return the L2-normalized mean embedding of each class."""
    return l2_normalize(sum_by_class(embeddings, classes, class_count))


class Gallery(NamedTuple):
    """One or more prototypes per person. A face's score for a person is its best similarity."""

    prototypes: Vectors  # first the mean of each person, and then the other appearances
    prototype_indices: NDArray[np.int64]  # one row per person, padded with the index of their mean

    def compute_scores(self, embeddings: Vectors) -> Vectors:
        scores: Vectors = (embeddings @ self.prototypes.T)[:, self.prototype_indices].max(axis=2)
        return scores


def build_gallery(
    embeddings: Vectors, classes: NDArray[np.int64], class_count: int, min_similarity: float
) -> Gallery:
    """Add a prototype for each group of a person's faces that is unlike the others.

    Groups, such as different ages, have a mean similarity below `min_similarity` to each other.
    """
    embeddings = l2_normalize(embeddings)
    means = compute_prototypes(embeddings, classes, class_count)
    prototypes, indices = list(means), []
    order, boundaries = np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1]
    for person, rows in enumerate(np.split(order, boundaries)):
        faces, person_indices = embeddings[rows], [person]
        for group_sum in _sum_appearances(faces, min_similarity):
            prototype = l2_normalize(group_sum)
            own_similarity = prototype @ l2_normalize(faces.sum(axis=0) - group_sum)
            other_similarity = np.delete(means @ prototype, person).max(initial=-1)
            # A face in the wrong directory must not take the matches of the person that it shows.
            if other_similarity < max(min_similarity, own_similarity):
                person_indices.append(len(prototypes))
                prototypes.append(prototype)
        indices.append(person_indices)
    width = max(map(len, indices))
    padded = [row + row[:1] * (width - len(row)) for row in indices]
    return Gallery(np.stack(prototypes), np.array(padded, np.int64))


def _sum_appearances(faces: Vectors, min_similarity: float) -> Vectors:
    """Return the sums of the largest groups of `faces`, or no row if they form one group."""
    if len(faces) < 2:
        return faces[:0]
    faces = faces[:: math.ceil(len(faces) / _MAX_GROUPED_FACES)]
    tree = linkage(faces, "average", "cosine")
    groups = fcluster(tree, 1 - min_similarity, "distance").astype(np.int64) - 1
    sizes = np.bincount(groups)
    largest = np.argsort(-sizes, kind="stable")[: _MAX_APPEARANCES if len(sizes) > 1 else 0]
    return sum_by_class(faces, groups, len(sizes))[largest]
