"""Charts of the data and of model quality, for MLflow and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.scores import LabelOutputs, SplitPredictions
from pipeline.datasets.preprocessing.splits import SPLITS
from pipeline.evaluation.error_analysis import (
    MAX_NAMED_CLASSES,
    OTHER_CLASSES,
    compute_confusion_matrix,
)
from pipeline.evaluation.label_metrics import compute_label_metrics
from pipeline.evaluation.metrics import compute_accuracy_interval, compute_calibration_bins
from pipeline.evaluation.operating_point import compute_precision_curve
from pipeline.evaluation.selection import get_held_out_predictions
from pipeline.evaluation.tasks import get_task
from pipeline.reports.style import (
    BLUE,
    GRAY,
    MAX_WIDTH,
    ORANGE,
    PANEL_HEIGHT,
    PANEL_WIDTH,
    StyledFigure,
    shorten_label,
    use_chart_style,
)

CURVE_METRICS = ("loss", "accuracy")
_MAX_BAR_COUNT = 40


@use_chart_style()
def plot_learning_curves(
    histories: Mapping[str, Sequence[Mapping[str, float]]], metrics: Sequence[str] = CURVE_METRICS
) -> Figure:
    """Plot one panel per metric and one color per candidate. Validation lines are dashed."""
    figure = StyledFigure(figsize=(PANEL_WIDTH * len(metrics), PANEL_HEIGHT))
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for index, (name, history) in enumerate(histories.items()):
            for split, line_style in (("train", "-"), ("validation", "--")):
                key = f"{split}_{metric}"
                if values := [epoch[key] for epoch in history if key in epoch]:
                    axes.plot(
                        range(1, len(values) + 1),
                        values,
                        linestyle=line_style,
                        marker="o" if len(values) == 1 else "",
                        color=f"C{index}",
                        label=f"{name}, {split}",
                    )
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    # Explicit entries, because matplotlib omits a label that starts with an underscore.
    axes.legend(axes.lines, [line.get_label() for line in axes.lines])
    return figure


@use_chart_style()
def plot_confusion_matrix(predictions: SplitPredictions, labels: Sequence[str]) -> Figure:
    """Plot correct predictions in blue and errors in orange, on separate color scales."""
    true_labels, predicted_labels, counts = compute_confusion_matrix(predictions, labels)
    is_pooled = len(labels) > MAX_NAMED_CLASSES
    is_correct = np.eye(*counts.shape, dtype=np.bool_)
    is_correct[-1] &= not is_pooled
    side = min(7.2, 3 + 0.28 * len(predicted_labels))
    figure = StyledFigure(figsize=(side, side))
    axes = figure.subplots()
    for cell_mask, colormap in ((is_correct, "Blues"), (~is_correct, "Oranges")):
        visible_counts = np.ma.masked_where(~cell_mask | (counts == 0), counts)
        max_count = np.max([1, counts[cell_mask].max(initial=0), counts[is_correct].max() / 4])
        # Use only the light part of the colormap, so that black text stays legible.
        axes.pcolormesh(visible_counts, cmap=colormap, vmin=-0.3 * max_count, vmax=1.8 * max_count)
    for row, column in zip(*np.nonzero(counts), strict=True):
        text = str(counts[row, column])
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, in_layout=False)
    axes.set_xticks(
        np.arange(len(predicted_labels)) + 0.5,
        map(shorten_label, predicted_labels),
        size=9,
        **_get_tick_rotation(predicted_labels),
    )
    axes.set_yticks(np.arange(len(true_labels)) + 0.5, map(shorten_label, true_labels), size=9)
    axes.set(xlabel="predicted label", ylabel="true label", ylim=(len(true_labels), 0))
    if is_pooled:
        axes.set_title(
            f"{MAX_NAMED_CLASSES} of {len(labels):,} classes; {OTHER_CLASSES} counts only errors",
            size=9,
        )
    return figure


@use_chart_style()
def plot_average_precisions(outputs: LabelOutputs) -> Figure:
    """Plot the labels with the lowest average precision, worst at the top."""
    rows = [row for row in compute_label_metrics(outputs) if row.average_precision is not None]
    rows = rows[:_MAX_BAR_COUNT]
    figure = StyledFigure(figsize=(PANEL_WIDTH, 1 + 0.2 * len(rows)))
    axes = figure.subplots()
    axes.barh(range(len(rows)), [row.average_precision or 0 for row in rows], color=BLUE)
    axes.set_yticks(range(len(rows)), [shorten_label(row.label) for row in rows])
    axes.invert_yaxis()
    axes.set(xlabel="average precision", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


@use_chart_style()
def plot_accuracy_against_latency(candidates: Sequence[ExportRecord], winner_name: str) -> Figure:
    figure = StyledFigure(figsize=(PANEL_WIDTH, PANEL_HEIGHT))
    axes = figure.subplots()
    sample_name, predictions = get_held_out_predictions(candidates)
    task = get_task(predictions[winner_name])
    for candidate in (record for record in candidates if record.name in predictions):
        metrics = task.compute_metrics(predictions[candidate.name])
        if (score := metrics[task.score_key]) is not None:
            point = candidate.latency_ms, score
            color = BLUE if candidate.name == winner_name else GRAY
            low, high = (metrics[f"{task.score_key}_{end}"] or 0 for end in ("low", "high"))
            axes.vlines(candidate.latency_ms, low, high, color)
            axes.plot(*point, "o", color=color)
            axes.annotate(candidate.name, point, (7, -3), textcoords="offset points")
    latencies = [candidate.latency_ms for candidate in candidates if candidate.validation]
    axes.set(xscale="log", xlim=(min(latencies) / 2, max(latencies) * 5))
    axes.set(xlabel="latency on one CPU thread (ms)", ylabel=f"{sample_name} {task.score_name}")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@use_chart_style()
def plot_reliability_diagram(predictions: SplitPredictions) -> Figure:
    """Plot the accuracy of each confidence bin, with its 95% interval."""
    figure = StyledFigure(figsize=(PANEL_WIDTH, PANEL_HEIGHT))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
    bins = compute_calibration_bins(*get_task(predictions).list_decisions(predictions))
    for image_count, correct_count, confidence in zip(*bins, strict=True):
        interval = compute_accuracy_interval(int(correct_count), int(image_count))
        axes.vlines(confidence, *interval, BLUE, alpha=0.3)
    marker_sizes = 12 + 200 * bins.image_counts / bins.image_counts.sum()
    accuracies = bins.correct_counts / bins.image_counts
    axes.scatter(bins.mean_confidences, accuracies, marker_sizes, BLUE, clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


@use_chart_style()
def plot_precision_against_coverage(
    predictions: SplitPredictions, confidence_threshold: float | None
) -> Figure:
    """Plot the precision of accepted labels as the confidence threshold falls."""
    curve = compute_precision_curve(predictions)
    coverages = curve.accepted_counts / len(predictions.answers)
    precisions = 1 - curve.error_counts / curve.accepted_counts
    figure = StyledFigure(figsize=(PANEL_WIDTH, PANEL_HEIGHT))
    axes = figure.subplots()
    axes.plot(coverages, precisions, color=BLUE, marker="o" if len(coverages) == 1 else "")
    if confidence_threshold and (count := (curve.thresholds >= confidence_threshold).sum()):
        label = f"confidence threshold {confidence_threshold:g}"
        axes.plot(coverages[count - 1], precisions[count - 1], "o", color=ORANGE, label=label)
        axes.legend(loc="lower left")
    lowest = min(0.95, precisions.min(initial=1))
    axes.set(xlabel="coverage", ylabel="precision", xlim=(0, 1.02))
    axes.set_ylim(lowest - (1 - lowest) / 20, 1 + (1 - lowest) / 20)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


@use_chart_style()
def plot_similarity_histogram(predictions: SplitPredictions, threshold: float) -> Figure:
    all_scores = (prediction.similarity_score for prediction in predictions.answers)
    scores = np.array([score for score in all_scores if score is not None])
    figure = StyledFigure(figsize=(PANEL_WIDTH, PANEL_HEIGHT))
    axes = figure.subplots()
    bin_edges = np.histogram_bin_edges(np.append(scores, threshold), 40)
    groups = [scores[scores < threshold], scores[scores >= threshold]]
    axes.hist(groups, bin_edges.tolist(), stacked=True, color=[ORANGE, BLUE])
    axes.axvline(threshold, color=ORANGE, linestyle="--", label="unknown threshold")
    axes.set(xlabel="similarity score", ylabel="images")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1))
    return figure


@use_chart_style()
def plot_class_counts(dataset: Dataset) -> Figure:
    """Plot the images per class in descending order, stacked by split."""
    counts = dataset.count_images()
    labels = sorted(
        dataset.labels, key=lambda label: -sum(counts[label, split] for split in SPLITS)
    )
    has_bars = len(labels) <= _MAX_BAR_COUNT
    width = min(MAX_WIDTH, 3.5 + 0.4 * len(labels)) if has_bars else PANEL_WIDTH
    figure = StyledFigure(figsize=(width, 2.8))
    axes = figure.subplots()
    positions, bottoms = np.arange(len(labels)), np.zeros(len(labels))
    for split in SPLITS:
        heights = np.array([counts[label, split] for label in labels])
        tops = bottoms + heights
        if has_bars:
            axes.bar(positions, heights, bottom=bottoms, label=split)
        else:  # One bar per class takes seconds for 1,000 classes.
            axes.fill_between(positions, bottoms, tops, step="mid", label=split, linewidth=0)
        bottoms = tops
    if has_bars:
        axes.set_xticks(positions, map(shorten_label, labels), **_get_tick_rotation(labels))
    else:
        axes.set(xlabel=f"{len(labels):,} classes, largest first")
    axes.set(ylabel="images", ylim=(0, None))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(SPLITS))
    return figure


def _get_tick_rotation(labels: Sequence[str]) -> dict[str, Any]:
    """Return text properties that rotate `labels` if they would overlap horizontally."""
    would_overlap = len(labels) * max(map(len, labels)) > 32
    return {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if would_overlap else {}
