"""The boxes that URL lists and label tables provide."""

import re

from serving.common.geometry import Box
from serving.errors import ImageError, UserError

# At most two decimals, because a spreadsheet turns "100,120,180,200" into "100.120.180.200".
_COORDINATE = r"(-?\d{1,6}(?:\.(?:\d{1,2}|\d{4,}))?)"
_BOX = re.compile(r"[\[(]?\s*" + r"[\s,;]+".join([_COORDINATE] * 4) + r"\s*[\])]?")


def match_box(text: str) -> Box | None:
    """Return the box that `text` gives as left,top,right,bottom in pixels, or None."""
    if not (match := _BOX.fullmatch(text)):
        return None
    left, top, right, bottom = map(float, match.groups())
    is_normalized = "." in text and max(right, bottom) <= 1
    box = round(left), round(top), round(right), round(bottom)
    return box if box[0] < box[2] and box[1] < box[3] and not is_normalized else None


def parse_box(text: str, location: str) -> Box | None:
    """Return None for empty `text`. Raise UserError, naming `location`, for an invalid box."""
    box = match_box(text)
    if text and not box:
        raise UserError(
            f"{location}: expected a box as left,top,right,bottom in pixels, not {text[:40]!r}"
        )
    return box


def clip_box(box: Box, size: tuple[int, int]) -> Box:
    """Return the part of `box` inside an image of `size`. Raise ImageError if it is empty."""
    left, top = max(box[0], 0), max(box[1], 0)
    right, bottom = min(box[2], size[0]), min(box[3], size[1])
    if left >= right or top >= bottom:
        raise ImageError(f"box {box} lies outside the {size[0]}x{size[1]} image")
    return left, top, right, bottom


def is_centered_in(face: Box, region: Box) -> bool:
    x, y = (face[0] + face[2]) / 2, (face[1] + face[3]) / 2
    return region[0] <= x < region[2] and region[1] <= y < region[3]
