"""The scales and tiles at which the detector searches an image.

YuNet detects faces of about 10 to 300 pixels, so an image is searched as a pyramid.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from serving.media.decoding import DecodedImage, Pixels

SMALLEST_SIDE = 128
# Width by height. There are few, because a GPU needs a session for each.
TILE_SHAPES = (
    (SMALLEST_SIDE, SMALLEST_SIDE),
    (256, 256),
    (512, 384),
    (384, 512),
    (640, 640),
    (1024, 768),
    (768, 1024),
)
# An object up to this size lies entirely within at least one tile.
TILE_OVERLAP = 96

_LARGEST_TILE = (1024, 768)
_MIN_SEARCH_PIXELS = 500_000
_MAX_SEARCH_PIXELS = 4_200_000
_PYRAMID_STEP = 4
# If an image's shorter side is within this, no face in it is too large for the detector.
_MAX_SINGLE_SCALE_SIDE = 400
_SEAM_MARGIN = 2


class Tile(NamedTuple):
    pixels: Pixels  # zero-padded to one of TILE_SHAPES
    left: int
    top: int
    level_size: tuple[int, int]  # of the pyramid level that it was taken from

    def is_truncated(self, corners: tuple[float, float, float, float]) -> bool:
        """Return whether a box in this tile touches an edge beyond which the image continues."""
        x1, y1, x2, y2 = corners
        height, width, _ = self.pixels.shape
        return (
            (self.left > 0 and x1 < _SEAM_MARGIN)
            or (self.top > 0 and y1 < _SEAM_MARGIN)
            or (self.left + width < self.level_size[0] and x2 > width - _SEAM_MARGIN)
            or (self.top + height < self.level_size[1] and y2 > height - _SEAM_MARGIN)
        )


def select_search_scale(size: tuple[int, int]) -> float:
    """Return the finest scale: one tile's worth, or more for a very large or elongated image."""
    area = math.prod(size)
    one_tile_scale = min(_LARGEST_TILE[0] / max(size), _LARGEST_TILE[1] / min(size))
    scale = max(one_tile_scale, math.sqrt(_MIN_SEARCH_PIXELS / area), 1 / 4)
    return min(1, scale, math.sqrt(_MAX_SEARCH_PIXELS / area))


def generate_tiles(decoded: DecodedImage, scale: float) -> Iterator[Tile]:
    """Yield the tiles of every pyramid level, from `scale` of the full size downward."""
    for level in _generate_pyramid(decoded, scale):
        pixels = np.asarray(level)
        (width, height), origins = plan_tiles(*level.size)
        for left, top in origins:
            region = pixels[top : top + height, left : left + width]
            padded = np.zeros((height, width, 3), np.uint8)
            padded[: region.shape[0], : region.shape[1]] = region
            yield Tile(padded, left, top, level.size)


@lru_cache(maxsize=256)
def plan_tiles(width: int, height: int) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    """Return the tile shape that covers the image with the fewest pixels, and the tile origins."""
    plans = [
        (shape, list(product(_space_tiles(width, shape[0]), _space_tiles(height, shape[1]))))
        for shape in TILE_SHAPES
        # Several of the smallest tiles would consist mostly of their overlaps.
        if shape[0] > SMALLEST_SIDE or max(width, height) <= SMALLEST_SIDE
    ]
    return min(plans, key=lambda plan: math.prod(plan[0]) * len(plan[1]))


def _space_tiles(length: int, side: int) -> list[int]:
    count = max(1, math.ceil((length - TILE_OVERLAP) / (side - TILE_OVERLAP)))
    return [index * (length - side) // max(1, count - 1) for index in range(count)]


def _generate_pyramid(decoded: DecodedImage, scale: float) -> Iterator[Image.Image]:
    image = decoded.image
    width, height = (max(1, round(side * scale)) for side in decoded.full_size)
    factor = max(image.size) / max(width, height)
    if factor > 0.9 * math.ceil(factor):  # An integer reduction is several times faster.
        image = image.reduce(math.ceil(factor)) if factor > 1 else image
    elif factor > 1:
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1.5)
    yield image
    while min(image.size) > _MAX_SINGLE_SCALE_SIDE or (
        min(image.size) > TILE_OVERLAP and len(plan_tiles(*image.size)[1]) > 1
    ):
        image = image.reduce(_PYRAMID_STEP)
        yield image
