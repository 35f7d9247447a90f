"""Render the self-contained HTML report on the data and the models."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord, read_hidden_units
from pipeline.artifacts.scores import SplitPredictions
from pipeline.datasets.preprocessing.splits import SPLITS
from pipeline.evaluation import error_analysis
from pipeline.evaluation.selection import (
    SelectionRecord,
    describe_latency_costs,
    get_held_out_predictions,
)
from pipeline.evaluation.tasks import get_task
from pipeline.reports import figures, galleries, network
from pipeline.reports.audit.duplicates import DuplicateGroup
from pipeline.reports.audit.label_issues import LabelAudit
from pipeline.reports.rendering import render_template

_MAX_DUPLICATE_GROUPS = 12
_THUMBNAILS_PER_GROUP = 3

type TemplateContext = dict[str, Any]


def render_page(
    project_name: str,
    dataset: Dataset,
    candidates: Sequence[ExportRecord],
    selection: SelectionRecord,
    audit: LabelAudit,
    duplicate_groups: Sequence[DuplicateGroup],
    export_directory: Path,
) -> str:
    """Return the page's HTML. `export_directory` has one subdirectory per candidate."""
    winner = next(record for record in candidates if record.name == selection.verdict.winner)
    has_test_split = bool(selection.test.answers)
    predictions = winner.validation if winner.validation and not has_test_split else selection.test
    return render_template(
        "page.html",
        project_name=project_name,
        winner=winner,
        selection=selection.verdict,
        chance_warning=selection.chance_warning,
        split="test" if has_test_split else "validation",
        task=get_task(dataset),
        metrics=get_task(dataset).compute_metrics(predictions),
        **_build_models_context(dataset, candidates, winner, export_directory),
        **_build_predictions_context(dataset, predictions),
        confidence_threshold=winner.confidence_threshold,
        precision_chart=predictions.answers
        and not dataset.is_multi_label
        and figures.plot_precision_against_coverage(predictions, winner.confidence_threshold),
        **_build_audit_context(dataset, audit, duplicate_groups),
        **_build_data_context(dataset),
    )


def _build_models_context(
    dataset: Dataset,
    candidates: Sequence[ExportRecord],
    winner: ExportRecord,
    export_directory: Path,
) -> TemplateContext:
    records = [record for record in candidates if record.validation]
    sample_name, predictions = get_held_out_predictions(records)
    task = get_task(dataset)
    validation_metrics = {
        name: task.compute_metrics(held_out) for name, held_out in predictions.items()
    }
    histories = {
        record.name: record.trained.history for record in records if record.trained.history
    }
    can_compare = sum(bool(metrics["images"]) for metrics in validation_metrics.values()) > 1
    return {
        "candidates": candidates,
        "sample_name": sample_name,
        "latency_costs": describe_latency_costs(records),
        "validation_metrics": validation_metrics,
        "latency_chart": can_compare
        and figures.plot_accuracy_against_latency(records, winner.name),
        # One figure per metric, so that the page can stack them on a narrow screen.
        "curve_charts": {
            metric: figures.plot_learning_curves(histories, [metric])
            for metric in figures.CURVE_METRICS
            if histories
        },
        "network_diagrams": {
            record.name: network.plot_network_diagram(record.layers, dataset.shards.shape)
            for record in records
        },
        "hidden_unit_charts": {
            record.name: network.plot_hidden_units(units)
            for record in records
            if (units := read_hidden_units(export_directory / record.name))
        },
    }


def _build_predictions_context(dataset: Dataset, predictions: SplitPredictions) -> TemplateContext:
    threshold = predictions.unknown_threshold
    rejected = [prediction for prediction in predictions.answers if prediction.is_unknown]
    rejected.sort(key=lambda prediction: prediction.similarity_score or 0)
    errors = error_analysis.find_confident_errors(predictions)
    has_labels = any(prediction.predicted_label is not None for prediction in predictions.answers)
    return {
        "class_metrics": get_task(dataset).compute_class_metrics(predictions, dataset.labels),
        "error_count": int((~predictions.is_correct).sum()),
        "confusion_chart": predictions.answers
        and not dataset.is_multi_label
        and figures.plot_confusion_matrix(predictions, dataset.labels),
        "confused_pairs": error_analysis.find_confused_pairs(predictions),
        "error_gallery": galleries.load_prediction_thumbnails(dataset, errors),
        "prediction_gallery": galleries.build_prediction_gallery(dataset, predictions),
        "reliability_chart": has_labels and figures.plot_reliability_diagram(predictions),
        "threshold": threshold,
        "similarity_chart": threshold is not None
        and figures.plot_similarity_histogram(predictions, threshold),
        "rejected_count": len(rejected),
        "rejected_correct_count": sum(prediction.is_correct for prediction in rejected),
        "rejected_gallery": galleries.load_prediction_thumbnails(dataset, rejected),
    }


def _build_audit_context(
    dataset: Dataset, audit: LabelAudit, duplicate_groups: Sequence[DuplicateGroup]
) -> TemplateContext:
    disagreements = audit.disagreements
    return {
        "audit": audit,
        "disagreement_count": len(disagreements),
        "label_issue_gallery": [
            galleries.load_thumbnail(
                dataset,
                issue.entry,
                f"{issue.suggested_label}? ({issue.score:.2f})",
                is_error=True,
                tensor_id=issue.tensor_id,
            )
            for issue in disagreements[: galleries.GALLERY_SIZE]
        ],
        "duplicate_counts": Counter(group.kind for group in duplicate_groups),
        "duplicate_galleries": [
            (group, _build_duplicate_gallery(dataset, group))
            for group in duplicate_groups[:_MAX_DUPLICATE_GROUPS]
        ],
    }


def _build_duplicate_gallery(dataset: Dataset, group: DuplicateGroup) -> list[galleries.Thumbnail]:
    # One entry per label and split comes first, since those show the conflict or the leak.
    distinct = {(entry.label, entry.split): entry for entry in reversed(group.entries)}
    ordered_entries = (*reversed(distinct.values()), *group.entries)
    entries = list({id(entry): entry for entry in ordered_entries if entry.tensor}.values())
    return [
        galleries.load_thumbnail(dataset, entry, entry.split or "excluded")
        for entry in entries[:_THUMBNAILS_PER_GROUP]
    ]


def _build_data_context(dataset: Dataset) -> TemplateContext:
    return {
        "summary": dataset.summary,
        "input_shape": dataset.shards.shape,
        "split_sizes": Counter({split: len(dataset.get_entries(split)) for split in SPLITS}),
        "image_counts": dataset.count_images(),
        "class_count_chart": figures.plot_class_counts(dataset),
        "sample_gallery": galleries.build_sample_gallery(dataset),
        "crop_gallery": galleries.build_crop_gallery(dataset),
        "skipped_entries": [entry for entry in dataset.entries if entry.skipped],
    }
