"""Small files that would decode to gigabytes, in a process with a memory limit."""

import io
import json
import struct
import sys
import zlib

import pytest
from PIL import Image

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import run_command

MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
import psutil
from serving.errors import ImageError
from serving.predictor import Predictor

predictor = Predictor.load("model.onnx", "cpu")
limit = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for name in sys.argv[1:]:
    try:
        print(json.dumps(predictor.predict_image(name)[0].label))
    except ImageError as error:
        print(json.dumps(str(error)))
"""


def patch_header(format, offset, layout, *values, marker=b""):
    content = bytearray(encode_solid_image("red", format=format))
    struct.pack_into(layout, content, content.index(marker) + offset, *values)
    return content


def encode_png_header(width, height):
    content = patch_header("PNG", 16, ">II", width, height)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    return content


def encode_tiff_header(side):
    content = bytearray(encode_solid_image("red", format="TIFF"))
    for tag in (256, 257):
        struct.pack_into("<I", content, content.index(struct.pack("<HHI", tag, 4, 1)) + 8, side)
    return content


def encode_blank_image(width, format, height=None, **options):
    file = io.BytesIO()
    Image.new("L", (width, height or width), 200).save(file, format, **options)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_oversized_image_error_names_limit_and_next_image_decodes(tmp_path):
    write_color_model(tmp_path / "model.onnx")
    cases = {
        "a.png": (encode_png_header(90_000, 90_000), "260 megapixels"),
        "a.jpg": (
            patch_header("JPEG", 5, ">HH", 65_000, 65_000, marker=b"\xff\xc0"),
            "260 megapixels",
        ),
        "a.gif": (patch_header("GIF", 6, "<HH", 65_000, 65_000), "260 megapixels"),
        "a.bmp": (patch_header("BMP", 18, "<II", 90_000, 90_000), "260 megapixels"),
        "a.tif": (encode_tiff_header(90_000), "260 megapixels"),
        "a.ppm": (b"P6 90000 90000 255 ", "260 megapixels"),
        "thin.png": (encode_png_header(1, 60_000_000), "500,000 pixels"),
        "allowed.png": (encode_png_header(15_000, 15_000), "not enough memory"),
        "progressive.jpg": (encode_blank_image(10_000, "JPEG", progressive=True), "enough memory"),
        "allowed.webp": (
            encode_blank_image(5000, "WEBP", lossless=True, method=0),
            "enough memory",
        ),
        "long.jpg": (encode_solid_image("red"), "1024 MiB"),
        "phone.jpg": (encode_blank_image(16320, "JPEG", 12240), "red"),
        "last.jpg": (encode_solid_image("blue"), "blue"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "long.jpg").open("ab") as file:
        file.truncate(2**30 + 1)

    lines = run_command(
        sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *cases, cwd=tmp_path
    ).stdout.splitlines()

    for (name, (_, expected)), line in zip(cases.items(), lines, strict=True):
        assert expected in json.loads(line), name
