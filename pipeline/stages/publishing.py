"""Publication of an exported model to its MLflow run and to models/."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord, read_hidden_units
from pipeline.evaluation.tasks import get_task
from pipeline.tracking.run import Run
from serving.common.files import remove_temporary_files, write_atomically
from serving.runtime.model_card import DETECTOR_FILE


def build_export_metrics(exported: ExportRecord) -> dict[str, Any]:
    """Return the metrics under the names that MLflow and metrics.json share."""
    splits = {"validation": exported.validation, "cross_validation": exported.cross_validation}
    return {
        "validation": {},
        **{name: get_task(p).compute_metrics(p) for name, p in splits.items() if p},
        "multiply_adds": exported.multiply_adds,
        "latency_ms": round(exported.latency_ms, 3),
        "size_mb": round(exported.file_bytes / 1e6, 3),
        "unknown_threshold": exported.unknown_threshold,
    }


def log_export(run: Run, exported: ExportRecord, directory: Path, dataset: Dataset) -> str:
    """Log a candidate's metrics, figures and model, and return the logged model's id."""
    from pipeline.reports import figures, galleries, network

    calibration_metrics = {"parity_gap": exported.parity_gap, "temperature": exported.temperature}
    run.log_metrics(build_export_metrics(exported) | calibration_metrics)
    if exported.int8:
        run.set_tag("int8", exported.int8)
    charts = {
        "class_counts": figures.plot_class_counts(dataset),
        "network": network.plot_network_diagram(exported.layers, dataset.shards.shape),
    }
    image_galleries = {
        "samples": galleries.build_sample_gallery(dataset),
        "originals_and_crops": galleries.build_crop_gallery(dataset),
    }
    if units := read_hidden_units(directory):
        charts["hidden_units"] = network.plot_hidden_units(units)
    if (validation := exported.validation) and validation.answers:
        run.log_validation_score(get_task(validation).summarize_predictions(validation))
        if outputs := validation.label_outputs:
            charts["validation_average_precision"] = figures.plot_average_precisions(outputs)
        else:
            confusion_chart = figures.plot_confusion_matrix(validation, dataset.labels)
            charts["validation_confusion"] = confusion_chart
        image_galleries["validation_predictions"] = galleries.build_prediction_gallery(
            dataset, validation
        )
    for name, chart in charts.items():
        run.log_figure(chart, name)
    for name, images in image_galleries.items():
        if images:
            run.log_image(galleries.render_contact_sheet(images), name)
    # The model is logged last, because its presence marks the run as complete.
    return run.log_model(directory / exported.shipped_file, _get_detector_path(dataset))


def log_candidate_curves(run: Run, candidates: Sequence[ExportRecord]) -> None:
    """Log one figure with the learning curves of all `candidates`."""
    histories = {
        record.name: record.trained.history for record in candidates if record.trained.history
    }
    if len(histories) > 1:
        from pipeline.reports.figures import plot_learning_curves

        run.log_figure(plot_learning_curves(histories), "candidates_curves")


def install_model(source: Path, target: Path, dataset: Dataset) -> None:
    """Replace `target` atomically, after its detector, so that readers see a complete model."""
    remove_temporary_files(target.parent)  # DVC would version it with the model.
    detector_target = target.with_name(DETECTOR_FILE)
    detector = _get_detector_path(dataset)
    if detector:
        with write_atomically(detector_target) as temporary_path:
            shutil.copyfile(detector, temporary_path)
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
    if not detector:
        detector_target.unlink(missing_ok=True)


def _get_detector_path(dataset: Dataset) -> Path | None:
    return dataset.directory / DETECTOR_FILE if dataset.summary.faces else None
