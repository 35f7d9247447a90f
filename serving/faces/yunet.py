"""Decoding of YuNet's output tensors into detections, and suppression of overlapping ones."""

import cmath
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from serving.faces.alignment import HALF_PIXEL, Points, estimate_alignment
from serving.media.decoding import Pixels

type RunDetector = Callable[[Sequence[Pixels]], list[np.ndarray]]

STRIDES = (8, 16, 32)

_SUPPRESSION_IOU = 0.3
# Anchors that overlap the best one by this much are averaged, which stabilizes the landmarks.
_VOTING_IOU = 0.6
_MIN_VOTER_SCORE = 0.3  # The landmarks of weaker anchors add only noise.
_MAX_COVERED_FRACTION = 0.6


@dataclass(frozen=True, slots=True)
class Detection:
    """A face's box and five landmarks. Points are x + iy."""

    center: complex
    width: float
    height: float
    landmarks: Points
    score: float
    # The clockwise rotation of the detector's input, and so of the width and height, in degrees.
    view_angle: float = 0
    # The score of the same face at a low resolution, if it was measured.
    coarse_score: float = 0

    @property
    def size(self) -> float:
        return max(self.width, self.height)

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """The axis-aligned bounds of the ellipse that is inscribed in the rotated box."""
        axis = cmath.rect(0.5, math.radians(self.view_angle))
        x_radius = math.hypot(self.width * axis.real, self.height * axis.imag)
        y_radius = math.hypot(self.width * axis.imag, self.height * axis.real)
        x, y = self.center.real, self.center.imag
        return x - x_radius, y - y_radius, x + x_radius, y + y_radius

    def measure_landmark_roll(self) -> float:
        """Return the roll of the landmarks within the detector's input, in degrees clockwise."""
        return math.remainder(estimate_alignment(self.landmarks).angle - self.view_angle, 360)

    def transform(self, origin: complex, step: complex) -> Detection:
        """Return the detection with every point p mapped to `origin + step * p`."""
        width, height = self.width * abs(step), self.height * abs(step)
        center, landmarks = origin + step * self.center, origin + step * self.landmarks
        view_angle = self.view_angle + math.degrees(cmath.phase(step))
        return Detection(
            center, width, height, landmarks, self.score, view_angle, self.coarse_score
        )


class DistinctDetections:
    """Detections that do not mostly cover one another, as duplicates and partial faces do."""

    def __init__(self, detections: Iterable[Detection] = ()) -> None:
        self.detections: list[Detection] = []
        self._corners = np.empty((0, 4))
        for detection in detections:
            self.add(detection)

    def overlaps(self, detection: Detection) -> bool:
        if not self.detections:
            return False
        intersections = _compute_intersections(np.array(detection.corners), self._corners)
        areas = np.minimum(detection.width * detection.height, _compute_areas(self._corners))
        return bool((intersections > _MAX_COVERED_FRACTION * areas).any())

    def add(self, detection: Detection) -> None:
        """Add `detection` unless it overlaps an earlier one."""
        if not self.overlaps(detection):
            self.detections.append(detection)
            self._corners = np.vstack([self._corners, detection.corners])


def detect_batch(
    inputs: Sequence[Pixels], min_score: float, run_detector: RunDetector
) -> list[list[Detection]]:
    """Return each input's detections, with one detector call per input shape."""
    indices_by_size = defaultdict(list)
    for index, pixels in enumerate(inputs):
        indices_by_size[pixels.shape[1], pixels.shape[0]].append(index)
    detections = {}
    for size, indices in indices_by_size.items():
        outputs = run_detector([inputs[index] for index in indices])
        for index, *row in zip(indices, *outputs, strict=True):
            detections[index] = decode_detections(row, size, min_score)
    return [detections[index] for index in range(len(inputs))]


def compute_region_scores(
    outputs: Sequence[np.ndarray], input_size: tuple[int, int], centers: Points, radius: float
) -> np.ndarray:
    """Return the highest score within `radius` of each of `centers`, for a batch of inputs."""
    positions, strides = _get_anchors(input_size)
    is_in_region = abs((positions + HALF_PIXEL) * strides - centers[:, None]) < radius
    squared_scores = (outputs[0] * outputs[1]).reshape(-1, 1, len(positions))
    scores: np.ndarray = np.sqrt((squared_scores * is_in_region).max(axis=2))
    return scores


def decode_detections(
    outputs: Sequence[np.ndarray],
    input_size: tuple[int, int],
    min_score: float,
    voting_iou: float = _VOTING_IOU,
) -> list[Detection]:
    """Return the detections in one input's outputs, by descending score."""
    class_scores, objectness, boxes, landmarks = outputs
    squared_scores = (class_scores * objectness).ravel()
    indices = np.flatnonzero(squared_scores >= min_score**2)
    if not len(indices):
        return []
    indices = indices[np.argsort(-squared_scores[indices], kind="stable")]
    positions, strides = _get_anchors(input_size)
    columns = [np.exp(boxes[indices, 2:]), boxes[indices, :2], landmarks[indices]]
    rows = np.hstack(columns, dtype=float)
    rows.view(complex)[:, 1:] += positions[indices, None]
    return _merge_anchors(
        rows * strides[indices, None], np.sqrt(squared_scores[indices]), voting_iou
    )


@cache
def _get_anchors(input_size: tuple[int, int]) -> tuple[Points, np.ndarray]:
    """Return each anchor's position in its grid, and that grid's stride."""
    width, height = input_size
    grids = [
        np.add.outer(1j * np.arange(height // stride), np.arange(width // stride)).ravel()
        for stride in STRIDES
    ]
    return np.concatenate(grids), np.repeat(STRIDES, [len(grid) for grid in grids])


def _merge_anchors(rows: np.ndarray, scores: np.ndarray, voting_iou: float) -> list[Detection]:
    """Apply weighted non-maximum suppression to rows of size, center and five landmarks."""
    sizes, centers = rows[:, :2], rows[:, 2:4]
    corners = np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=1)
    areas, remaining = _compute_areas(corners), np.arange(len(rows))
    detections = []
    while len(remaining):
        best = remaining[0]
        intersections = _compute_intersections(corners[best], corners[remaining])
        iou = intersections / (areas[best] + areas[remaining] - intersections)
        iou[0] = 1
        voters = remaining[iou >= voting_iou]
        if scores[best] >= _MIN_VOTER_SCORE:
            voters = voters[scores[voters] >= _MIN_VOTER_SCORE]
        mean = (scores[voters] @ rows[voters] / scores[voters].sum()).view(complex)
        size, center = mean[:2].tolist()
        detections.append(Detection(center, size.real, size.imag, mean[2:], float(scores[best])))
        remaining = remaining[iou <= _SUPPRESSION_IOU]
    return detections


def _compute_areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])


def _compute_intersections(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    return sides[:, 0] * sides[:, 1]
