import io
import struct

import cv2
import numpy as np
import PIL
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from serving.errors import ImageError
from serving.media.decoding import decode_image, get_decoder_version, reserve_decoded_image
from serving.media.resizing import load_tensor
from tests.support.images import generate_image

IMAGE = generate_image(0, size=(96, 64))


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def decode_pixels(source):
    return np.asarray(decode_image(source).image).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoder_applies_every_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse transform
    with Image.open(io.BytesIO(encode_image(IMAGE, "PNG", exif=exif))) as image:
        stored_image = Image.fromarray(np.asarray(ImageOps.exif_transpose(image)))
    exif[0x0112] = orientation

    content = encode_image(stored_image, format, exif=exif)

    assert decode_image(content).full_size == IMAGE.size
    assert np.abs(decode_pixels(content) - IMAGE).mean() < 4


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_image(IMAGE.convert("CMYK"), "JPEG", quality=95), id="cmyk"),
        pytest.param(encode_image(IMAGE.quantize(), "PNG"), id="palette"),
        pytest.param(encode_image(IMAGE, "JPEG", progressive=True, quality=95), id="progressive"),
        *(
            pytest.param(
                encode_image(
                    IMAGE, format, save_all=True, append_images=[generate_image(1, size=IMAGE.size)]
                ),
                id=f"two frames of {format}",
            )
            for format in ("MPO", "GIF", "TIFF", "WEBP", "PNG", "AVIF", "HEIF")
        ),
    ],
)
def test_decoder_returns_first_frame_in_rgb(content):
    assert np.abs(decode_pixels(content) - IMAGE).mean() < 5


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pgm"])
def test_decoder_scales_16_bit_grayscale(suffix):
    gray = np.asarray(IMAGE.convert("L"))
    content = cv2.imencode(suffix, gray.astype(np.uint16) * 257)[1].tobytes()

    assert (decode_pixels(content) == gray[..., None]).all()


def test_transparent_pixels_become_white():
    results = []
    for hidden_level in (0, 200):
        rgba = np.array(IMAGE.convert("RGBA"))
        rgba[:20] = (hidden_level, 0, hidden_level, 0)
        results.append(decode_pixels(encode_image(Image.fromarray(rgba), "PNG")))

    assert (results[0] == results[1]).all()
    assert (results[0][:20] == 255).all()


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("float32", 1), ("float32", 255), ("float32", 65535), ("int32", 255)]
)
def test_decoder_infers_range_of_32_bit_tiff(dtype, white_level):
    gray = np.asarray(IMAGE.convert("L"))
    content = cv2.imencode(".tiff", (gray * (white_level / 255)).astype(dtype))[1].tobytes()

    assert (decode_pixels(content) == gray[..., None]).all()


def test_decoder_applies_cmyk_profile():
    # A CMYK-to-Lab table that maps no ink to the media color, cyan to red, and the rest to black.
    corners = [bytes([0, 128, 128])] * 16
    corners[0], corners[8] = bytes([255, 128, 128]), bytes([138, 209, 198])
    curve, matrix = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"".join([b"mft1\0\0\0\0\4\3\2\0", matrix, curve * 4, *corners, curve * 3])
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))

    assert decode_pixels(encode_image(cyan, "JPEG", icc_profile=profile))[0, 0] == pytest.approx(
        [255, 0, 0], abs=20
    )


def test_decoder_ignores_corrupt_icc_profile():
    assert (decode_pixels(encode_image(IMAGE, "PNG", icc_profile=b"not a profile")) == IMAGE).all()


def test_decoder_strips_metadata():
    exif = Image.Exif()
    exif[0x010E] = "private"
    content = encode_image(IMAGE, "JPEG", comment=b"private", xmp=b"private", exif=exif)

    assert b"private" not in encode_image(decode_image(content).image.resize((8, 8)), "JPEG")


@pytest.mark.parametrize("shape", [(3, 20, 30), (20, 30, 2), (1, 20, 30, 3), (20,), (0, 0, 3)])
def test_decoder_rejects_invalid_array_shape(shape):
    with pytest.raises(ImageError, match=r"must be uint8 \[height, width, 3\]"):
        decode_image(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"shopping list", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n", "not an image"),
        (encode_image(generate_image(0, size=(400, 400)), "JPEG")[:4000], "truncated"),
    ],
    ids=["empty", "text", "postscript", "truncated"],
)
def test_decoder_rejects_invalid_file_with_reason(content, message):
    with pytest.raises(ImageError, match=message):
        decode_image(content)


def test_large_jpeg_is_decoded_at_one_eighth_scale():
    decoded = decode_image(encode_image(Image.new("L", (16320, 12240), 90), "JPEG"), min_side=336)

    assert (decoded.full_size, decoded.image.size) == ((16320, 12240), (2040, 1530))


def test_load_tensor_antialiases_and_is_equal_for_path_and_bytes(tmp_path):
    stripes = np.tile(np.array([0, 0, 0, 255, 255, 255], np.uint8), (3000, 667))
    path = tmp_path / "stripes.jpg"
    Image.fromarray(stripes).save(path, quality=95)

    tensor = load_tensor(path, (224, 224, 3), "stretch")

    assert np.abs(tensor[:, 2:-2].astype(int) - 127).max() < 15
    assert (tensor == load_tensor(path.read_bytes(), (224, 224, 3), "stretch")).all()


@pytest.mark.parametrize(("rule", "is_kept"), [("stretch", True), ("pad", True), ("crop", False)])
def test_only_crop_rule_discards_edge_of_tall_image(rule, is_kept):
    tall_image = np.zeros((1000, 200, 3), np.uint8)
    tall_image[:100, :, 0] = 255

    red, green, _ = load_tensor(tall_image, (32, 32, 3), rule).T

    assert ((red > 200) & (green < 50)).any() == is_kept


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "HEIF", "PNG", "JPEG", "TIFF", "BMP", "GIF"])
def test_decoded_image_is_independent_of_its_plugin(format):
    image = decode_image(encode_image(IMAGE, format)).image

    assert type(image) is Image.Image
    assert np.abs(np.asarray(image.resize(IMAGE.size), int) - IMAGE).mean() < 5


def test_compositing_matches_alpha_composite_for_every_level_and_alpha():
    levels, alphas = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    rgba = np.dstack([levels, levels, levels, alphas])

    expected = Image.alpha_composite(Image.new("RGBA", (256, 256), "white"), Image.fromarray(rgba))

    assert (decode_pixels(rgba) == np.asarray(expected)[..., :3]).all()


@pytest.mark.parametrize("library", [PIL, pillow_heif])
def test_decoder_version_changes_with_library_version(library, monkeypatch):
    installed_version = get_decoder_version()

    monkeypatch.setattr(library, "__version__", "99.0")

    assert get_decoder_version.__wrapped__() != installed_version


@pytest.mark.parametrize("min_side", [None, 16])
@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG")]
)
def test_luma_equals_the_grayscale_of_the_color_image(mode, image_format, min_side):
    ramp = Image.linear_gradient("L").resize((96, 64))
    image = Image.merge("RGB", [ramp, ramp.rotate(180), ramp]).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(image, image_format, exif=exif)
    expected = decode_image(content, min_side)

    with reserve_decoded_image(content, min_side, color="luma") as luma:
        assert luma.full_size == expected.full_size == (64, 96)
        np.testing.assert_allclose(luma.image, np.array(expected.image.convert("L"), int), atol=2)
