"""Face size and primary-face selection, from bounding boxes alone."""

import math
from collections.abc import Sequence

from serving.common.geometry import Box

# As fractions of the image's sides. A subject's head is usually slightly above the center, and its
# horizontal offset is more informative than its vertical one.
_EXPECTED_X, _EXPECTED_Y = 0.5, 0.4
_HALF_WEIGHT_X, _HALF_WEIGHT_Y = 0.2, 0.4
# A portrait's face, as fractions of the image's longer side.
_MIN_PORTRAIT_SIZE = 0.45
_MAX_PORTRAIT_OFFSET = 0.08


def get_face_size(box: Box) -> int:
    """Return the longer side of `box`, which `faces.min_size` is compared with."""
    return max(box[2] - box[0], box[3] - box[1])


def select_primary_face(boxes: Sequence[Box], image_size: tuple[int, int]) -> int:
    """Return the index of the box that is largest, weighted by closeness to the center."""
    width, height = image_size

    def compute_prominence(box: Box) -> float:
        x1, y1, x2, y2 = box
        x_offset = ((x1 + x2) / (2 * width) - _EXPECTED_X) / _HALF_WEIGHT_X
        y_offset = ((y1 + y2) / (2 * height) - _EXPECTED_Y) / _HALF_WEIGHT_Y
        return math.sqrt((x2 - x1) * (y2 - y1)) / (1 + x_offset**2 + y_offset**2)

    return boxes.index(max(boxes, key=compute_prominence))


def find_portrait_face(boxes: Sequence[Box], image_size: tuple[int, int]) -> int | None:
    """Return the index of the face that the image is cropped around, as by `cluster`, if any."""
    index, side = select_primary_face(boxes, image_size), max(image_size)
    x1, y1, x2, y2 = boxes[index]
    offset = math.dist((x1 + x2, y1 + y2), image_size) / 2
    is_large = get_face_size(boxes[index]) >= _MIN_PORTRAIT_SIZE * side
    return index if is_large and offset <= _MAX_PORTRAIT_OFFSET * side else None
