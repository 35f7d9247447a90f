"""Clustering of face embeddings by person, with memory linear in the number of faces."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from serving.common.vectors import Vectors, sum_by_class

Indices = NDArray[np.intp]

_NEIGHBOR_COUNT = 30
_BLOCK_ELEMENTS = 16_000_000
_MAX_ITERATIONS = 30
# The minimum mean similarity of a face to its cluster, as a fraction of the edge threshold.
_MIN_COHESION_FRACTION = 0.75


def cluster_faces(
    embeddings: Vectors,
    image_indices: Indices,
    threshold: float,
    block_elements: int = _BLOCK_ELEMENTS,
) -> Indices:
    """Return a cluster index for every L2-normalized embedding. Cluster 0 is the largest.

    Faces with equal `image_indices` never share a cluster. At most about `block_elements`
    similarities are held in memory at once.
    """
    if not len(embeddings):
        return np.empty(0, np.intp)
    edges = find_nearest_neighbors(embeddings, threshold, block_elements)
    clusters = _run_chinese_whispers(*edges, image_indices)
    # Near-duplicates fill each other's neighbor lists and form a separate component. The dot
    # product of two centroids is the mean similarity between their clusters, so the same algorithm
    # and threshold can merge clusters.
    while True:
        sizes = np.bincount(clusters)[:, None]
        centroids = (_sum_by_cluster(embeddings, clusters) / sizes).astype(np.float32)
        edges = find_nearest_neighbors(centroids, threshold, block_elements)
        merged = _run_chinese_whispers(*edges, np.arange(len(centroids)))
        if merged.max() == clusters.max():
            break
        clusters = merged[clusters]
    min_cohesion = _MIN_COHESION_FRACTION * threshold
    return _renumber_by_size(_split_outliers(embeddings, clusters, image_indices, min_cohesion))


def find_nearest_neighbors(
    vectors: Vectors, threshold: float, block_elements: int = _BLOCK_ELEMENTS
) -> tuple[Indices, Indices, Vectors]:
    """Return the sources, targets and dot products of the k-NN edges that reach `threshold`."""
    count = len(vectors)
    neighbors = np.full((count, _NEIGHBOR_COUNT), -1, np.intp)
    weights = np.zeros((count, _NEIGHBOR_COUNT), np.float32)
    block_rows = max(1, block_elements // count)
    for start in range(0, count, block_rows):
        for index, row in enumerate(vectors[start : start + block_rows] @ vectors.T, start):
            row[index] = -np.inf
            nearest = np.flatnonzero(row >= threshold)
            if len(nearest) > _NEIGHBOR_COUNT:
                nearest = nearest[np.argpartition(-row[nearest], _NEIGHBOR_COUNT)[:_NEIGHBOR_COUNT]]
            neighbors[index, : len(nearest)], weights[index, : len(nearest)] = nearest, row[nearest]
    has_edge = neighbors >= 0
    return np.nonzero(has_edge)[0], neighbors[has_edge], weights[has_edge]


def _run_chinese_whispers(
    sources: Indices, targets: Indices, weights: Vectors, image_indices: Indices
) -> Indices:
    """Give each node the label with the highest total edge weight, until the labels converge."""
    crosses_images = image_indices[sources] != image_indices[targets]
    sources, targets, weights = (array[crosses_images] for array in (sources, targets, weights))
    edge_offsets = np.searchsorted(sources, np.arange(len(image_indices) + 1)).tolist()
    labels = np.arange(len(image_indices))
    rng = np.random.default_rng(0)
    active_nodes = np.unique(sources)
    for _ in range(_MAX_ITERATIONS):
        previous_labels = labels.copy()
        for node in rng.permutation(active_nodes).tolist():
            edges = slice(edge_offsets[node], edge_offsets[node + 1])
            votes: defaultdict[int, float] = defaultdict(float)
            for label, weight in zip(
                labels[targets[edges]].tolist(), weights[edges].tolist(), strict=True
            ):
                votes[label] += weight
            labels[node] = max(votes, key=votes.__getitem__)
        active_nodes = np.unique(sources[(labels != previous_labels)[targets]])
    return np.unique(labels, return_inverse=True)[1]


def _split_outliers(
    embeddings: Vectors, clusters: Indices, image_indices: Indices, min_cohesion: float
) -> Indices:
    """Move faces to singleton clusters if their mean similarity is below `min_cohesion`.

    Of several faces from one image in a cluster, only the most similar one is kept.
    """
    peer_counts = np.bincount(clusters)[clusters] - 1
    cluster_sums = _sum_by_cluster(embeddings, clusters)[clusters]
    cohesion = (np.einsum("ij,ij->i", embeddings, cluster_sums) - 1) / np.maximum(peer_counts, 1)
    order = np.argsort(-cohesion, kind="stable")
    cluster_image_keys = (clusters * (image_indices.max() + 1) + image_indices)[order]
    is_best_in_image = np.zeros(len(clusters), bool)
    is_best_in_image[order[np.unique(cluster_image_keys, return_index=True)[1]]] = True
    singletons = clusters.max() + 1 + np.arange(len(clusters))
    return np.where(is_best_in_image & (cohesion >= min_cohesion), clusters, singletons)


def _sum_by_cluster(embeddings: Vectors, clusters: Indices) -> Vectors:
    return sum_by_class(embeddings, clusters, int(clusters.max()) + 1)


def _renumber_by_size(clusters: Indices) -> Indices:
    _, first_indices, clusters, sizes = np.unique(clusters, True, True, True)
    return np.argsort(np.lexsort((first_indices, -sizes)))[clusters]
