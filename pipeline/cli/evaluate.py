"""The `evaluate` command."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serving.cli.exits import EXIT_CHECK_FAILED
from serving.cli.options import DeviceOption, JsonOption, ModelOption
from serving.errors import UserError, require_extra

if TYPE_CHECKING:
    from pipeline.deployment.evaluation import Evaluation
    from serving.common.project import Project
    from serving.predictor import Predictor

logger = logging.getLogger(__name__)

_PAGE_PATH = Path("build/evaluation.html")
_AVERAGE_PRECISION_KEY = "mean_average_precision"
_MAX_PRINTED_CLASSES = 20
_MAX_PRINTED_ERRORS = 5
_OVERLAP_WARNINGS = {
    "exact copies only": "Some training images are not in this project, so resized or edited "
    "copies of them cannot be detected. Exact copies are excluded.",
    "not possible": "The model file does not list its training images, so they cannot be "
    "excluded and may inflate the score. Export it again with `dvc repro --force`.",
}


def evaluate(
    data: Annotated[Path, typer.Argument(help="Labelled images, in any layout that init reads.")],
    model: ModelOption = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="FILE|URI", help="A second model, for a paired test on the images."),
    ] = None,
    min_accuracy: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with code 1 below this accuracy.")
    ] = None,
    min_average_precision: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="Multi-label: exit with code 1 below this mean average precision."
        ),
    ] = None,
    as_json: JsonOption = False,
    page: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The HTML page. [default: {_PAGE_PATH}]")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Score a model on labelled images, excluding those that it was trained on."""
    with require_extra("train"):
        from pipeline.deployment.evaluation import evaluate_data
        from serving.common.project import Project
        from serving.predictor import Predictor

    project, predictor = Project.find(), Predictor.load(model, device)
    if min_average_precision is not None and not predictor.card.is_multi_label:
        raise UserError("--min-average-precision requires a multi-label model: use --min-accuracy")
    baseline_predictor = Predictor.load(baseline, device) if baseline else None
    evaluation = evaluate_data(project, data, predictor, baseline_predictor)
    result = evaluation.as_dict()
    print(json.dumps(result) if as_json else _format_result(result), flush=True)
    if warning := _OVERLAP_WARNINGS.get(evaluation.overlap_check):
        logger.warning("%s", warning)
    title = f"{model or predictor.path} on {data}"
    _write_page(page or project.root / _PAGE_PATH, title, evaluation, result, predictor)
    if project.is_initialized:
        names = {"data": data, "model": model or predictor.path, "baseline": baseline}
        _log_to_mlflow(project, names, evaluation.data_hash, result, predictor)
    if min_accuracy is not None and result["accuracy"] < min_accuracy:
        logger.error("Accuracy %g is below --min-accuracy %g.", result["accuracy"], min_accuracy)
        raise typer.Exit(EXIT_CHECK_FAILED)
    if min_average_precision is not None:
        if (score := result[_AVERAGE_PRECISION_KEY]) is None:
            raise UserError(
                "--min-average-precision: not measured, because every image has the same labels"
            )
        if score < min_average_precision:
            logger.error(
                "Mean average precision %g is below --min-average-precision %g.",
                *(score, min_average_precision),
            )
            raise typer.Exit(EXIT_CHECK_FAILED)


def _format_result(result: dict[str, Any]) -> str:
    from serving.common.tables import format_interval, format_table

    def format_fraction(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    def format_score(metrics: dict[str, Any], key: str) -> str:
        values = [metrics[f"{key}{suffix}"] for suffix in ("", "_low", "_high")]
        return "-" if None in values else format_interval(*values)

    excluded = (f"{count} {key.replace('_', ' ')}" for key, count in result["excluded"].items())
    is_multi_label = _AVERAGE_PRECISION_KEY in result
    score_key = _AVERAGE_PRECISION_KEY if is_multi_label else "accuracy"
    score = f"{format_score(result, score_key)} on {result['images']} images"
    summary = [[score_key.replace("_", " ").capitalize(), score]]
    class_keys = ["precision", "recall"]
    if is_multi_label:
        summary.append(["Macro F1", format_fraction(result["macro_f1"])])
        summary.append(["Accuracy (exact match)", format_score(result, "accuracy")])
        class_keys.append("average_precision")
    else:
        summary.append(["Balanced accuracy", format_fraction(result["balanced_accuracy"])])
    calibration_error = result["calibration_error"]
    summary += [
        ["Calibration error", "-" if calibration_error is None else f"{calibration_error:.3f}"],
        ["Unknown rate", format_fraction(result["unknown_rate"])],
        ["Excluded", ", ".join(excluded)],
    ]
    if baseline := result["baseline"]:
        paired_test = (
            f"only the model is correct on {baseline['only_model_correct']}, and only the "
            f"baseline on {baseline['only_baseline_correct']} (p = {baseline['p_value']:.2g})"
        )
        if is_multi_label:
            paired_test = f"p = {baseline['p_value']:.2g} for the difference"
        summary.append(["Baseline", f"{format_score(baseline, score_key)}; {paired_test}"])
    classes = [["LABEL", "IMAGES", *(key.replace("_", " ").upper() for key in class_keys)]] + [
        [c["label"], str(c["image_count"]), *(format_fraction(c[key]) for key in class_keys)]
        for c in result["classes"][:_MAX_PRINTED_CLASSES]
    ]
    errors = [["WORST ERRORS", "LABEL", "PREDICTED", "CONFIDENCE"]] + [
        [e["path"], e["label"], e["predicted_label"], format_fraction(e["confidence"])]
        for e in result["worst_errors"][:_MAX_PRINTED_ERRORS]
    ]
    return "\n\n".join(format_table(rows) for rows in (summary, classes, errors) if len(rows) > 1)


def _write_page(
    path: Path, title: str, evaluation: Evaluation, result: dict[str, Any], predictor: Predictor
) -> None:
    from pipeline.reports.evaluation_page import render_evaluation_page
    from serving.common.files import write_atomically

    sources = {sample.path: sample.source for sample in evaluation.data.samples}
    threshold = predictor.card.confidence_threshold
    html = render_evaluation_page(
        title, result, evaluation.predictions, evaluation.labels, sources, threshold
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", "backslashreplace")
    logger.info("Wrote %s.", path)


def _log_to_mlflow(
    project: Project,
    names: Mapping[str, object],
    data_hash: str,
    result: dict[str, Any],
    predictor: Predictor,
) -> None:
    from pipeline.params.loading import load_project_params
    from pipeline.tracking.tracker import Tracker
    from serving.registry.store import translate_store_errors

    params = {key: str(name) for key, name in names.items() if name}
    params["model_run_id"] = predictor.card.run_id
    with translate_store_errors():
        tracker = Tracker(load_project_params(project), project)
        with tracker.start_evaluation_run(data_hash, params) as run:
            run.log_metrics({"evaluation": result})
