"""Logistic regression on cached features, with cross-validated regularization."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from pipeline.artifacts.dataset import Targets
from pipeline.evaluation.folds import FOLD_COUNT, assign_folds
from pipeline.evaluation.tasks import SINGLE_LABEL, LearningTask
from serving.common.vectors import Vectors

type Indices = NDArray[np.int64]

# For features whose mean squared norm is 1. In descending order: each fit starts from the last.
_L2_PENALTIES = (3.0, 0.3, 0.03, 0.003)
# Without held-out images to choose one on.
_DEFAULT_L2_PENALTY = 0.03
# A backbone's share of the variance is proportional to its width to one of these powers: from
# equal shares to almost only the widest, which is usually the most accurate alone.
_WIDTH_EXPONENTS = (0, 1, 2, 8)
_MAX_ITERATIONS = 100
# Above this many images, one fold is precise enough, and five would take minutes.
_MAX_FULL_CROSS_VALIDATION_SIZE = 10_000
# NumPy's and SciPy's BLAS threads spin-wait for each other: on a busy machine, a small fit takes
# 50 times as long with two threads as with one.
_MAX_SINGLE_THREAD_MULTIPLY_ADDS = 10**9
_FILE_NAME = "cross_validation.npz"

# Each instance scans the loaded libraries, which takes longer than a small fit.
_get_thread_pools = cache(ThreadpoolController)


class LinearWeights(NamedTuple):
    """The logits are `(features - center) @ kernel + bias`."""

    center: Vectors
    kernel: Vectors
    bias: Vectors


@dataclass(frozen=True)
class CrossValidation:
    """The selected regularization, and its out-of-fold logits."""

    l2_penalty: float
    feature_scales: Vectors  # one per column
    indices: Indices  # of the rows that were held out, in ascending order
    logits: Vectors

    def write(self, directory: Path) -> None:
        np.savez(directory / _FILE_NAME, **vars(self))

    @classmethod
    def read(cls, directory: Path) -> Self:
        with np.load(directory / _FILE_NAME) as archive:
            return cls(**dict(archive) | {"l2_penalty": archive["l2_penalty"].item()})


@dataclass(frozen=True)
class LogisticRegression:
    """L2-regularized, with `task`'s loss. Unlike scikit-learn's, it allows classes with no rows."""

    class_count: int
    balance_classes: bool = True
    task: LearningTask = SINGLE_LABEL

    def cross_validate(
        self,
        features: Vectors,
        targets: Targets,
        group_ids: Sequence[str],
        block_widths: Sequence[int],
        *,
        use_all_folds: bool = False,
    ) -> CrossValidation:
        """Select the penalty and scales with the lowest calibrated out-of-fold log loss.

        `block_widths` has the column count of each concatenated backbone. An image is held out
        only if its class has an image in another fold.
        """
        classes = self.task.get_strata(targets)
        folds = assign_folds(classes, group_ids)
        is_small = len(classes) <= _MAX_FULL_CROSS_VALIDATION_SIZE
        fold_count = FOLD_COUNT if is_small or use_all_folds else 1
        is_held_out = np.zeros(len(classes), bool)
        for fold in range(fold_count):
            is_held_out |= (folds == fold) & np.isin(classes, classes[folds != fold])
        indices = np.flatnonzero(is_held_out)
        scale_options = _list_feature_scales(features, block_widths)
        shape = len(_L2_PENALTIES), len(indices), self.class_count
        if not len(indices):
            logits = np.empty(shape[1:], np.float32)
            return CrossValidation(_DEFAULT_L2_PENALTY, scale_options[0], indices, logits)

        def generate_results(scales: Vectors) -> Iterator[CrossValidation]:
            logits = np.empty(shape, np.float32)
            for fold in np.unique(folds[indices]):
                is_training, in_fold = folds != fold, folds[indices] == fold
                path = self._fit_path(
                    features[is_training], targets[is_training], scales, _L2_PENALTIES
                )
                for penalty_logits, (center, kernel, bias) in zip(logits, path, strict=True):
                    penalty_logits[in_fold] = (features[indices[in_fold]] - center) @ kernel + bias
            for penalty, penalty_logits in zip(_L2_PENALTIES, logits, strict=True):
                yield CrossValidation(penalty, scales, indices, penalty_logits)

        # Lazy, so that only the best and the current option's logits are in memory.
        results = chain.from_iterable(map(generate_results, scale_options))
        return min(results, key=lambda result: self._compute_loss(result.logits, targets[indices]))

    def fit_weights(
        self, features: Vectors, targets: Targets, settings: CrossValidation
    ) -> LinearWeights:
        return self._fit_path(features, targets, settings.feature_scales, [settings.l2_penalty])[0]

    def _fit_path(
        self, features: Vectors, targets: Targets, scales: Vectors, penalties: Sequence[float]
    ) -> list[LinearWeights]:
        """Return the L-BFGS solution for each penalty."""
        row_weights = self.task.compute_row_weights(targets, self.balance_classes)
        center = row_weights @ features / len(targets)
        # The last column is constant, for the bias.
        inputs = np.ones((len(targets), len(center) + 1), np.float32)
        np.subtract(features, center, out=inputs[:, :-1])
        inputs[:, :-1] *= scales

        def compute_objective(flat_weights: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
            logits = inputs @ flat_weights.reshape(-1, self.class_count).astype(np.float32)
            losses, errors = self.task.compute_losses(logits, targets)
            loss = row_weights @ losses.astype(float)
            gradient = inputs.T @ (errors * row_weights[:, None])
            return (
                loss + penalty / 2 * np.square(flat_weights).sum(),
                gradient.ravel() + penalty * flat_weights,
            )

        solution, path = np.zeros(inputs.shape[1] * self.class_count), []
        options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-5}
        is_small = inputs.size * self.class_count < _MAX_SINGLE_THREAD_MULTIPLY_ADDS
        with _get_thread_pools().limit(limits=1 if is_small else None):
            for penalty in penalties:
                solution = minimize(
                    compute_objective, solution, (penalty,), "L-BFGS-B", jac=True, options=options
                ).x
                weights = solution.reshape(-1, self.class_count).astype(np.float32)
                path.append(LinearWeights(center, weights[:-1] * scales[:, None], weights[-1]))
        return path

    def _compute_loss(self, logits: Vectors, targets: Targets) -> float:
        calibrated = self.task.fit_calibration(logits, targets).apply(logits)
        losses, _ = self.task.compute_losses(calibrated, targets)
        return float(self.task.compute_row_weights(targets, self.balance_classes) @ losses)


def _list_feature_scales(features: Vectors, block_widths: Sequence[int]) -> list[Vectors]:
    """Return column scales that give a total variance of 1, for each division among the blocks."""
    blocks = np.split(features.var(axis=0), np.cumsum(block_widths)[:-1])
    variances = np.maximum([block.sum() for block in blocks], 1e-12)
    exponents = _WIDTH_EXPONENTS if len(set(block_widths)) > 1 else _WIDTH_EXPONENTS[:1]
    shares = np.power.outer(np.array(block_widths, float), exponents).T
    shares /= shares.sum(axis=1, keepdims=True)
    return list(np.repeat(np.sqrt(shares / variances), block_widths, axis=1).astype(np.float32))
