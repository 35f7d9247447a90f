"""Clustering and ordering of unlabelled items by their embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from serving.common.vectors import Vectors, l2_normalize, sum_by_class
from serving.runtime.model_card import ModelCard

type Indices = NDArray[np.intp]

# A face whose similarity is over 0.15 from the threshold is clearly known or clearly unknown.
MIN_FACE_UNCERTAINTY = 0.85

_MAX_OBJECT_CLUSTERS = 100
_QUEUE_LENGTH = 200
_CANDIDATE_COUNT = 1000
_SPLIT_ITERATIONS = 10


def compute_uncertainties(
    card: ModelCard, probabilities: Vectors, similarities: Vectors
) -> NDArray[np.floating]:
    """Return each item's closeness to a decision boundary, at most 1."""
    if card.label_thresholds:
        return 1 - np.abs(probabilities - card.label_thresholds).min(axis=1)
    if card.faces and card.unknown_threshold is not None:
        # An impostor is about equally far from everyone, so the margin would select impostors.
        return 1 - np.abs(similarities - card.unknown_threshold)
    second, first = np.sort(np.pad(probabilities, [(0, 0), (1, 0)]))[:, -2:].T
    return 1 - (first - second)


def select_informative_rows(
    embeddings: Vectors, uncertainties: NDArray[np.floating], min_uncertainty: float = 0
) -> list[int]:
    """Return uncertain rows in order, each weighted by its distance from the rows before it."""
    rows = np.argsort(-uncertainties, kind="stable")[:_CANDIDATE_COUNT]
    rows = rows[uncertainties[rows] >= min_uncertainty]
    candidates, weights = embeddings[rows], np.linspace(1, 0, len(rows), endpoint=False)
    distances, selected = np.full(len(rows), 2.0), []
    for _ in range(min(_QUEUE_LENGTH, len(rows))):
        index = int((weights * distances).argmax())
        selected.append(int(rows[index]))
        distances = np.minimum(distances, (1 - candidates @ candidates[index]).clip(min=0))
        distances[index] = -1
    return selected


def cluster_objects(embeddings: Vectors) -> Indices:
    """Use k-means, because a backbone has no calibrated similarity threshold."""
    from sklearn.cluster import MiniBatchKMeans

    cluster_count = min(_MAX_OBJECT_CLUSTERS, math.ceil(math.sqrt(len(embeddings) / 2)))
    return MiniBatchKMeans(cluster_count, random_state=0).fit_predict(embeddings).astype(np.intp)


def compute_typicality(embeddings: Vectors, clusters: Indices) -> Vectors:
    """Return each row's cosine similarity to the centroid of its cluster."""
    centroids = l2_normalize(sum_by_class(embeddings, clusters, int(clusters.max()) + 1))
    return np.einsum("ij,ij->i", embeddings, centroids[clusters])


def bisect_cluster(embeddings: Vectors) -> NDArray[np.bool_]:
    """Return the mask of the smaller part of a 2-means partition, begun at its distant rows."""
    first = embeddings[(embeddings @ embeddings.mean(axis=0)).argmin()]
    centroids = np.stack([embeddings[(embeddings @ first).argmin()], first])
    for _ in range(_SPLIT_ITERATIONS):
        parts = (embeddings @ centroids.T).argmax(axis=1)
        centroids = l2_normalize(np.eye(2, dtype=np.float32)[parts].T @ embeddings)
    return parts == int(2 * parts.sum() <= len(parts))
