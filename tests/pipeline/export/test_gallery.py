"""The prototypes and thresholds of a face model, on synthetic embeddings."""

import numpy as np
import pytest

from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.tasks import SINGLE_LABEL
from pipeline.export.gallery_head import GalleryHead, GalleryScorer
from pipeline.export.thresholds import compute_person_thresholds
from pipeline.models.framework import keras
from pipeline.models.prototypes import build_gallery
from serving.common.vectors import l2_normalize
from serving.runtime.model_card import EMBEDDING, PROBABILITIES, SIMILARITY
from serving.runtime.providers import Provider

MIN_THRESHOLD = 0.42


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_identities(rng, count, width=128):
    return l2_normalize(rng.normal(size=(count, width)))


def generate_faces(rng, identities, faces_per_person):
    """Return embeddings and classes, with a cosine similarity of about 0.7 within a class."""
    centers = np.repeat(identities, faces_per_person, axis=0)
    faces = l2_normalize(centers + 0.65 * l2_normalize(rng.normal(size=centers.shape)))
    return faces.astype("f"), np.repeat(np.arange(len(identities)), faces_per_person)


def fit_gallery(faces, classes):
    gallery = build_gallery(faces, classes, classes.max() + 1, MIN_THRESHOLD)
    return gallery, compute_person_thresholds(gallery, faces, classes, 0.01, MIN_THRESHOLD)


def predict_classes(gallery, thresholds, faces):
    """Return each face's class, or -1 for unknown."""
    scores = gallery.compute_scores(faces)
    classes = scores.argmax(axis=1)
    return np.where(scores.max(axis=1) >= thresholds[classes], classes, -1)


@pytest.mark.parametrize("count", [3, 100, 1000])
def test_thresholds_limit_false_accept_rate_for_any_class_count(rng, count):
    gallery, thresholds = fit_gallery(*generate_faces(rng, generate_identities(rng, count, 64), 5))
    impostors, _ = generate_faces(rng, generate_identities(rng, 4000, 64), 1)

    assert thresholds.min() >= MIN_THRESHOLD
    assert (predict_classes(gallery, thresholds, impostors) >= 0).mean() < 0.015


def test_thresholds_ignore_mislabeled_face_and_duplicate_identity(rng):
    faces, classes = generate_faces(rng, generate_identities(rng, 3, 64), 12)
    classes[12] = 0
    classes[-6:] = 3

    assert fit_gallery(faces, classes)[1].max() < 0.5


@pytest.mark.parametrize(("count", "expected_threshold"), [(3, 0.42), (30, 0.43)])
def test_look_alikes_raise_only_their_own_thresholds(rng, count, expected_threshold):
    identities = generate_identities(rng, count)
    identities[1] = l2_normalize(0.85 * identities[0] + identities[1])

    gallery, thresholds = fit_gallery(*generate_faces(rng, identities, 8))

    assert thresholds[:2].min() > MIN_THRESHOLD + 0.05
    assert thresholds[2:] == pytest.approx(expected_threshold)
    probes, classes = generate_faces(rng, identities, 20)
    assert (predict_classes(gallery, thresholds, probes) == classes).all()


@pytest.mark.parametrize("recent_count", [1, 20])
def test_each_appearance_of_person_is_recognized(rng, recent_count):
    child, adult, other = generate_identities(rng, 3)[:, None]
    groups = [(child, 1), (adult, recent_count), (other, 5)]
    faces = np.concatenate([generate_faces(rng, *group)[0] for group in groups])

    gallery, thresholds = fit_gallery(faces, np.repeat([0, 1], [1 + recent_count, 5]))

    probes, _ = generate_faces(rng, np.concatenate([child, adult]), 20)
    assert (predict_classes(gallery, thresholds, probes) == 0).all()
    assert gallery.compute_scores(probes)[:, 0].min() > 0.6


def test_face_in_wrong_directory_gets_no_prototype(rng):
    faces, classes = generate_faces(rng, generate_identities(rng, 2), 8)
    classes[8] = 0

    assert predict_classes(*fit_gallery(faces, classes), faces[8:]).tolist() == [1] * 8


def test_exported_head_applies_each_threshold_through_similarity_score(rng):
    faces, classes = generate_faces(rng, generate_identities(rng, 4), 3)
    gallery = build_gallery(faces, classes.clip(max=2), 3, MIN_THRESHOLD)
    thresholds = np.array([0.5, 0.95, 0.5])
    scorer = GalleryScorer(
        gallery.prototypes, prototype_indices=gallery.prototype_indices, thresholds=thresholds
    )
    inputs = keras.Input((128,))
    head = GalleryHead(keras.Model(inputs, inputs * 1), SINGLE_LABEL, Calibration(), scorer)

    session = Provider().open_session(head.to_onnx().SerializeToString())
    probabilities, similarities = session.run([PROBABILITIES, SIMILARITY], {EMBEDDING: faces})

    assert probabilities.argmax(axis=1).tolist() == classes.clip(max=2).tolist()
    assert (similarities >= 0.5).tolist() == (classes != 1).tolist()
