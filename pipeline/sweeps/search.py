"""The state of a sweep, in Optuna's storage: pending and completed trials.

A sweep has numbered slots, each with its own values. Each of Optuna's trials is one attempt
at a slot, and an attempt that ends without an outcome is retried.
"""

import itertools
import json
import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Literal

import optuna
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState
from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError

from pipeline.evaluation.label_metrics import Jackknife
from pipeline.evaluation.paired_tests import SplitScore
from pipeline.params.sweep import Range
from pipeline.sweeps.space import SearchSpace, TrialValues
from pipeline.tracking.leases import find_expired_leases, hold_lease
from pipeline.tracking.run import decode_correctness
from serving.common.files import compute_cache_key
from serving.common.project import Project
from serving.errors import UserError, format_error
from serving.registry.store import redact_passwords, to_sqlite_uri

# Receives a step and a score, and returns whether to prune the trial.
PruningCallback = Callable[[int, float], bool]

STORAGE_ERRORS = (SQLAlchemyError, StorageInternalError, UpdateFinishedTrialError)

_DEFAULT_TRIALS = 20
_STARTUP_TRIALS = 5
_HEARTBEAT_SECONDS = 30
_GRACE_PERIOD_SECONDS = 120
_MAX_CRASHES = 3
_SIGNIFICANT_DIGITS = 3


class TrialOutcome(BaseModel):
    """The result of a slot. The field names are stored in Optuna's database."""

    number: int  # from 1
    settings: TrialValues
    state: Literal["finished", "pruned", "failed", "repeat"]
    note: str = ""
    candidate_id: str = ""
    answers: str = ""  # per validation image: 1 if the prediction is correct, else 0
    loss: float = 0
    mean_average_precision: float | None = None  # for a multi-label dataset
    jackknife_replicates: list[float] = []  # of `mean_average_precision`
    parameters: int = 0
    seconds: float = 0

    @property
    def accuracy(self) -> float:
        return self.answers.count("1") / len(self.answers)

    @property
    def split_score(self) -> SplitScore:
        jackknife = None
        if self.jackknife_replicates:
            jackknife = Jackknife(score=self.score, replicates=self.jackknife_replicates)
        return SplitScore(decode_correctness(self.answers), jackknife)

    @property
    def score(self) -> float:
        """Accuracy, with ties broken by loss, whose weight is less than one image.

        A multi-label trial's score is its mean average precision, which has no ties to break.
        """
        if self.mean_average_precision is not None:
            return self.mean_average_precision
        return self.accuracy - (1 - 1 / (1 + self.loss)) / (2 * len(self.answers))


