"""The training loop, for both images and cached features."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.evaluation.tasks import LearningTask
from pipeline.models.framework import keras
from pipeline.params.candidate import Candidate
from pipeline.training.checkpoints import Checkpoint, TrainingState
from pipeline.training.data_loaders import Batch, DataLoader
from pipeline.training.schedules import (
    compute_plateau_factor,
    compute_rate_factor,
    generate_epoch_batches,
)
from pipeline.training.steps import StepRunner
from serving.common.progress import track_progress
from serving.errors import UserError

logger = logging.getLogger(__name__)

type EpochCallback = Callable[[int, dict[str, float]], None]

# Validation stores no gradients, so a batch this much larger needs no more memory than training.
_VALIDATION_BATCH_MULTIPLIER = 4


class DivergedError(UserError):
    """The loss or the weights became NaN or infinite."""


class TrialPrunedError(Exception):
    """Raised by `on_epoch` to end a run that will not be resumed."""


class Trainer:
    """Fits `model`, which outputs logits. `pretrained_weights` train at `fine_tune_rate`."""

    def __init__(
        self,
        model: keras.Model,
        candidate: Candidate,
        task: LearningTask,
        train: DataLoader,
        validation: DataLoader,
        pretrained_weights: Sequence[keras.Variable] = (),
    ) -> None:
        self._model = model
        self._candidate, self._task = candidate, task
        self._train, self._validation = train, validation
        self._step_runner = StepRunner(
            model, candidate, task, train.examples.targets, pretrained_weights
        )
        self.variables = self._step_runner.variables

    def fit(self, checkpoint: Checkpoint, on_epoch: EpochCallback) -> TrainingState:
        """Train from the checkpoint's state, and keep the weights that `candidate.keep` selects."""
        candidate, classes = self._candidate, self._train.examples.classes
        state, best_weights = checkpoint.restore()
        steps_per_epoch = len(generate_epoch_batches(classes, candidate, 0))
        total_steps = candidate.steps or steps_per_epoch * candidate.epochs
        if state.step:
            logger.info("Resuming at step %d of %d.", state.step, total_steps)
        for epoch, metrics in enumerate(state.history, start=1):
            on_epoch(epoch, metrics)

        with track_progress("Training", total_steps, done=state.step) as advance:
            while state.step < total_steps and not self._should_stop_early(state):
                epoch, epoch_step = divmod(state.step, steps_per_epoch)
                batch_indices = generate_epoch_batches(classes, candidate, epoch)
                batch_indices = batch_indices[: total_steps - epoch * steps_per_epoch]
                plateau_factor = compute_plateau_factor(candidate, _get_validation_losses(state))
                for batch in self._train.iterate_batches(batch_indices[epoch_step:]):
                    checkpoint.save_if_due(state, best_weights)
                    rate_factor = compute_rate_factor(candidate, state.step, total_steps)
                    self._run_step(batch, plateau_factor * rate_factor, state)
                    advance(1)
                metrics = {
                    "train_loss": state.loss_sum / len(batch_indices),
                    "train_accuracy": state.accuracy_sum / len(batch_indices),
                    "learning_rate": plateau_factor * rate_factor * candidate.learning_rate,
                    **self._compute_validation_metrics(),
                }
                state.loss_sum = state.accuracy_sum = 0.0
                state.history.append(metrics)
                if _is_last_epoch_best(state):
                    state.best_epoch = epoch + 1
                    best_weights = self._model.get_weights() if candidate.keep == "best" else []
                on_epoch(epoch + 1, metrics)
        if best_weights:
            self._model.set_weights(best_weights)
        if not all(np.isfinite(weight).all() for weight in self._model.get_weights()):
            raise self._create_diverged_error("the weights became non-finite", state)
        return state

    def _run_step(self, batch: Batch, rate_factor: float, state: TrainingState) -> None:
        loss, accuracy = self._step_runner.train_batch(batch, rate_factor)
        if not math.isfinite(loss):
            raise self._create_diverged_error(f"the loss became {loss}", state)
        state.step += 1
        state.loss_sum += loss
        state.accuracy_sum += accuracy

    def _compute_validation_metrics(self) -> dict[str, float]:
        classes = self._validation.examples.classes
        if not len(classes):
            return {}
        batch_size = self._candidate.batch_size * _VALIDATION_BATCH_MULTIPLIER
        batch_indices = np.array_split(
            np.arange(len(classes)), math.ceil(len(classes) / batch_size)
        )
        batches, task = self._validation.iterate_batches(batch_indices), self._task
        results = [
            (losses, is_correct, task.retain_outputs(logits))
            for losses, is_correct, logits in map(self._step_runner.score_batch, batches)
        ]
        losses, is_correct, outputs = map(np.concatenate, zip(*results, strict=True))
        # With an unweighted loss, the best epoch could be one that ignores a rare class.
        weights = 1 / np.bincount(classes)[classes] if self._candidate.balance_classes else None
        metrics = {
            "validation_loss": float(np.average(losses, weights=weights)),
            "validation_accuracy": float(is_correct.mean()),
        }
        if outputs.size:  # Otherwise the task's score is the accuracy.
            targets = self._validation.examples.targets
            metrics[f"validation_{task.score_key}"] = task.score_logits(outputs, targets)
        return metrics

    def _should_stop_early(self, state: TrainingState) -> bool:
        if not state.best_epoch:
            return False
        if state.history[-1]["validation_loss"] < (self._candidate.stop_below or -math.inf):
            return True
        return len(state.history) - state.best_epoch >= (self._candidate.patience or math.inf)

    def _create_diverged_error(self, reason: str, state: TrainingState) -> DivergedError:
        return DivergedError(
            f"learning_rate: {reason} at step {state.step + 1}, and no weights were saved: "
            f"use a value below {self._candidate.learning_rate:g}"
        )


def _get_validation_losses(state: TrainingState) -> list[float]:
    return [metrics["validation_loss"] for metrics in state.history if "validation_loss" in metrics]


def _is_last_epoch_best(state: TrainingState) -> bool:
    loss = state.history[-1].get("validation_loss", math.nan)
    if state.best_epoch is None:
        return math.isfinite(loss)
    return loss < state.history[state.best_epoch - 1]["validation_loss"]
