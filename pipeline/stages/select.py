"""Select the candidate to ship, then evaluate it on the test split and register it."""

import json
import logging
import shutil
from collections.abc import Container

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import SCORED_FILE, ExportRecord
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.scoring import evaluate_split
from pipeline.evaluation.selection import (
    SelectionRecord,
    describe_latency_costs,
    get_held_out_predictions,
    select_candidate,
)
from pipeline.evaluation.tasks import get_task
from pipeline.params.schema import Params
from pipeline.paths import EXPORTED, METRICS, SELECTED
from pipeline.stages.publishing import (
    build_export_metrics,
    install_model,
    log_candidate_curves,
    log_export,
)
from pipeline.tracking.run_metadata import is_experiment
from pipeline.tracking.tracker import Tracker
from serving.common.files import write_atomically
from serving.common.project import MODEL_FILE, Project
from serving.registry.store import translate_store_errors

logger = logging.getLogger(__name__)


def main(params: Params) -> None:
    dataset = Dataset(Project.find())
    candidates = {name: ExportRecord.read(EXPORTED / name) for name in params.models}
    _remove_stale_exports(candidates)
    records = list(candidates.values())
    selection = select_candidate(records, params.select)
    winner, directory = candidates[selection.winner], EXPORTED / selection.winner
    frozen = winner.trained.candidate.caches_features
    test = evaluate_split(directory / SCORED_FILE, dataset, "test", frozen=frozen)

    sample_name, predictions = get_held_out_predictions(records)
    for name, held_out in predictions.items():
        logger.info(
            "%s: %s %s, %s M multiply-adds, %.1f ms.",
            name,
            sample_name,
            _format_score(held_out),
            f"{candidates[name].multiply_adds / 1e6:,.0f}",
            candidates[name].latency_ms,
        )
    for sentence in describe_latency_costs(records):
        logger.info("%s", sentence)
    logger.info("Selected %s: %s. Test: %s.", winner.name, selection.reason, _format_score(test))
    if winner.unknown_threshold is None and params.export.unknown_rate:
        effect = "has no unknown threshold" if test.is_multi_label else "never predicts unknown"
        logger.info("The model %s: a threshold requires 3 held-out images.", effect)
    task = get_task(dataset)
    chance_warning = task.describe_chance_level(
        [winner.cross_validation or predictions[winner.name], test],
        {entry.path: entry.group for entry in dataset.entries},
    )
    if chance_warning:
        logger.warning("%s", chance_warning)
    result = SelectionRecord(verdict=selection, test=test, chance_warning=chance_warning)
    with translate_store_errors():
        _log_to_mlflow(params, dataset, records, winner, result)

    metrics = {
        "model": winner.name,
        "run_id": winner.trained.run_id,
        "test": task.compute_metrics(test),
        **build_export_metrics(winner),
    }
    if chance_warning:
        metrics["chance_warning"] = chance_warning
    if winner.int8:
        metrics["int8"] = winner.int8
    if winner.refitted_on:
        metrics["refitted"] = {"after_scoring": True, "images": winner.refitted_on}
        logger.info("The shipped model was then refitted on all %d images.", winner.refitted_on)
    result.write(SELECTED)
    install_model(directory / winner.shipped_file, MODEL_FILE, dataset)
    with write_atomically(METRICS) as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=2) + "\n")


def _remove_stale_exports(candidate_names: Container[str]) -> None:
    """Delete removed candidates' exports, which DVC would hash but never push."""
    for directory in EXPORTED.iterdir():
        if directory.is_dir() and directory.name not in candidate_names:
            shutil.rmtree(directory)


def _log_to_mlflow(
    params: Params,
    dataset: Dataset,
    candidates: list[ExportRecord],
    winner: ExportRecord,
    result: SelectionRecord,
) -> None:
    tracker = Tracker(params, dataset.project)
    logged_models = {}
    for exported in (candidate for candidate in candidates if candidate.validation):
        run, directory = tracker.get_run(exported.trained, dataset), EXPORTED / exported.name
        model_id = run.find_model_id(directory / exported.shipped_file)
        logged_models[exported.name] = (
            run,
            model_id or log_export(run, exported, directory, dataset),
        )
    run, model_id = logged_models[winner.name]
    run.log_metrics({"test": get_task(dataset).compute_metrics(result.test)})
    if result.chance_warning:
        run.set_tag("chance_warning", result.chance_warning)
    run.mark_selected()
    log_candidate_curves(run, candidates)
    if not is_experiment():
        can_be_champion = not result.chance_warning
        version, champion = tracker.register_model(model_id, run, can_be_champion=can_be_champion)
        status = f"the champion is version {champion}" if champion else "there is no champion"
        logger.info("Registered as %s version %s; %s.", params.name, version, status)


def _format_score(predictions: SplitPredictions) -> str:
    if not predictions.answers:
        return "not measured (no images)"
    task = get_task(predictions)
    unit = f"{task.score_name} on" if predictions.is_multi_label else "of"
    return f"{task.compute_score(predictions):.1%} {unit} {len(predictions.answers)}"
