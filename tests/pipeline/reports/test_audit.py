from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pipeline.reports.audit.duplicates import find_duplicate_groups
from pipeline.reports.audit.label_scores import SHRINKAGE, compute_label_scores, fit_discriminant
from tests.support.images import (
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
    write_color_dataset,
)


def generate_clusters(class_sizes, width=16, separation=2.0):
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(len(class_sizes)), class_sizes)
    centers = separation * rng.normal(size=(len(class_sizes), width))
    return (centers[classes] + rng.normal(size=(len(classes), width))).astype("f"), classes


def score_labels(features, classes, group_ids=None):
    return compute_label_scores(
        features, classes, group_ids or [str(n) for n in range(len(classes))]
    )


def test_discriminant_matches_scikit_learn():
    features, classes = generate_clusters([30, 30, 30], separation=0.4)
    features *= np.linspace(0.5, 3, 16, dtype="f")

    oracle = LinearDiscriminantAnalysis("lsqr", SHRINKAGE).fit(features, classes)

    probabilities = softmax(fit_discriminant(features, classes)(features), axis=1)
    assert probabilities == pytest.approx(oracle.predict_proba(features), abs=1e-4)


@pytest.mark.parametrize("class_sizes", [[100, 100], [500, 5], [8] * 200])
def test_mislabeled_images_rank_first_with_true_class_suggested(class_sizes):
    features, true_classes = generate_clusters(class_sizes)
    mislabeled_indices = [3, 50, 99]
    classes = true_classes.copy()
    classes[mislabeled_indices] = (true_classes[mislabeled_indices] + 1) % len(class_sizes)

    indices, predicted_classes, log_odds = score_labels(features, classes)

    top_ranks = np.argsort(-log_odds)[:3]
    assert sorted(indices[top_ranks]) == mislabeled_indices
    assert list(predicted_classes[top_ranks]) == list(true_classes[indices[top_ranks]])


def test_label_scores_exclude_image_and_its_duplicates_from_training_folds():
    # In this many dimensions a classifier would memorize the random labels.
    features, classes = generate_clusters([40, 40], width=256, separation=0)
    group_ids = [str(n) for n in range(80)] * 3

    indices, predicted_classes, _ = score_labels(
        np.tile(features, (3, 1)), np.tile(classes, 3), group_ids
    )

    assert len(indices) == 240
    assert (predicted_classes == np.tile(classes, 3)[indices]).mean() < 0.65


@pytest.mark.parametrize(
    ("class_sizes", "expected_count"), [([1, 1], 0), ([1, 5, 5], 10), ([2, 2], 4)]
)
def test_single_image_class_is_not_scored(class_sizes, expected_count):
    features, classes = generate_clusters(class_sizes)

    for variant in (features, np.zeros_like(features)):
        indices, _, log_odds = score_labels(variant, classes)
        assert len(indices) == expected_count
        assert np.isfinite(log_odds).all()


def test_duplicate_groups_are_classified_as_conflict_leak_or_duplicate():
    write_color_dataset(Path("data/train"), red=6, blue=6)
    write_color_dataset(Path("data/test"), start=10, red=2, blue=2)
    save_image(
        generate_image(("red", 0), "red").resize((96, 80)), Path("data/train/red/larger.png")
    )
    save_image(generate_image(("red", 1), "red"), Path("data/train/blue/mislabeled.png"))
    save_image(generate_image(("blue", 10), "blue"), Path("data/train/blue/leaked.png"))

    groups = find_duplicate_groups(preprocess_dataset(make_params(preprocess={"size": 32})).entries)

    assert [(group.kind, {e.path for e in group.entries}) for group in groups] == [
        ("two_labels", {"train/red/1.png", "train/blue/mislabeled.png"}),
        ("leak", {"test/blue/10.png", "train/blue/leaked.png"}),
        ("duplicate", {"train/red/0.png", "train/red/larger.png"}),
    ]
