import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.evaluation.error_analysis import (
    MAX_NAMED_CLASSES,
    NO_FACE,
    OTHER_CLASSES,
    compute_class_metrics,
    compute_confusion_matrix,
)
from pipeline.evaluation.metrics import compute_calibration_error


def make_predictions(true_labels, predicted_labels):
    pairs = zip(true_labels, predicted_labels, strict=True)
    return SplitPredictions(answers=[ScoredPrediction("", *pair, 1, False) for pair in pairs])


def test_confusion_matrix_and_class_metrics_match_scikit_learn():
    labels = ["1", "10", "2", "never predicted"]
    rng = np.random.default_rng(0)
    true_labels, predicted_labels = (
        rng.choice(labels, 200).tolist(),
        rng.choice(labels[:3], 200).tolist(),
    )
    predictions = make_predictions(true_labels, predicted_labels)

    precision, recall, f1, _ = precision_recall_fscore_support(
        true_labels, predicted_labels, average=None, zero_division=0
    )

    assert (
        compute_confusion_matrix(predictions, labels).counts
        == confusion_matrix(true_labels, predicted_labels)
    ).all()
    assert [
        (c.label, c.precision or 0, c.recall) for c in compute_class_metrics(predictions, labels)
    ] == [(labels[i], precision[i], recall[i]) for i in np.argsort(f1)]


def test_class_metrics_count_missing_face_as_error_and_sort_unmeasured_class_last():
    predictions = make_predictions(["b", "b", "b", "c"], ["b", None, "c", "c"])

    assert compute_class_metrics(predictions, ["a", "b", "c"]) == [
        ("b", 3, 1, 1 / 3),
        ("c", 1, 0.5, 1),
        ("a", 0, None, None),
    ]


def test_pooled_confusion_matrix_keeps_frequent_pairs_and_counts_every_error():
    labels = [f"c{n}" for n in range(1000)]
    true_labels = [*labels, *labels[:50], *["c900"] * 7, "c5"]
    predicted_labels = [*labels, *labels[50:100], *["c800"] * 7, None]

    rows, columns, counts = compute_confusion_matrix(
        make_predictions(true_labels, predicted_labels), labels
    )

    assert (rows[:2], rows[MAX_NAMED_CLASSES:]) == (["c900", "c800"], [OTHER_CLASSES])
    assert columns == [*rows, NO_FACE]
    assert counts[0, 1] == 7
    assert counts.sum() - counts.diagonal()[:MAX_NAMED_CLASSES].sum() == 50 + 7 + 1


def test_calibration_error_weights_bins_by_image_count():
    confidence = np.float32([1] * 6 + [0.5] * 4)
    is_correct = np.array([1, 1, 1, 0, 0, 0, 1, 1, 1, 0], bool)

    assert compute_calibration_error(confidence, is_correct) == pytest.approx(
        0.6 * 0.5 + 0.4 * 0.25
    )
