"""A linear classifier that tells the animals that YuNet detects, mostly dogs, from people.

It reads the aligned crop and the detector's score, so it works with any embedder.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# The part of the crop from the forehead to the chin, and its grid of cells.
_REGION = (8, 16, 104, 112)
_CELL_COUNT = 6
_CELL_SIDE = 8
_ORIENTATIONS = np.arange(3, dtype=np.float32)  # of a gradient: horizontal, diagonal and vertical
_CELL_SUMS = np.repeat(np.eye(_CELL_COUNT, dtype=np.float32), _CELL_SIDE, axis=1)
# Animals and human profiles are about equally common at all lower scores.
_MIN_SCORE = 0.86
_SCORE_SCALE = 20

# Printed by `python -m benchmarks.faces.animals`.
_WEIGHTS = np.array([
    -0.70, -1.62, -0.03,  0.90, -0.18,  0.22, -0.06,  0.44, -0.27,
     0.34,  0.34, -0.31,  0.24,  0.35,  2.17, -0.11,  0.43,  0.00,
     0.99,  1.49,  0.91,  0.14,  2.18, -1.00,  1.17,  3.25,  0.19,
     0.99,  0.95,  0.89,  1.42,  0.80,  1.42,  0.99,  1.67,  0.62,
    -0.05,  1.39,  0.34,  0.58,  0.44, -2.33, -0.84,  0.55, -0.01,
    -0.12, -0.93,  0.24,  0.60,  0.35,  0.12,  0.09,  0.35,  1.29,
    -4.41,
])  # fmt: skip
_BIAS = -24.94


def compute_animal_logit(gray_crop: Image.Image, score: float) -> float:
    """Return a value that is positive for an animal, and negative for a person."""
    return float(extract_animal_features(gray_crop, score) @ _WEIGHTS + _BIAS)


def extract_animal_features(gray_crop: Image.Image, score: float) -> NDArray[np.float64]:
    """Return a histogram of oriented gradients, then the detector's score.

    The histogram is invariant to mirroring, color and exposure.
    """
    pixels = np.asarray(gray_crop.crop(_REGION).reduce(2), np.float32)
    y_gradients, x_gradients = np.abs(np.gradient(np.sqrt(pixels)))
    bins = np.arctan2(y_gradients, x_gradients) * (4 / np.pi)
    votes = (1 - abs(bins - _ORIENTATIONS[:, None, None])).clip(min=0)
    votes *= np.hypot(x_gradients, y_gradients)
    cells = _CELL_SUMS @ votes @ _CELL_SUMS.T
    histogram = (cells + cells[..., ::-1])[..., : _CELL_COUNT // 2].ravel()
    scaled_score = _SCORE_SCALE * max(0, score - _MIN_SCORE)
    return np.append(np.sqrt(histogram / (histogram.mean() + 1e-6)), scaled_score)
