"""Second detections of single faces in rotated crops, which confirm them and measure their roll.

Every function takes the candidates of many images, and calls the detector with one input shape.
"""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serving.faces.alignment import HALF_PIXEL, CropTransform, extract_crop
from serving.faces.tiles import SMALLEST_SIDE
from serving.faces.yunet import Detection, RunDetector, compute_region_scores, detect_batch
from serving.media.decoding import DecodedImage

_CLOSE_UP_SIDE = SMALLEST_SIDE

_CLOSE_UP_FACE_SIZE = 80
_QUADRANT_SIDE = _CLOSE_UP_SIDE // 2
_QUADRANT_FACE_SIZE = 48
_QUADRANT_CENTERS = _QUADRANT_SIDE * (np.array([0, 1, 1j, 1 + 1j]) + HALF_PIXEL)


class CloseUp(NamedTuple):
    decoded: DecodedImage
    candidate: Detection
    angle: float  # the face's assumed roll, in degrees clockwise

    def compute_transform(self, face_size: int, side: int) -> CropTransform:
        step = cmath.rect(self.candidate.size / face_size, math.radians(self.angle))
        return CropTransform(self.candidate.center - step * side * HALF_PIXEL, step, side)


def detect_close_ups(
    close_ups: Sequence[CloseUp], min_score: float, run_detector: RunDetector
) -> list[Detection | None]:
    """Detect each candidate again in an enlarged crop centered on it."""
    center = _CLOSE_UP_SIDE * HALF_PIXEL
    transforms = [c.compute_transform(_CLOSE_UP_FACE_SIZE, _CLOSE_UP_SIDE) for c in close_ups]
    crops = [extract_crop(c.decoded, t) for c, t in zip(close_ups, transforms, strict=True)]
    results = []
    for transform, detections in zip(
        transforms, detect_batch(crops, min_score, run_detector), strict=True
    ):
        centered = (d for d in detections if abs(d.center - center) < _CLOSE_UP_FACE_SIZE / 3)
        best = next(centered, None)
        results.append(best and best.transform(transform.origin, transform.step))
    return results


def score_quarter_turns(close_ups: Sequence[CloseUp], run_detector: RunDetector) -> np.ndarray:
    """Return each candidate's scores at `angle` plus 0, 90, 180 and 270 degrees.

    The four views are the quadrants of one input, so they cost as much as one close-up.
    """
    if not close_ups:
        return np.empty((0, 4))
    mosaics = []
    for close_up in close_ups:
        transform = close_up.compute_transform(_QUADRANT_FACE_SIZE, _QUADRANT_SIDE)
        crop = extract_crop(close_up.decoded, transform)
        views = [np.rot90(crop, turn_count) for turn_count in range(4)]
        mosaics.append(np.vstack([np.hstack(views[:2]), np.hstack(views[2:])]))
    size = _CLOSE_UP_SIDE, _CLOSE_UP_SIDE
    return compute_region_scores(run_detector(mosaics), size, _QUADRANT_CENTERS, _QUADRANT_SIDE / 3)