class SweepStudy:
    def __init__(
        self,
        project: Project,
        space: SearchSpace,
        dataset_id: str,
        storage_url: str | None,
        *,
        fresh: bool = False,
    ) -> None:
        self._project, self._space, self._sweep = project, space, space.sweep
        # `trials` is excluded, so that raising it extends the sweep.
        sweep = self._sweep
        self._name = compute_cache_key(space.id, dataset_id, sweep.method, sweep.prune, sweep.seed)
        url = storage_url or to_sqlite_uri(project.get_state_directory("sweeps") / "optuna.db")
        with project.lock("sweeps"):
            self._storage = optuna.storages.RDBStorage(
                url,
                {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else None,
                heartbeat_interval=_HEARTBEAT_SECONDS,
                grace_period=_GRACE_PERIOD_SECONDS,
            )
            if fresh:
                with suppress(KeyError):
                    optuna.delete_study(study_name=self._name, storage=self._storage)
            self._study = self._open_study()

    @cached_property
    def trial_count(self) -> int:
        if self._sweep.method == "grid":
            return min(len(self._grid), self._sweep.trials or len(self._grid))
        return self._sweep.trials or _DEFAULT_TRIALS

    @cached_property
    def key(self) -> str:
        """An id that all machines share, and that `fresh` regenerates."""
        return str(self._study.user_attrs["key"])

    def get_outcomes(self) -> list[TrialOutcome]:
        """Return the outcomes in slot order. Slots that are still running have none."""
        outcomes = (
            _get_outcome(slot, attempts) for slot, attempts in self._group_attempts().items()
        )
        return [outcome for outcome in outcomes if outcome and outcome.number <= self.trial_count]

    def run_trials(
        self, objective: Callable[[int, TrialValues, PruningCallback], TrialOutcome]
    ) -> None:
        """Call `objective` for each slot until none is pending."""
        while self._prepare_next_trial():
            # Another machine may have marked this trial as stale and retried it.
            with suppress(UpdateFinishedTrialError):
                self._study.optimize(
                    lambda trial: self._run_attempt(trial, objective), 1, catch=_NoScoreError
                )

    def _open_study(self) -> optuna.Study:
        median = optuna.pruners.MedianPruner(_STARTUP_TRIALS)
        study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            pruner=median if self._sweep.prune else optuna.pruners.NopPruner(),
            direction="maximize",
            load_if_exists=True,
        )
        if "key" not in study.user_attrs:
            study.set_user_attr("key", uuid.uuid4().hex)
        return study

    def _run_attempt(
        self,
        trial: optuna.Trial,
        objective: Callable[[int, TrialValues, PruningCallback], TrialOutcome],
    ) -> float:
        def should_prune(step: int, score: float) -> bool:
            trial.report(score, step)
            return trial.should_prune()

        with hold_lease(self._project, f"trial-{self.key}", str(trial.number)):
            attempts = self._group_attempts().items()
            slot = next(
                index
                for index, slot_attempts in attempts
                if any(attempt.number == trial.number for attempt in slot_attempts)
            )
            try:
                if slot >= self.trial_count:  # Two machines both saw the last slot free.
                    raise _NoScoreError
                outcome = objective(slot + 1, self._suggest_values(trial, slot), should_prune)
            except BaseException:
                trial.set_user_attr("stopped", True)
                raise
            trial.set_user_attr("outcome", outcome.model_dump())
        if outcome.state == "pruned":
            raise optuna.TrialPruned
        if not outcome.answers:
            raise _NoScoreError
        return outcome.score

    def _suggest_values(self, trial: optuna.Trial, slot: int) -> TrialValues:
        """Sample values. Choices are JSON, as Optuna stores no lists and equates 1 and true."""
        self._study.sampler = self._create_sampler(slot)
        settings = {}
        for key, values in self._space.values.items():
            if not isinstance(values, Range):
                settings[key] = json.loads(trial.suggest_categorical(key, _encode_choices(values)))
            elif isinstance(values.low, int):
                settings[key] = trial.suggest_int(key, values.low, int(values.high), log=values.log)
            else:
                sampled_value = trial.suggest_float(key, values.low, values.high, log=values.log)
                rounded_value = float(f"{sampled_value:.{_SIGNIFICANT_DIGITS}g}")
                settings[key] = min(max(rounded_value, values.low), values.high)
        return settings

    def _create_sampler(self, slot: int) -> optuna.samplers.BaseSampler:
        """Seed a sampler by `slot`, so that a resumed or second process does not repeat values."""
        seed = random.Random(f"{self._sweep.seed}/{slot}").getrandbits(32)
        if self._sweep.method == "tpe":
            return optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_STARTUP_TRIALS, constant_liar=True
            )
        sampler = optuna.samplers.RandomSampler(seed)
        if self._sweep.method == "random":
            return sampler
        point = dict(zip(self._space.values, self._grid[slot], strict=True))
        return optuna.samplers.PartialFixedSampler(point, sampler)

    @cached_property
    def _grid(self) -> list[tuple[str, ...]]:
        """The shuffled grid, so that the first trials give the pruner an unbiased median."""
        lists = [values for values in self._space.values.values() if isinstance(values, tuple)]
        points = list(itertools.product(*map(_encode_choices, lists)))
        random.Random(self._sweep.seed).shuffle(points)
        return points

    def _prepare_next_trial(self) -> bool:
        # Heartbeats detect trials killed on other machines. Leases detect local ones immediately.
        optuna.storages.fail_stale_trials(self._study)
        for number in find_expired_leases(self._project, f"trial-{self.key}"):
            with suppress(UpdateFinishedTrialError):
                self._study.tell(int(number), state=TrialState.FAIL, skip_if_finished=True)
        attempts = self._group_attempts()
        for slot, slot_attempts in itertools.islice(attempts.items(), self.trial_count):
            if slot_attempts[-1].state == TrialState.WAITING:
                return True
            if slot_attempts[-1].state.is_finished() and not _get_outcome(slot, slot_attempts):
                self._study.enqueue_trial(slot_attempts[-1].params, {"slot": slot})
                return True
        return len(attempts) < self.trial_count

    def _group_attempts(self) -> dict[int, list[FrozenTrial]]:
        """Optuna numbers its trials atomically, so every machine derives the same slots."""
        attempts: dict[int, list[FrozenTrial]] = {}
        for trial in self._study.get_trials(deepcopy=False):
            attempts.setdefault(trial.user_attrs.get("slot", len(attempts)), []).append(trial)
        return attempts


class _NoScoreError(Exception):
    """Makes Optuna record the trial as failed, and continue."""


@contextmanager
def translate_storage_errors(project: Project, url: str | None) -> Iterator[None]:
    try:
        yield
    except STORAGE_ERRORS as error:
        cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", None) or error
        location = f"--storage {url}" if url else project.get_state_directory("sweeps")
        raise UserError(redact_passwords(f"{location}: {format_error(cause)}")) from error


def _get_outcome(slot: int, attempts: list[FrozenTrial]) -> TrialOutcome | None:
    for attempt in attempts:
        if "outcome" in attempt.user_attrs:
            return TrialOutcome(**attempt.user_attrs["outcome"])
    crashes = [
        attempt
        for attempt in attempts
        if attempt.state == TrialState.FAIL and "stopped" not in attempt.user_attrs
    ]
    if len(crashes) < _MAX_CRASHES:
        return None
    settings = {
        key: json.loads(value) if isinstance(value, str) else value
        for key, value in crashes[-1].params.items()
    }
    note = f"the trial's process was killed {len(crashes)} times: it may be out of memory"
    return TrialOutcome(number=slot + 1, settings=settings, state="failed", note=note)


def _encode_choices(choices: tuple[object, ...]) -> list[str]:
    return [json.dumps(choice) for choice in choices]
