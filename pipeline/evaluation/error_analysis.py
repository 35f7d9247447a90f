"""A model's errors by class, by pair of classes, and by image."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions

NO_FACE = "(no face)"
OTHER_CLASSES = "(all others)"
MAX_NAMED_CLASSES = 20


class ClassMetrics(NamedTuple):
    label: str
    image_count: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if the class has no images


class ConfusionMatrix(NamedTuple):
    true_labels: list[str]
    predicted_labels: list[str]
    counts: NDArray[np.int64]  # [true label, predicted label]


def compute_class_metrics(
    predictions: SplitPredictions, labels: Sequence[str]
) -> list[ClassMetrics]:
    """Return each class's metrics in ascending order of F1, with unmeasured classes last."""
    if not predictions.answers:
        return [ClassMetrics(label, 0, None, None) for label in labels]

    from sklearn.metrics import precision_recall_fscore_support

    index_by_label: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    precisions, recalls, f1_scores, image_counts = precision_recall_fscore_support(
        [index_by_label[prediction.label] for prediction in predictions.answers],
        [index_by_label.get(prediction.predicted_label, -1) for prediction in predictions.answers],
        labels=np.arange(len(labels)),
        average=None,
        zero_division=np.nan,
    )
    return [
        ClassMetrics(
            labels[index],
            int(image_counts[index]),
            None if np.isnan(precisions[index]) else float(precisions[index]),
            None if np.isnan(recalls[index]) else float(recalls[index]),
        )
        for index in np.argsort(f1_scores, kind="stable")  # NaN sorts last.
    ]


def find_confused_pairs(predictions: SplitPredictions) -> list[tuple[tuple[str, str | None], int]]:
    """Return each incorrect (label, predicted label) pair with its count, most frequent first."""
    return Counter(
        (prediction.label, prediction.predicted_label)
        for prediction in predictions.answers
        if not prediction.is_correct
    ).most_common()


def compute_confusion_matrix(
    predictions: SplitPredictions, labels: Sequence[str]
) -> ConfusionMatrix:
    """Count predictions by true and predicted label.

    Above `MAX_NAMED_CLASSES` classes, the most confused ones are kept and the rest are pooled.
    """
    named_labels = list(labels)
    true_labels = named_labels
    if len(labels) > MAX_NAMED_CLASSES:
        pairs = find_confused_pairs(predictions)
        confused_labels = [label for pair, _ in pairs for label in pair if label is not None]
        named_labels = list(dict.fromkeys([*confused_labels, *labels]))[:MAX_NAMED_CLASSES]
        true_labels = [*named_labels, OTHER_CLASSES]
    predicted_labels = list(true_labels)
    if any(prediction.predicted_label is None for prediction in predictions.answers):
        predicted_labels.append(NO_FACE)

    index_by_label = {None: -1} | {label: index for index, label in enumerate(named_labels)}
    counts = np.zeros((len(true_labels), len(predicted_labels)), np.int64)
    for prediction in predictions.answers:
        # The pooled cell counts only errors, since its correct predictions would dominate the plot.
        if prediction.label in index_by_label or not prediction.is_correct:
            row = index_by_label.get(prediction.label, len(named_labels))
            column = index_by_label.get(prediction.predicted_label, len(named_labels))
            counts[row, column] += 1
    return ConfusionMatrix(true_labels, predicted_labels, counts)


def find_confident_errors(predictions: SplitPredictions) -> list[ScoredPrediction]:
    """Return the misclassified images in descending order of confidence."""
    errors = (
        prediction
        for prediction in predictions.answers
        if prediction.predicted_label is not None and not prediction.is_correct
    )
    return sorted(errors, key=lambda prediction: -prediction.confidence)
