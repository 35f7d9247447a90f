"""Occlusion saliency: the contribution of each image region to a label's score.

Random masks occlude half of a grid's cells, and the score differences are regressed on the masks.
Only the model's outputs are needed, so the method is independent of the architecture.
"""

from itertools import batched

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.progress import track_progress
from serving.media.decoding import Pixels
from serving.predictor import Predictor

SaliencyMap = NDArray[np.float32]

_GRID_SIZE = 7
# Each mask is scored with its complement. A cheaper model gets more masks, which reduces noise.
_MIN_MASK_COUNT, _MAX_MASK_COUNT = 64, 512
_MULTIPLY_ADD_BUDGET = 64_000_000_000
_NOISE_VARIANCE = 8
_MASKS_PER_TASK = 4


def compute_saliency(predictor: Predictor, tensor: Pixels, label_index: int) -> SaliencyMap:
    """Return, for each grid cell, the increase in the label's score when the cell is visible."""
    height, width, _ = tensor.shape
    # A gray baseline also removes color, and the median keeps a black background black.
    baseline = np.float32(np.median(tensor))
    residual = tensor - baseline

    def score_masks(masks: tuple[NDArray[np.bool_], ...]) -> NDArray[np.float32]:
        """Return the score with each mask minus the score with its complement."""
        weights = np.stack([upsample_grid(mask, (width, height)) for mask in masks])
        weights = weights.clip(0, 1)[..., None]
        occluded_images = baseline + residual * np.concatenate([weights, 1 - weights])
        probabilities, similarities = predictor.score(occluded_images.round().astype(np.uint8))
        # Weighted by similarity, because even a blank image has a high probability for some label.
        scores = probabilities[:, label_index] * similarities.clip(0)
        return scores[: len(masks)] - scores[len(masks) :]

    mask_budget = _MULTIPLY_ADD_BUDGET // max(1, 2 * predictor.card.multiply_adds)
    mask_count = min(_MAX_MASK_COUNT, max(_MIN_MASK_COUNT, mask_budget))
    masks = np.random.default_rng(0).random((mask_count, _GRID_SIZE, _GRID_SIZE)) < 0.5
    score_differences = []
    with track_progress("Computing saliency", mask_count) as advance:
        for batch in map_in_order(score_masks, batched(masks, _MASKS_PER_TASK), get_cpu_count()):
            score_differences.append(batch)
            advance(len(batch))
    design_matrix = 2.0 * masks.reshape(mask_count, -1) - 1
    return _fit_cell_weights(design_matrix, np.concatenate(score_differences))


def upsample_grid(
    grid: NDArray[np.bool_] | SaliencyMap, size: tuple[int, int]
) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(grid.astype(np.float32)).resize(size))


def _fit_cell_weights(
    design_matrix: NDArray[np.float64], targets: NDArray[np.float32]
) -> SaliencyMap:
    """Return the posterior mean under a Gaussian process prior that correlates adjacent cells."""
    cells = np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T
    covariance = np.exp(-np.square(cells[:, None] - cells).sum(axis=2) / 2)
    coefficients = covariance @ design_matrix.T @ design_matrix
    coefficients += _NOISE_VARIANCE * np.eye(len(cells))
    weights = np.linalg.solve(coefficients, covariance @ design_matrix.T @ targets)
    return weights.reshape(_GRID_SIZE, _GRID_SIZE).astype(np.float32)
