"""`facecli evaluate` outside a project, and the metadata of refitted models."""

from pathlib import Path

import pytest

from pipeline.deployment.held_out import score_on_held_out
from pipeline.export.deployment_metadata import attach_deployment_metadata
from pipeline.params.writing import render_params
from serving.common.project import Project
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.people import write_image
from tests.support.training import MODEL, export_model


@pytest.fixture
def model():
    return write_color_model(Path("models/model.onnx"))


def write_images(**colors):
    for name, color in colors.items():
        write_image(
            Path("data", name.replace("_", "/")).with_suffix(".jpg"), encode_solid_image(color)
        )


def test_foreign_label_is_correct_only_when_unknown(facecli, model):
    write_images(red_a="red", red_b="blue", black_a=(5, 5, 5), black_b="green")

    output = facecli("evaluate", "data", "--json")

    (result,) = output.rows
    assert (result["accuracy"], result["unknown_rate"], result["images"]) == (0.5, 0.25, 4)
    assert {error["path"] for error in result["worst_errors"]} == {"red/b.jpg", "black/b.jpg"}
    assert result["overlap_check"] == "not possible"
    assert "does not list its training images" in output.stderr


def test_baseline_gets_exact_paired_test(facecli, model):
    write_images(**{f"red_{index}": (200 + index, 0, 0) for index in range(6)})
    write_color_model(Path("swapped.onnx"), ("blue", "green", "red"))

    (result,) = facecli("evaluate", "data", "--baseline=swapped.onnx", "--json").rows

    assert (result["accuracy"], result["baseline"]["accuracy"]) == (1, 0)
    assert result["baseline"]["p_value"] == pytest.approx(2 * 0.5**6)


def test_page_and_terminal_escape_labels(facecli):
    write_color_model(Path("models/model.onnx"), ("red", "green", "<script>\x1b"))
    write_images(red_a="red", red_b="blue")

    assert "\x1b" not in facecli("evaluate", "data", "--page=page.html").stdout
    assert "<script>" not in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({}, "no images found"),
        ({"red_a": "red"}, "1 usable image(s), but at least 2"),
        ({"cat_a": "red", "dog_a": "blue"}, "none of its labels (cat, dog) is a label of"),
    ],
)
def test_unusable_data_exits_2(facecli, model, images, message):
    Path("data").mkdir()
    write_images(**images)

    assert message in facecli("evaluate", "data", expect=2).stderr


def test_face_model_is_scored_on_primary_faces(facecli, face_model, people):
    for label, person in (("ada", 0), ("bo", 1), ("stranger", 20)):
        write_image(Path("data", label, "face.jpg"), people.crop_portrait(person, 5))
    write_image(Path("data/bo/faceless.jpg"), encode_solid_image("red"))

    (result,) = facecli("evaluate", "data", "--model", face_model, "--json").rows

    assert (result["accuracy"], result["images"]) == (0.75, 4)


def test_refitted_model_is_compared_through_its_predictions_before_the_refit(facecli):
    write_color_dataset(Path("data"), red=20, blue=20)
    params = make_params({"classifier": "prototypes", "refit": True, "backbone": "resnet18"})
    Path("params.yaml").write_text(render_params(params))
    dataset = preprocess_dataset(params)
    exported = export_model(params, dataset)
    attach_deployment_metadata(exported, MODEL.parent, dataset, None)
    shipped = MODEL.with_name(exported.shipped_file)

    stored, live = score_on_held_out(Project.find(), [shipped, MODEL])

    assert (len(stored.is_correct), list(stored.is_correct)) == (6, list(live.is_correct))
    assert "training_images=40" in facecli("evaluate", "data", "--model", shipped, expect=2).stderr
