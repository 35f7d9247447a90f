"""The thumbnails from which duplicates are detected. Worker processes import no SciPy for them."""

import math

import numpy as np
from PIL import Image

from serving.media.decoding import Pixels

COLOR_THUMBNAIL_SHAPE = (16, 16, 3)
GRAY_THUMBNAIL_SIDE = 32


def create_thumbnails(image: Image.Image | Pixels) -> bytes:
    """Return the pixels of a color thumbnail, followed by those of a larger grayscale one."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    color = image.resize(COLOR_THUMBNAIL_SHAPE[:2], Image.Resampling.BILINEAR, reducing_gap=3)
    gray_size = (GRAY_THUMBNAIL_SIDE, GRAY_THUMBNAIL_SIDE)
    gray = image.convert("L").resize(gray_size, Image.Resampling.BILINEAR, reducing_gap=3)
    return (color if color.mode == "RGB" else color.convert("RGB")).tobytes() + gray.tobytes()


def unpack_thumbnails(content: bytes | bytearray) -> tuple[Pixels, Pixels]:
    """Return the color and the grayscale thumbnails in concatenated `create_thumbnails` output."""
    color_bytes = math.prod(COLOR_THUMBNAIL_SHAPE)
    rows = np.frombuffer(content, np.uint8).reshape(-1, color_bytes + GRAY_THUMBNAIL_SIDE**2)
    return (
        rows[:, :color_bytes].reshape(-1, *COLOR_THUMBNAIL_SHAPE),
        rows[:, color_bytes:].reshape(-1, GRAY_THUMBNAIL_SIDE, GRAY_THUMBNAIL_SIDE),
    )
