"""Train a trial's candidate with the train stage's own code, and score it on validation."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.artifacts.dataset import Dataset
from pipeline.evaluation.paired_tests import SplitScore
from pipeline.evaluation.tasks import get_task
from pipeline.models.framework import keras
from pipeline.params.candidate import Candidate
from pipeline.sweeps.search import PruningCallback
from pipeline.training.fitting import (
    CachedFeatures,
    FittedModel,
    fit_candidate,
    fit_head,
    load_frozen_features,
)
from pipeline.training.loop import EpochCallback, TrialPrunedError
from pipeline.training.schedules import generate_epoch_batches

# The candidate keys that a frozen backbone's features depend on.
BACKBONE_KEYS = ("backbone", "backbone_output", "pooling", "size")

# Fractions of the planned epochs at which to prune. Earlier checks penalize slow convergence.
_PRUNING_FRACTIONS = (1 / 3, 1 / 2, 2 / 3)
_BATCH_SIZE = 128


@dataclass(frozen=True)
class TrialResult:
    score: SplitScore  # an image in which no face was detected is incorrect
    loss: float  # without label smoothing, which may differ between trials
    parameters: int


class TrialTrainer:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._train, self._validation = (
            dataset.get_examples("train"),
            dataset.get_examples("validation"),
        )
        self._has_tensor = np.array(
            [bool(entry.tensor) for entry in dataset.get_entries("validation")]
        )
        self._features: dict[object, CachedFeatures] = {}

    def load_features(self, candidate: Candidate) -> CachedFeatures:
        """Return a frozen backbone's features. Only the latest backbone's stay in memory."""
        backbone_key = tuple(getattr(candidate, key) for key in BACKBONE_KEYS)
        if backbone_key not in self._features:
            self._features = {backbone_key: load_frozen_features(candidate, self._dataset)}
        return self._features[backbone_key]

    def train_candidate(
        self, candidate: Candidate, on_epoch: EpochCallback, should_prune: PruningCallback
    ) -> TrialResult:
        """Train and score `candidate`. Raise `TrialPrunedError` if `should_prune` returns True."""
        pruning_steps = {
            math.ceil(fraction * self._count_epochs(candidate)): step
            for step, fraction in enumerate(_PRUNING_FRACTIONS)
        }
        pruning_steps.pop(self._count_epochs(candidate), None)
        score_key, best_score = f"validation_{get_task(self._dataset).score_key}", 0.0

        def on_epoch_end(epoch: int, metrics: dict[str, float]) -> None:
            nonlocal best_score
            on_epoch(epoch, metrics)
            if score_key not in metrics:  # Restored from a checkpoint that has only the accuracy.
                return
            best_score = max(best_score, metrics[score_key])
            if epoch in pruning_steps and should_prune(pruning_steps[epoch], best_score):
                raise TrialPrunedError(f"{best_score:.1%} after epoch {epoch}")

        keras.utils.clear_session(free_memory=False)
        if candidate.caches_features:
            features = self.load_features(candidate)
            fitted = fit_head(candidate, self._dataset, features, on_epoch_end)
        else:
            fitted = fit_candidate(candidate, self._dataset, on_epoch_end)
        return self._score_model(fitted, candidate)

    def _count_epochs(self, candidate: Candidate) -> int:
        if candidate.steps is None:
            return candidate.epochs
        return math.ceil(
            candidate.steps / len(generate_epoch_batches(self._train.classes, candidate, 0))
        )

    def _score_model(self, fitted: FittedModel, candidate: Candidate) -> TrialResult:
        task, targets, logit_batches = get_task(self._dataset), self._validation.targets, []
        for start in range(0, len(targets), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            if fitted.backbone:
                embeddings = fitted.backbone(
                    self._dataset.shards.read(self._validation.tensors[rows])
                )
            else:
                embeddings = self.load_features(candidate).validation[rows]
            logit_batches.append(np.asarray(fitted.head(embeddings)[0], np.float32))
        logits = np.concatenate(logit_batches)
        is_correct = np.zeros_like(self._has_tensor)
        is_correct[self._has_tensor] = task.check_logits(logits, targets)
        loss = abs(task.compute_losses(logits, targets)[0].mean())
        weights = [
            weight
            for model in (fitted.backbone, fitted.head)
            if model
            for weight in model.trainable_weights
        ]
        return TrialResult(
            task.summarize_outputs(is_correct, logits, targets),
            float(loss),
            sum(math.prod(weight.shape) for weight in weights),
        )
