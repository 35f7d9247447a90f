"""Learning rate schedules, and the order of the training examples."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.params.candidate import Candidate


def compute_rate_factor(candidate: Candidate, step: int, total_steps: int) -> float:
    """Return the fraction of the peak learning rate to use at the zero-based `step`."""
    warmup_steps = int(candidate.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    match candidate.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "inverse_time":
            return 1 / (1 + candidate.rate_decay * (step - warmup_steps))
    return 1.0


def compute_plateau_factor(candidate: Candidate, validation_losses: Sequence[float]) -> float:
    """Return the fraction of the learning rate that remains after all plateau reductions."""
    if not (plateau := candidate.plateau):
        return 1.0
    best_loss, stalled_epochs, reduction_count = math.inf, 0, 0
    for loss in validation_losses:
        stalled_epochs = 0 if loss < best_loss else stalled_epochs + 1
        best_loss = min(best_loss, loss)
        if stalled_epochs == plateau.patience:
            stalled_epochs, reduction_count = 0, reduction_count + 1
    return max(plateau.factor**reduction_count, plateau.floor / candidate.learning_rate)


def generate_epoch_batches(
    classes: NDArray[np.int64], candidate: Candidate, epoch: int
) -> NDArray[np.int64]:
    """Return example indices as [steps, batch_size], determined by the seed and `epoch` alone."""
    rng = np.random.default_rng([candidate.seed, epoch])
    batch_size = min(candidate.batch_size, len(classes))
    step_count = candidate.epoch_steps or math.ceil(len(classes) / batch_size)
    # The next pass fills the last batch, so all have one shape and none is too small for BatchNorm.
    pass_count = math.ceil(step_count * batch_size / len(classes))
    passes = [_shuffle_indices(classes, candidate.balance_classes, rng) for _ in range(pass_count)]
    return np.resize(np.concatenate(passes), (step_count, batch_size))


def _shuffle_indices(
    classes: NDArray[np.int64], balance_classes: bool, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return one pass over the examples, resampled to equal class sizes if `balance_classes`."""
    indices = rng.permutation(len(classes))
    if not balance_classes:
        return indices
    sorted_indices = indices[np.argsort(classes[indices], kind="stable")]
    class_groups = np.split(sorted_indices, np.flatnonzero(np.diff(classes[sorted_indices])) + 1)
    group_size = math.ceil(len(classes) / len(class_groups))
    return rng.permutation(np.concatenate([np.resize(group, group_size) for group in class_groups]))
