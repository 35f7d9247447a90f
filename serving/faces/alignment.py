"""Face alignment: a similarity transform that maps the landmarks onto the embedder's template.

Points are complex numbers, x + iy, so that a rotation with scaling is a multiplication. Integer
coordinates are pixel centers, as in OpenCV.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from serving.media.decoding import DecodedImage, Pixels

type Points = NDArray[np.complex128]

CROP_SIZE = 112
CROP_SHAPE = (CROP_SIZE, CROP_SIZE, 3)
# ArcFace's eyes, nose tip and mouth corners. Each pair starts at the left of the image.
TEMPLATE = np.array([38.2946, 73.5318, 56.0252, 41.5493, 70.7299]) + 1j * np.array(
    [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]
)
HALF_PIXEL = 0.5 + 0.5j


class CropTransform(NamedTuple):
    """A square crop whose point p samples the full-size image at `origin + step * p`."""

    origin: complex
    step: complex
    size: int

    @property
    def angle(self) -> float:
        """The crop's clockwise rotation within the image, in degrees."""
        return math.degrees(cmath.phase(self.step))


def estimate_alignment(landmarks: Points) -> CropTransform:
    """Return the least-squares transform that maps five landmarks onto TEMPLATE."""
    centered = landmarks - landmarks.mean()
    step = np.vdot(centered, centered) / np.vdot(centered, TEMPLATE - TEMPLATE.mean())
    return CropTransform(landmarks.mean() - step * TEMPLATE.mean(), step, CROP_SIZE)


def extract_crop(decoded: DecodedImage, transform: CropTransform) -> Pixels:
    """Sample the crop bilinearly. Pixels outside the image are black."""
    image, reduction = decoded.image, get_reduction_factor(decoded)
    step = transform.step / reduction
    # Pillow's coordinates refer to pixel corners.
    origin = (transform.origin + HALF_PIXEL) / reduction - step * HALF_PIXEL
    # Bilinear sampling aliases when it skips pixels, so a large face is box-filtered first.
    if (factor := int(abs(step))) > 1:
        corners = origin + step * transform.size * np.array([0, 1, 1j, 1 + 1j])
        left, right = _compute_bounds(corners.real, factor, image.width)
        top, bottom = _compute_bounds(corners.imag, factor, image.height)
        image = image.reduce(factor, (left, top, right, bottom))
        origin, step = (origin - complex(left, top)) / factor, step / factor
    matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    size = (transform.size, transform.size)
    return np.asarray(
        image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )


def replace_luma(crop: Pixels, luma: Pixels) -> Pixels:
    """Return the RGB `crop` with its own chroma, and `luma` [height, width] as its luma."""
    correction = luma - np.asarray(Image.fromarray(crop).convert("L"), np.int16)
    return (crop + correction[..., None]).clip(0, 255).astype(np.uint8)


def get_reduction_factor(decoded: DecodedImage) -> int:
    """Return the full-size pixels per decoded pixel: 1, 2, 4 or 8."""
    return round(max(decoded.full_size) / max(decoded.image.size))


def _compute_bounds(values: NDArray[np.float64], margin: int, limit: int) -> tuple[int, int]:
    start = min(max(0, math.floor(values.min()) - margin), limit - 1)
    return start, max(start + 1, min(limit, math.ceil(values.max()) + margin))
