"""Synthetic aligned faces, for calibrating an embedder without images of real people."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from serving.faces.alignment import CROP_SIZE, TEMPLATE
from serving.media.decoding import Pixels
from serving.media.synthetic import generate_synthetic_images

_SKIN_COLOR = np.array([230, 180, 150])
# Center as a complex number, horizontal and vertical radius, and brightness relative to the skin.
_ELLIPSES = [
    (56 + 55j, 46, 62, 1.0),
    *((eye - 10j, 11, 2, 0.4) for eye in TEMPLATE[:2]),
    *((eye, 8, 3, 0.7) for eye in TEMPLATE[:2]),
    *((eye, 3, 3, 0.15) for eye in TEMPLATE[:2]),
    (TEMPLATE[2] + 4j, 9, 3, 0.6),
    (TEMPLATE[3:].mean(), 15, 3, 0.5),
]


def generate_synthetic_faces(count: int) -> Pixels:
    """Return `count` deterministic crops.

    Unlike noise, they give an embedder about the activation ranges of real faces. An int8 backbone
    that is calibrated on them does not depend on the dataset, so the index stays valid.
    """
    rng = np.random.default_rng(0)
    faces = []
    for pixels in generate_synthetic_images(count, (CROP_SIZE, CROP_SIZE, 3)):
        texture = Image.fromarray(pixels)
        face, skin_color = texture.copy(), _SKIN_COLOR * rng.uniform(0.35, 1.1)
        for mean_center, *mean_radii, brightness in _ELLIPSES:
            center = np.array([mean_center.real, mean_center.imag]) + rng.normal(0, 1, 2)
            radii = mean_radii * rng.uniform(0.8, 1.2, 2)
            color = tuple(int(value) for value in skin_color * brightness)
            ImageDraw.Draw(face).ellipse([*(center - radii), *(center + radii)], color)
        faces.append(Image.blend(face.filter(ImageFilter.GaussianBlur(1)), texture, 0.15))
    return np.stack([np.asarray(face) for face in faces])
