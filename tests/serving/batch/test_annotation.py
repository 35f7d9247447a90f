"""Tests of `predict --annotate`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from serving.batch.annotation import LABELED_COLOR, UNLABELED_COLOR, draw_annotations
from serving.common.predictions import Prediction
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.people import compose_image, encode_jpeg, write_image


def get_color_mask(image, color):
    return np.abs(np.asarray(image).astype(int) - color).max(axis=2) < 45


@pytest.fixture
def annotate_images(facecli):
    def run_annotate(labels=("red", "green", "blue"), output_directory="annotated", expect=0):
        model = write_color_model(Path("model.onnx"), labels)
        facecli(
            "predict", "images", "--model", model, "--annotate", output_directory, expect=expect
        )
        return {path.name: path.read_bytes() for path in Path(output_directory).glob("[!.]*")}

    return run_annotate


def test_boxes_match_predictions_on_upright_image(facecli, face_model, people):
    placements = [
        ((200, 300), people.crop_portrait(0, 5, 600)),
        ((1600, 100), people.crop_portrait(20, 2, 600)),
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "private"
    rotated_image = compose_image((2400, 1000), placements).transpose(Image.Transpose.ROTATE_90)
    image_path = write_image(Path("image.jpg"), encode_jpeg(rotated_image, exif=exif))

    predictions = facecli(
        "predict", image_path, "--model", face_model, "--annotate=out", "--format=jsonl"
    ).rows

    annotated = Image.open("out/image.jpg")
    assert (annotated.size, dict(annotated.getexif())) == ((2400, 1000), {})
    for prediction, color in zip(predictions, (LABELED_COLOR, UNLABELED_COLOR), strict=True):
        (x1, y1, x2, y2), mask = prediction["box"], get_color_mask(annotated, color)
        assert mask[y1 + 2, x1 + 2 : x2 - 2].mean() > 0.9
        assert mask[y1 + 2 : y2 - 2, x2 - 2].mean() > 0.9
        assert mask[y2 : y2 + 40, x1 : x1 + 80].mean() > 0.5  # the caption


def test_boxes_scale_with_downsized_image():
    image_path = write_image(Path("wide.jpg"), compose_image((8192, 600), []))

    annotated = draw_annotations(
        image_path, [Prediction("wide.jpg", "ok", "ada", 0.9, (6000, 100, 6300, 400))]
    )

    rows, columns = np.nonzero(get_color_mask(annotated, LABELED_COLOR))
    assert (annotated.size, columns.min(), rows.min()) == ((4096, 300), 3000, 50)


def test_object_label_is_drawn_in_corner_of_tiny_image(annotate_images):
    write_image(Path("images/a.png"), encode_solid_image("red", (32, 32), "PNG"))

    annotate_images()

    mask = get_color_mask(Image.open("annotated/a.jpg"), LABELED_COLOR)
    assert mask[:15, :40].mean() > 0.4
    assert not mask[len(mask) // 4 :].any()


def test_distinct_labels_render_differently_in_any_script():
    image_path = write_image(Path("a.jpg"), encode_solid_image("red", (300, 200)))
    labels = ["Zoe", "Zoë", "김연아", "박지성", "<script>", "a\nb", "x" * 500]

    renderings = {
        draw_annotations(
            image_path, [Prediction("a.jpg", "ok", label, 0.9, (0, 0, 60, 60))]
        ).tobytes()
        for label in labels
    }

    assert len(renderings) == len(labels)


def test_rerun_redraws_changed_images_and_disambiguates_names(annotate_images):
    write_image(Path("images/1/a.jpg"), encode_solid_image("red"))
    write_image(Path("images/2/a.png"), encode_solid_image("blue", format="PNG"))
    write_image(Path("images/text.jpg"), b"text")
    first = annotate_images(expect=1)

    second = annotate_images(labels=("rose", "green", "blue"), expect=1)

    assert first.keys() == second.keys()
    assert [first[name] == second[name] for name in sorted(first)] == [True, False]


def test_annotating_into_input_directory_overwrites_nothing(annotate_images):
    original = write_image(Path("images/a.jpg"), encode_solid_image("red")).read_bytes()

    first, second = (
        annotate_images(output_directory="images"),
        annotate_images(output_directory="images"),
    )

    assert first == second
    assert (len(first), first["a.jpg"]) == (2, original)
