"""Conversion of any Pillow mode and color space to 8-bit sRGB."""

import io
import struct
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

BACKGROUND = "white"

# By ITU-T H.273 code: the red, green and blue primaries in CIE XYZ, adapted to D50.
_WIDE_GAMUT_PRIMARIES = {
    9: ((0.67348, 0.27904, -0.00194), (0.16566, 0.67534, 0.02998), (0.12505, 0.04561, 0.79684)),
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),
}  # BT.2020 and Display P3
_HDR_TRANSFER_CODES = (16, 18)  # PQ and HLG, which would need tone mapping
_MAX_IDENTITY_ERROR = 2


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in RGB mode, with transparent pixels composited over `BACKGROUND`."""
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, BACKGROUND)
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_srgb(
    image: Image.Image, profile: bytes | None, *, in_place: bool = False
) -> Image.Image:
    """Convert an RGB or CMYK image from the ICC `profile` to sRGB.

    `in_place` allows overwriting `image`, which avoids a copy.
    """
    transform = _build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    if transform is None:
        return convert_to_rgb(image)
    return transform.apply(image, image if in_place and image.mode == "RGB" else None)


@cache
def build_nclx_profile(primaries_code: int, transfer_code: int) -> bytes | None:
    """Return the ICC profile for an nclx box's H.273 codes, or None if no conversion applies."""
    if primaries_code not in _WIDE_GAMUT_PRIMARIES or transfer_code in _HDR_TRANSFER_CODES:
        return None
    # Viewers display SDR images with the sRGB tone curve, so only the primaries are replaced.
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = _WIDE_GAMUT_PRIMARIES[primaries_code]
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


@lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, or invalid (viewers ignore those too)."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # sRGB profiles have many names, so equivalence is tested on random colors.
    probe = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(16 * 16 * len(mode)))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > _MAX_IDENTITY_ERROR else None


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a high-bit-depth grayscale image, which Pillow's `convert` would clip."""
    values = np.asarray(image)
    scale = np.float32(255 / _get_white_level(image, values))
    scaled = np.nan_to_num(np.multiply(values, scale, dtype=np.float32), copy=False)
    gray = np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _get_white_level(image: Image.Image, values: np.ndarray) -> int:
    # Pillow scales every format except TIFF to 16 bits.
    bit_depth = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    if image.mode != "F" and bit_depth <= 16:
        return 2**bit_depth - 1
    # Floats and 32-bit integers declare no range: use the first common one within a factor of 2.
    return next((level for level in (1, 255) if not (values > 2 * level).any()), 65535)
