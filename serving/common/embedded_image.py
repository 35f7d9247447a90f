"""The output of an encoder for one image."""

from collections.abc import Sequence
from dataclasses import dataclass

from serving.common.geometry import Box
from serving.common.vectors import Vectors


@dataclass(slots=True)
class EmbeddedImage:
    """An image's items: each face or, without `image_size` and box, the whole image."""

    image_size: tuple[int, int] | None
    boxes: Sequence[Box | None]
    embeddings: Vectors  # one row per item
    qualities: Sequence[float]  # 1 for a whole image
    rolls: Sequence[float]  # in degrees, clockwise from upright; 0 for a whole image
