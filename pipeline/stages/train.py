"""Train one candidate, as one MLflow run."""

import logging
import time

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.models.transfer import find_trained_directory, require_dependency
from pipeline.params.backbones import split_backbone_names
from pipeline.params.schema import Params
from pipeline.paths import TRAINED
from pipeline.stages import add_error_context
from pipeline.tracking.run import Run
from pipeline.tracking.run_metadata import get_git_commit
from pipeline.tracking.tracker import Tracker
from serving.common.project import Project
from serving.registry.store import translate_store_errors

logger = logging.getLogger(__name__)


def main(params: Params, name: str) -> None:
    candidate, dataset, commit = params.models[name], Dataset(Project.find()), get_git_commit()
    with (
        translate_store_errors(),
        Tracker(params, dataset.project).start_run(name, candidate, dataset, commit) as run,
    ):
        record = TrainingRecord(name=name, candidate=candidate, run_id=run.id, git_commit=commit)
        with add_error_context(name):
            _train_candidate(record, dataset, run)
        record.write(TRAINED / name)


def _train_candidate(record: TrainingRecord, dataset: Dataset, run: Run) -> None:
    candidate = record.candidate
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    for backbone in split_backbone_names(candidate.backbone):
        if source_directory := find_trained_directory(backbone):
            require_dependency(source_directory)
            record.is_transferred = True
    if candidate.trial:
        from pipeline.training.screening import find_skip_reason

        record.passed_over = find_skip_reason(candidate, candidate.trial, dataset)
    if record.passed_over:
        run.tag("passed_over", record.passed_over)
        logger.info("Skipped %s: %s.", record.name, record.passed_over)
        return

    from pipeline.training.fitting import fit_candidate

    fitted = fit_candidate(candidate, dataset, run.log_epoch)
    fitted.save(TRAINED / record.name)
    record.seconds = fitted.state.earlier_seconds + time.perf_counter() - start_time
    record.cpu_seconds = fitted.state.earlier_cpu_seconds + time.process_time() - start_cpu_time
    record.steps = fitted.state.step
    record.input_shape = dataset.shards.shape
    record.body_id = fitted.body_id
    record.embedding_width = fitted.head.input_shape[1]
    record.layer_table = fitted.format_layer_table()
    record.history = fitted.state.history
    run.log_metrics({"train_seconds": record.seconds, "train_cpu_seconds": record.cpu_seconds})
    run.log_text(record.layer_table, "layers.txt")
    if record.history:
        from pipeline.reports.figures import plot_learning_curves

        best_epoch = fitted.state.best_epoch if candidate.keep == "best" else None
        record.kept_epoch = best_epoch or len(record.history)
        run.log_figure(plot_learning_curves({record.name: record.history}), "learning_curves")
    epoch_note = (
        f"; kept epoch {record.kept_epoch} of {len(record.history)}" if record.history else ""
    )
    logger.info("Trained %s in %.0f s%s.", record.name, record.seconds, epoch_note)
