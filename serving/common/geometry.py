"""Bounding boxes in image coordinates."""

from collections.abc import Sequence

Box = tuple[int, int, int, int]  # x1, y1, x2, y2 in the upright, full-size image


def contains_center(region: Sequence[float], box: Sequence[float]) -> bool:
    """Return whether the center of `box` is in `region` or on its border. Both are corners."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return region[0] <= x <= region[2] and region[1] <= y <= region[3]
