"""Run a sweep: train each slot and log it as a nested MLflow run."""

import logging
import time
from typing import Any

from pipeline.artifacts.dataset import Dataset
from pipeline.evaluation.metrics import compute_accuracy_interval
from pipeline.params.schema import Params
from pipeline.paths import PARAMS
from pipeline.sweeps.ranking import format_trial_score, format_trial_values, rank_outcomes
from pipeline.sweeps.search import STORAGE_ERRORS, PruningCallback, SweepStudy, TrialOutcome
from pipeline.sweeps.space import SearchSpace, TrialValues
from pipeline.sweeps.trainer import BACKBONE_KEYS, TrialTrainer
from pipeline.tracking.run import Run, encode_correctness
from pipeline.tracking.run_metadata import build_run_params, build_run_tags, get_git_commit
from pipeline.tracking.tracker import Tracker
from pipeline.training.loop import TrialPrunedError
from serving.common.files import compute_cache_key
from serving.errors import UserError
from serving.registry.store import StoreError

logger = logging.getLogger(__name__)


class SweepRunner:
    def __init__(
        self, params: Params, space: SearchSpace, study: SweepStudy, dataset: Dataset
    ) -> None:
        self._params, self._space, self._study = params, space, study
        self._tracker = Tracker(params, dataset.project)
        self._trainer = TrialTrainer(dataset)
        self._tags = build_run_tags(params, space.name, dataset, get_git_commit())

    def run_trials(self) -> None:
        space, base = self._space, self._params.models[self._space.name]
        if base.caches_features and not set(space.values) & set(BACKBONE_KEYS):
            self._trainer.load_features(base)  # An error here would fail every trial.
        values = {f"space.{key}": choices for key, choices in space.values.items()}
        values |= space.sweep.model_dump(include={"method", "prune"})
        series = f"{space.name}-sweep"
        with self._tracker.start_parent_run(series, self._study.key, self._tags, values) as parent:
            self._study.run_trials(lambda *slot: self._run_trial(parent, *slot))
            if ranked := rank_outcomes(self._study.get_outcomes()):
                parent.set_tag(
                    "best_trial", f"{ranked[0].number}: {format_trial_values(ranked[0].settings)}"
                )
                parent.log_metrics(_build_metrics(ranked[0]))

    def _run_trial(
        self, parent: Run, number: int, settings: TrialValues, should_prune: PruningCallback
    ) -> TrialOutcome:
        outcome = TrialOutcome(number=number, settings=settings, state="failed")
        with self._tracker.start_child_run(parent, number, self._tags) as run:
            try:
                self._train_trial(run, outcome, should_prune)
            except TrialPrunedError as error:
                outcome.state, outcome.note = "pruned", str(error)
            except (OSError, StoreError, *STORAGE_ERRORS):
                raise  # A full disk or an unreachable server is independent of the trial's values.
            except Exception as error:
                reason = str(error) if isinstance(error, UserError) else repr(error)
                outcome.note = " ".join(reason.removeprefix(f"{PARAMS}: ").split())[:300]
                run.mark_failed(outcome.note)
            run.set_tag("outcome", outcome.state)
        result = str(outcome.state)
        if outcome.state == "finished":
            result = format_trial_score(outcome)
        note = f" ({outcome.note})" if outcome.note else ""
        logger.info(
            "Trial %d of %d, %s: %s%s.",
            number,
            self._study.trial_count,
            format_trial_values(settings),
            result,
            note,
        )
        return outcome

    def _train_trial(self, run: Run, outcome: TrialOutcome, should_prune: PruningCallback) -> None:
        try:
            candidate = self._space.build_candidate(outcome.settings)
        except UserError:
            run.log_params(outcome.settings)
            raise
        run.log_params(outcome.settings | build_run_params(self._params, candidate))
        outcome.candidate_id = compute_cache_key(candidate)
        for previous_outcome in self._study.get_outcomes():
            if (
                previous_outcome.candidate_id == outcome.candidate_id
                and previous_outcome.state != "repeat"
            ):
                outcome.state, outcome.note = (
                    "repeat",
                    f"the same network as trial {previous_outcome.number}",
                )
                outcome.answers, outcome.loss = previous_outcome.answers, previous_outcome.loss
                outcome.mean_average_precision = previous_outcome.mean_average_precision
                return
        if candidate.caches_features:
            self._trainer.load_features(candidate)  # Not timed, because all trials share them.
        start_time = time.perf_counter()
        result = self._trainer.train_candidate(candidate, run.log_epoch, should_prune)
        outcome.seconds = time.perf_counter() - start_time
        outcome.state, outcome.answers = "finished", encode_correctness(result.score.is_correct)
        outcome.loss, outcome.parameters = result.loss, result.parameters
        if jackknife := result.score.jackknife:
            outcome.mean_average_precision = jackknife.score
            outcome.jackknife_replicates = jackknife.replicates
        run.log_metrics(_build_metrics(outcome))
        run.log_validation_score(result.score)


def _build_metrics(outcome: TrialOutcome) -> dict[str, Any]:
    """Return the metrics under the stages' names, so that trials and candidates share columns."""
    image_count = len(outcome.answers)
    low, high = compute_accuracy_interval(outcome.answers.count("1"), image_count)
    validation = {"accuracy": outcome.accuracy, "accuracy_low": low, "accuracy_high": high}
    if outcome.mean_average_precision is not None:
        validation["mean_average_precision"] = outcome.mean_average_precision
    return {
        "validation": validation | {"images": image_count, "loss": outcome.loss},
        "trained_parameters": outcome.parameters,
        "train_seconds": outcome.seconds,
    }
