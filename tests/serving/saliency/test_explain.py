import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from serving.saliency.rendering import MARGIN, PANEL_SIZE
from tests.support.color_model import COLORS, write_color_model
from tests.support.environment import run_command


@pytest.fixture(autouse=True)
def create_model_and_image():
    """Create a gray image with a red top left corner and a smaller blue bottom right corner."""
    write_color_model(Path("models/model.onnx"), size=28)
    image = Image.new("RGB", (200, 100), "gray")
    image.paste(COLORS["red"], (0, 0, 80, 50))
    image.paste(COLORS["blue"], (130, 60, 200, 100))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("image.png", exif=exif)


@pytest.fixture
def run_explain(facecli):
    return partial(facecli, "explain")


def measure_redness(path, x, y, size=(PANEL_SIZE, PANEL_SIZE // 2)):
    """Return red minus blue in the heat map, at the fractional coordinates `x` and `y`."""
    heat_map = np.asarray(Image.open(path), int)[MARGIN:, 2 * MARGIN + size[0] :]
    red, _, blue = heat_map[int(y * size[1]), int(x * size[0])]
    return red - blue


def test_heat_map_marks_positive_and_negative_regions_of_upright_image(run_explain):
    assert "Prediction: red" in run_explain("image.png").stderr
    run_explain("image.png", "--label=blue", "--output=new/blue.jpg")

    assert measure_redness("image.explained.png", 0.2, 0.25) > 100
    assert measure_redness("image.explained.png", 0.85, 0.8) < -30
    assert abs(measure_redness("image.explained.png", 0.8, 0.2)) < 15
    assert measure_redness("new/blue.jpg", 0.85, 0.8) > 60
    assert measure_redness("new/blue.jpg", 0.2, 0.25) < -60


def test_heat_map_aligns_with_cropped_and_padded_input(run_explain):
    write_color_model(Path("models/model.onnx"), size=28, resize="pad", crop=(0, 0, 0.5, 0.5))

    run_explain("image.png")

    view = np.asarray(Image.open("image.explained.png"))[MARGIN:, MARGIN:]
    assert (tuple(view[20, 100]), tuple(view[PANEL_SIZE // 2, 100])) == ((255,) * 3, COLORS["red"])
    square = PANEL_SIZE, PANEL_SIZE
    assert measure_redness("image.explained.png", 0.3, 0.5, square) > 100
    assert abs(measure_redness("image.explained.png", 0.3, 0.05, square)) < 40


@pytest.mark.parametrize("name", ["map.png", "map.jpg"])
def test_output_replaces_previous_heat_map_but_no_other_image(run_explain, name):
    before = Path("image.png").read_bytes()

    for _ in range(2):
        assert run_explain("image.png", "--output", name).stdout == f"{name}\n"
    assert "is not a heat map" in run_explain("image.png", "--output", "image.png", expect=2).stderr
    assert Path("image.png").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "missing.jpg: No such file"),
        (["models"], "not a regular file"),
        (["models/model.onnx"], "not an image"),
        (["image.png", "--label=blu"], "closest matches: blue"),
        (["image.png", "--face=2"], "requires a face model"),
        (["image.png", "--output=map.txt"], "suffixes .png, .jpg"),
    ],
)
def test_invalid_input_reports_reason(run_explain, arguments, message):
    assert message in run_explain(*arguments, expect=2).stderr


def test_explain_requires_only_base_dependencies():
    blocked_modules = [
        "tensorflow",
        "keras",
        "matplotlib",
        "scipy",
        "sklearn",
        "mlflow",
        "pipeline",
    ]
    code = f"import sys; sys.modules |= dict.fromkeys({blocked_modules})\n"
    code += "from serving.cli import app; app()"

    run_command(sys.executable, "-c", code, "explain", "image.png")

    assert Path("image.explained.png").exists()
