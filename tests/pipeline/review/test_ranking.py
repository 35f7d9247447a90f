from types import SimpleNamespace

import numpy as np

from pipeline.review.ranking import bisect_cluster, compute_uncertainties, select_informative_rows
from serving.common.vectors import l2_normalize


def generate_clusters(*sizes):
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(len(sizes)), sizes)
    embeddings = np.eye(16)[classes] + rng.normal(0, 0.05, (len(classes), 16))
    return l2_normalize(embeddings.astype(np.float32)), classes


def test_bisection_moves_the_smaller_identity():
    embeddings, classes = generate_clusters(30, 4)

    assert bisect_cluster(embeddings).tolist() == (classes == 1).tolist()


def test_queue_does_not_begin_with_near_duplicates():
    embeddings, classes = generate_clusters(20, 20, 20)

    rows = select_informative_rows(embeddings, np.linspace(1, 0, 60))

    assert rows[0] == 0
    assert sorted(classes[rows[:3]]) == [0, 1, 2]
    assert sorted(rows) == list(range(60))


def test_face_near_the_threshold_is_more_uncertain_than_an_impostor():
    card = SimpleNamespace(label_thresholds=None, faces=True, unknown_threshold=0.46)
    probabilities = np.array([[0.5, 0.5], [0.99, 0.01], [1, 0]])

    uncertainties = compute_uncertainties(card, probabilities, np.array([0.05, 0.44, 0.9]))

    assert uncertainties.argmax() == 1
