"""Cropping and resizing of decoded images to a model's input shape."""

from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from serving.limits import MAX_PIXELS
from serving.media.color import BACKGROUND
from serving.media.decoding import ImageSource, Pixels, reserve_decoded_image

ResizeRule = Literal["stretch", "pad", "crop"]
Crop = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the sides
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only if it stays this many times the target size.
_DRAFT_MARGIN = 1.5


def load_tensor(
    source: ImageSource,
    shape: tuple[int, int, int],
    rule: ResizeRule,
    max_pixels: int = MAX_PIXELS,
    crop: Crop | None = None,
) -> Pixels:
    """Return the input tensor of a whole-image model for `source`."""
    return _convert_to_tensor(load_resized_image(source, shape, rule, max_pixels, crop), shape)


def load_resized_image(
    source: ImageSource,
    shape: tuple[int, int, int],
    rule: ResizeRule,
    max_pixels: int = MAX_PIXELS,
    crop: Crop | None = None,
) -> Image.Image:
    """Decode `source` at the lowest sufficient resolution, crop it and resize it to `shape`."""
    crop_fraction = min(crop[2] - crop[0], crop[3] - crop[1]) if crop else 1
    min_side = _DRAFT_MARGIN * max(shape[:2]) / crop_fraction
    with reserve_decoded_image(source, min_side, max_pixels) as decoded:
        image = decoded.image
        if crop:
            image = image.crop(compute_crop_box(crop, image.size))
        return resize_image(image, shape, rule)


def resize_to_tensor(image: Image.Image, shape: tuple[int, int, int], rule: ResizeRule) -> Pixels:
    return _convert_to_tensor(resize_image(image, shape, rule), shape)


def resize_image(image: Image.Image, shape: tuple[int, int, int], rule: ResizeRule) -> Image.Image:
    """Resize `image` to `shape`, which is (height, width, channels)."""
    height, width, channels = shape
    if channels == 1:
        image = image.convert("L")
    if rule == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    elif rule == "pad":
        scale = min(width / image.width, height / image.height)
        scaled_size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image = ImageOps.pad(
            image.resize(scaled_size, Image.Resampling.BICUBIC), (width, height), color=BACKGROUND
        )
    elif image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image


def compute_crop_box(crop: Crop, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Convert `crop` to a box of at least one pixel in an image of `size` (width, height)."""
    width, height = size
    left = min(round(crop[0] * width), width - 1)
    top = min(round(crop[1] * height), height - 1)
    return left, top, max(left + 1, round(crop[2] * width)), max(top + 1, round(crop[3] * height))


def _convert_to_tensor(image: Image.Image, shape: tuple[int, int, int]) -> Pixels:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(shape)
