"""Whether a face carries enough identity to be enrolled, clustered, verified or named."""

import math

import numpy as np
from PIL import Image

from serving.common.geometry import Box
from serving.faces.animals import compute_animal_logit
from serving.faces.boxes import get_face_size
from serving.media.decoding import Pixels

# Quality is between 0 and 1.
MIN_QUALITY = 0.5

# Below this sharpness, the embeddings of different people begin to converge.
_MIN_SHARPNESS = 0.065
# An animal loses its resemblance to a person at a low resolution.
_MIN_HUMAN_COARSE_SCORE = 0.88
# The eyes, nose and mouth of an aligned crop, without the background.
_REGION = (24, 38, 88, 102)
_SIDE = 64
_WINDOW = np.sqrt(np.outer(*[np.hanning(_SIDE + 2)[1:-1]] * 2))
_WINDOW /= _WINDOW.sum()
# In cycles per region.
_FREQUENCIES = _SIDE * np.hypot(np.fft.rfftfreq(_SIDE), np.fft.fftfreq(_SIDE)[:, None])
_SHAPE_BAND, _DETAIL_BAND, _NOISE_BAND = (
    np.logical_and(low <= _FREQUENCIES, high > _FREQUENCIES)
    for low, high in ((1.5, 4), (5, 9), (24, _SIDE))
)


def estimate_quality(crop: Pixels, score: float, coarse_score: float = 0) -> float:
    """Return the quality of an aligned crop, given its `Detection` scores, in steps of 0.01.

    It is the lower of two terms, for sharpness and for being human, each 0.5 at its own limit.
    """
    gray_crop = Image.fromarray(crop).convert("L")
    sharpness = _measure_sharpness(gray_crop)
    human_term = 1 / (1 + math.exp(compute_animal_logit(gray_crop, score)))
    if coarse_score >= _MIN_HUMAN_COARSE_SCORE:
        human_term = max(human_term, MIN_QUALITY)
    return round(min(sharpness / (sharpness + _MIN_SHARPNESS), human_term), 2)


def _measure_sharpness(gray_crop: Image.Image) -> float:
    """Return the amplitude of the facial features relative to that of the face's overall shape.

    The ratio does not depend on contrast, and sensor noise does not count as detail.
    """
    pixels = np.asarray(gray_crop.crop(_REGION), float)
    spectrum = np.fft.rfft2((pixels - np.vdot(pixels, _WINDOW)) * _WINDOW)
    power = spectrum.real**2 + spectrum.imag**2
    # The power of white noise is exponentially distributed, so its mean is its median over ln 2.
    noise_power = np.sort(noise := power[_NOISE_BAND])[len(noise) // 2] / math.log(2)
    detail_power = max(0, power[_DETAIL_BAND].mean() - noise_power)
    return math.sqrt(detail_power / (power[_SHAPE_BAND].mean() + 1e-12))


def is_usable_face(box: Box, quality: float, min_size: int) -> bool:
    """Return whether a face reaches `min_size`, the value of `faces.min_size`, and MIN_QUALITY."""
    return quality >= MIN_QUALITY and get_face_size(box) >= min_size


def format_low_quality(quality: float) -> str:
    return (
        f"face quality {quality:.2f} is below the minimum of {MIN_QUALITY}: "
        "it may be blurred, of low resolution, partly hidden or an animal"
    )
