"""Public test files, compared with an independent decoder."""

import io

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from serving.media.decoding import decode_image

# From linear Display P3 to linear sRGB. Both have sRGB's tone curve.
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
# Orientations that OpenCV ignores. The AVIF is rotated by 90 degrees and then flipped.
ORIENTATION_FIXES = {
    "hopper_orientation_6.webp": lambda values: np.rot90(values, -1),
    "rot1mir0.avif": lambda values: np.flipud(np.rot90(values)),
}
GRAY_KEY_FILES = ("tbbn0g04.png", "tbwn0g16.png")  # The corner's gray level is transparent.


def convert_p3_to_srgb(values):
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    linear = (linear @ P3_TO_SRGB.T).clip(0, 1)
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def decode_reference(path, step):
    """Return every `step`th pixel, in RGB from 0 to 1."""
    if path.parent.name == "heif":  # OpenCV lacks HEIF, so use libheif at full bit depth.
        values = np.asarray(pillow_heif.open_heif(path, convert_hdr_to_8bit=False, bgr_mode=True))
    else:
        values = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        if values.shape[2:] != (4,) or "cmyk" in path.name:
            values = cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)  # upright
    values = ORIENTATION_FIXES.get(path.name, np.asarray)(np.atleast_3d(values))[::step, ::step]
    values = values / np.iinfo(values.dtype).max
    if path.name in GRAY_KEY_FILES:
        values[values == values[0, 0]] = 1
    if values.shape[2] == 4:
        values = values[..., :3] * values[..., 3:] + 1 - values[..., 3:]
    return convert_p3_to_srgb(values[..., ::-1]) if path.name == "arrow.heic" else values[..., ::-1]


@pytest.mark.parametrize("directory", ["exif_orientation", "heif", "pillow", "pngsuite"])
def test_decoder_matches_reference_decoder(shared, directory):
    paths = [
        path
        for path in sorted((shared / "data/formats" / directory).glob("*.*"))
        if path.suffix not in (".txt", ".README")
    ]
    errors = {}
    for path in paths:
        actual = np.asarray(decode_image(path).image)
        step = 1 + len(actual) // 500
        errors[path.name] = np.abs(
            actual[::step, ::step] - 255 * decode_reference(path, step)
        ).mean()

    assert errors
    assert {name: error for name, error in errors.items() if error >= 1} == {}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_decoder_converts_display_p3_icc_profile_to_srgb(shared, format):
    with Image.open(shared / "data/formats/heif/arrow.heic") as heic_image:
        profile = heic_image.info["icc_profile"]
    color, file = (200, 80, 60), io.BytesIO()
    Image.new("RGB", (16, 16), color).save(file, format, icc_profile=profile, lossless=True)

    actual = decode_image(file.getvalue()).image.getpixel((8, 8))

    assert actual == pytest.approx(255 * convert_p3_to_srgb(np.array(color) / 255), abs=2)
    assert actual != pytest.approx(color, abs=10)


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_decoder_converts_display_p3_nclx_to_srgb(format):
    color, file = (200, 80, 60), io.BytesIO()
    Image.new("RGB", (64, 64), color).save(file, format, quality=95)
    srgb_content = file.getvalue()
    offset = srgb_content.index(b"colrnclx") + 9
    p3_content = srgb_content[:offset] + bytes([12]) + srgb_content[offset + 1 :]

    stored = np.array(decode_image(srgb_content).image.getpixel((8, 8)))
    actual = decode_image(p3_content).image.getpixel((8, 8))

    assert tuple(stored) == pytest.approx(color, abs=3)
    assert actual == pytest.approx(255 * convert_p3_to_srgb(stored / 255), abs=2)
