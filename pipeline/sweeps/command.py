"""The steps of `facecli sweep`: preprocess, run the trials, and apply the best one."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.artifacts.dataset import Dataset
from pipeline.params.editing import edit_params
from pipeline.params.loading import load_params
from pipeline.paths import PARAMS
from pipeline.sweeps.ranking import build_table, describe_best_trial, rank_outcomes
from pipeline.sweeps.search import SweepStudy, TrialOutcome, translate_storage_errors
from pipeline.sweeps.space import SearchSpace
from serving.common.project import Project
from serving.errors import UserError
from serving.registry.store import translate_store_errors

logger = logging.getLogger(__name__)


def run_sweep(
    project: Project,
    storage_url: str | None,
    show_table: Callable[[Sequence[Sequence[str]]], None],
    *,
    fresh: bool,
    apply: bool,
) -> None:
    """Run or resume the sweep. Like a stage, it requires `project` as the working directory."""
    params = load_params()
    space = SearchSpace(params)
    _reproduce_dataset(project)
    dataset = Dataset(project)
    if not dataset.get_examples("validation"):
        raise UserError(
            "a sweep requires validation images, got 0: add images, or raise "
            f"preprocess.validation={params.preprocess.validation}"
        )
    with translate_store_errors(), translate_storage_errors(project, storage_url):
        study = SweepStudy(project, space, dataset.id, storage_url, fresh=fresh)
        if (completed_count := len(study.get_outcomes())) < study.trial_count:
            from pipeline.sweeps.runner import SweepRunner

            suffix = f", of which {completed_count} are complete" if completed_count else ""
            logger.info("Sweeping %s: %d trials%s.", space.name, study.trial_count, suffix)
            SweepRunner(params, space, study, dataset).run_trials()
        outcomes = study.get_outcomes()

    ranked, running_count = rank_outcomes(outcomes), study.trial_count - len(outcomes)
    if not ranked and not running_count:
        raise UserError(f"every trial failed (--fresh retries them): {outcomes[0].note}")
    if ranked:
        show_table(build_table(outcomes))
        logger.info("%s", describe_best_trial(ranked, params.select.significance))
    if running_count:
        logger.info(
            "%d more trials are running in other processes%s: rerun this command when they finish.",
            running_count,
            ", so nothing was applied" if apply else "",
        )
    elif apply:
        _apply_best_trial(ranked[0], space)
    else:
        logger.info("Rerun with --apply to write its values to %s.", PARAMS)


def _reproduce_dataset(project: Project) -> None:
    """Update the shards, so that trials use the same data as the next `dvc repro`."""
    command = [sys.executable, "-m", "dvc", "repro", "--allow-missing", "preprocess"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    # DVC rejects a concurrent process; the lock makes it wait instead.
    with project.lock("sweeps"):
        result = subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | {"PATH": path})
    if result.returncode:
        raise UserError(f"`dvc repro preprocess` failed with exit code {result.returncode}")


def _apply_best_trial(outcome: TrialOutcome, space: SearchSpace) -> None:
    params = load_params()  # The file may have been edited during the sweep.
    if SearchSpace(params).id != space.id:
        raise UserError(f"{PARAMS}: models.{space.name} or sweep has changed: nothing was applied")
    models = params.models | {space.name: space.build_candidate(outcome.settings)}
    edit_params(PARAMS, params.model_copy(update={"models": models}))
    logger.info("Updated %s. `dvc repro` trains the model and scores the test split.", PARAMS)
