"""Synthetic images for checking a model without a dataset."""

import numpy as np
from PIL import Image

from serving.media.decoding import Pixels
from serving.media.resizing import resize_to_tensor

# Summing color noise at these resolutions gives both low and high frequencies, as in real images.
_NOISE_SIDES = (1, 2, 4, 8, 16, 32, 64)


def generate_synthetic_images(count: int, shape: tuple[int, int, int]) -> Pixels:
    """Return `count` deterministic images of `shape`."""
    rng = np.random.default_rng(0)
    images = []
    for _ in range(count):
        noises = [rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in _NOISE_SIDES]
        layers = np.stack(
            [resize_to_tensor(Image.fromarray(noise), shape, "stretch") for noise in noises]
        )
        weights = rng.uniform(0, 0.6, len(_NOISE_SIDES))
        image = 128 + np.einsum("l,lhwc->hwc", weights, layers - 128.0)
        images.append(image.clip(0, 255).astype(np.uint8))
    return np.stack(images)
