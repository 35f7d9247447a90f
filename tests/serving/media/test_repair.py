import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

from serving.errors import ImageError
from serving.media.color import build_nclx_profile
from serving.media.decoding import decode_image
from tests.support.dataset_formats import generate_noise

IMAGE = Image.fromarray(generate_noise(0, 60, 80, 3)).resize((160, 120))
VIDEO = b"\0\0\0\x18ftypmp42" + bytes(40_000) + generate_noise(1, 20_000).tobytes()
JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"optimize": True, "subsampling": 0},
]
LARGE_TEXT = zlib.compress(b"x" * 1_500_000)
ROTATED_XMP = b'<x tiff:Orientation="6"/>' + b" " * 1_500_000


def encode_image(format, **options):
    file = io.BytesIO()
    IMAGE.save(file, format, **options)
    return file.getvalue()


def decode_pixels(content, min_side=None):
    return np.asarray(decode_image(content, min_side).image)


def insert_png_chunk(chunk_type, payload, before=b"IDAT", checksum=None):
    content, body = encode_image("PNG"), chunk_type + payload
    chunk = struct.pack(">I", len(payload)) + body + struct.pack(">I", checksum or zlib.crc32(body))
    offset = content.index(before) - 4
    return content[:offset] + chunk + content[offset:]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize(
    "trailer",
    [b"", b"\xff", VIDEO, VIDEO[-20_000:]],
    ids=["nothing", "half marker", "video", "noise"],
)
def test_jpeg_without_end_marker_equals_intact_file(options, trailer, tmp_path):
    content, path = encode_image("JPEG", **options), tmp_path / "a.jpg"
    path.write_bytes(content[:-2] + trailer)

    for min_side in (None, 30):
        assert np.array_equal(decode_pixels(path, min_side), decode_pixels(content, min_side))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_truncated_jpeg_is_rejected(options):
    content = encode_image("JPEG", **options)
    lengths = [len(content) * percent // 100 for percent in range(1, 100)]
    # Also truncate at each scan and at one restart marker.
    markers = (b"\xff\xda", b"\xff\xd3")
    lengths += [index for index in range(len(content)) if content.startswith(markers, index)]

    for length in lengths:
        with pytest.raises(ImageError, match=r"corrupt image|not an image"):
            decode_image(content[:length], min_side=15)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("chunk_type", "payload", "checksum"),
    [
        (b"zTXt", b"Comment\0\0" + LARGE_TEXT, None),
        (b"iTXt", b"workflow\0\1\0\0\0" + LARGE_TEXT, None),
        (b"iCCP", b"invalid\0\0" + LARGE_TEXT, None),
        (b"tEXt", b"Comment\0text", 1),
        (b"pHYs", b"short", None),
    ],
    ids=["zTXt", "iTXt", "iCCP", "checksum", "pHYs"],
)
def test_png_with_large_or_corrupt_metadata_is_decoded(chunk_type, payload, checksum, before):
    content = insert_png_chunk(chunk_type, payload, before, checksum)

    assert np.array_equal(decode_pixels(content), IMAGE)


def test_large_png_profile_and_orientation_are_applied():
    profile = build_nclx_profile(12, 13)
    large_profile = insert_png_chunk(b"iCCP", b"P3\0\0" + zlib.compress(profile + bytes(1_500_000)))
    large_xmp = insert_png_chunk(
        b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(ROTATED_XMP)
    )

    expected = decode_pixels(encode_image("PNG", icc_profile=profile))
    assert not np.array_equal(expected, IMAGE)
    assert np.array_equal(decode_pixels(large_profile), expected)
    assert np.array_equal(decode_pixels(large_xmp), np.rot90(IMAGE, -1))


def test_png_metadata_is_decompressed_in_bounded_memory():
    content = insert_png_chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(100 * 2**20), 1))

    tracemalloc.start()
    try:
        pixels = decode_pixels(content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert np.array_equal(pixels, IMAGE)
    assert peak_bytes < 40 * 2**20


def test_truncated_png_with_corrupt_metadata_is_rejected():
    content = insert_png_chunk(b"tEXt", b"Comment\0text", checksum=1)

    with pytest.raises(ImageError, match="truncated"):
        decode_image(content[: len(content) // 2])
