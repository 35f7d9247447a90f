"""Clustering of synthetic embeddings with known identities."""

import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from serving.common.vectors import l2_normalize
from serving.faces.clustering import cluster_faces, find_nearest_neighbors

THRESHOLD = 0.45


def generate_embeddings(identities, noise=0.75):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((max(identities) + 1, 128), np.float32)[identities]
    return l2_normalize(vectors + noise * rng.standard_normal(vectors.shape, np.float32))


def cluster_single_face_images(embeddings, **options):
    return cluster_faces(embeddings, np.arange(len(embeddings)), THRESHOLD, **options)


def test_nearest_neighbors_match_sklearn_across_blocks():
    vectors = generate_embeddings(np.repeat(range(4), [60, 25, 2, 1]))
    distances, nearest = NearestNeighbors(n_neighbors=30, metric="cosine").fit(vectors).kneighbors()

    sources, targets, _ = find_nearest_neighbors(vectors, 0.6, block_elements=1000)

    in_range = distances <= 0.4
    expected = set(zip(np.nonzero(in_range)[0], nearest[in_range], strict=True))
    assert set(zip(sources, targets, strict=True)) == expected


def test_clustering_separates_identities_and_numbers_clusters_by_size():
    identities = np.random.default_rng(1).permutation(np.repeat(range(53), [200, 5, 2] + [1] * 50))

    clusters = cluster_single_face_images(generate_embeddings(identities))

    assert adjusted_rand_score(identities, clusters) == 1
    assert np.bincount(clusters)[:4].tolist() == [200, 5, 2, 1]


def test_clustering_merges_near_duplicates_with_their_identity():
    embeddings = generate_embeddings([0] * 20)
    duplicates = l2_normalize(embeddings[0] + 0.1 * generate_embeddings(list(range(1, 61))))

    assert not cluster_single_face_images(np.concatenate([embeddings, duplicates])).any()


def test_clustering_separates_faces_from_the_same_image():
    image_indices = np.array([0, 0, *range(1, 9)])

    clusters = cluster_faces(generate_embeddings([0] * 10), image_indices, THRESHOLD)

    assert clusters[0] != clusters[1]
    assert np.bincount(clusters).tolist() == [9, 1]


@pytest.mark.parametrize("count", [0, 1])
def test_clustering_accepts_zero_or_one_embedding(count):
    assert cluster_single_face_images(generate_embeddings([0])[:count]).tolist() == [0] * count


def test_clustering_does_not_allocate_the_full_similarity_matrix():
    embeddings = generate_embeddings(np.arange(3000) // 3, noise=0.5)
    tracemalloc.start()

    clusters = cluster_single_face_images(embeddings, block_elements=100_000)

    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clusters.max() + 1 == 1000
    assert peak_bytes < len(embeddings) ** 2  # a quarter of the float32 matrix
