"""Periodic checkpoints, from which an interrupted training run resumes."""

import json
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline.models.framework import keras
from pipeline.params.candidate import Candidate
from serving.common.files import compute_cache_key, write_atomically

_STATE_KEY = "position"


@dataclass
class TrainingState:
    """The progress of a run. The field names are the stored JSON keys."""

    step: int = 0
    loss_sum: float = 0.0  # over the current epoch's steps
    accuracy_sum: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # one entry per epoch
    best_epoch: int | None = None
    earlier_seconds: float = 0.0  # elapsed before the run was resumed
    earlier_cpu_seconds: float = 0.0


@dataclass(frozen=True)
class CheckpointSchedule:
    """Save every `min_interval_seconds`, unless saving would exceed `max_time_fraction`."""

    min_interval_seconds: float = 5.0
    max_time_fraction: float = 0.02
    get_time: Callable[[], float] = time.monotonic
    get_cpu_time: Callable[[], float] = time.process_time


DEFAULT_CHECKPOINT_SCHEDULE = CheckpointSchedule()


def compute_checkpoint_id(candidate: Candidate, dataset_id: str, backbone_id: str | None) -> str:
    """Hash a run's inputs. The id depends on the class and field names in `repr(candidate)`."""
    return compute_cache_key((candidate, dataset_id, backbone_id))


class Checkpoint:
    """An .npz file with the values of `variables`, the best epoch's weights and the state."""

    def __init__(
        self, path: Path, variables: Sequence[keras.Variable], schedule: CheckpointSchedule
    ) -> None:
        self._path = path
        self._variables = variables
        self._schedule = schedule
        self._start_time, self._start_cpu_time = schedule.get_time(), schedule.get_cpu_time()
        self._next_save_time = self._start_time + schedule.min_interval_seconds

    def restore(self) -> tuple[TrainingState, list[np.ndarray]]:
        """Assign the variables, and return the state and the best epoch's weights.

        A missing, corrupt or incompatible file gives the initial state.
        """
        try:
            with np.load(self._path) as archive:
                state = TrainingState(**json.loads(archive[_STATE_KEY].item()))
                arrays = [array for name, array in archive.items() if name != _STATE_KEY]
        except OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
            return TrainingState(), []
        values, best_weights = arrays[: len(self._variables)], arrays[len(self._variables) :]
        if [value.shape for value in values] != [tuple(v.shape) for v in self._variables]:
            return TrainingState(), []
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        return state, best_weights

    def save_if_due(self, state: TrainingState, best_weights: Sequence[np.ndarray]) -> None:
        schedule = self._schedule
        save_start_time = schedule.get_time()
        if save_start_time < self._next_save_time:
            return
        arrays = [*(variable.numpy() for variable in self._variables), *best_weights]
        seconds = state.earlier_seconds + save_start_time - self._start_time
        cpu_seconds = state.earlier_cpu_seconds + schedule.get_cpu_time() - self._start_cpu_time
        saved_state = replace(state, earlier_seconds=seconds, earlier_cpu_seconds=cpu_seconds)
        with write_atomically(self._path) as temporary_path:
            np.savez(temporary_path, *arrays, position=json.dumps(asdict(saved_state)))
        save_end_time = schedule.get_time()
        interval_seconds = (save_end_time - save_start_time) / schedule.max_time_fraction
        self._next_save_time = save_end_time + max(schedule.min_interval_seconds, interval_seconds)
