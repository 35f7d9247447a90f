"""The predictions of a face model, and their use of the project's index."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from serving.common.project import Project
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from tests.support.people import compose_image, encode_jpeg, write_face_model, write_image


@pytest.fixture(scope="module")
def predictor(face_model):
    return Predictor(face_model, "cpu")


@pytest.fixture
def project(face_model):
    Path("dvc.yaml").touch()
    shutil.copytree(face_model.parent, "models")


@pytest.fixture
def predict(facecli):
    return lambda *options, **code: facecli("predict", "--format=jsonl", *options, **code).rows


def get_labels(rows):
    return [row["label"] for row in rows]


def test_each_face_gets_one_prediction_from_left_to_right(predictor, people):
    rows = predictor.predict_image(encode_jpeg(people.compose_row((2, 5), (20, 2), (0, 5))))

    assert [(row.status, row.label) for row in rows] == [
        ("ok", "cy"),
        ("unknown", None),
        ("ok", "ada"),
    ]
    assert [row.box[0] // 150 for row in rows] == [0, 1, 2]
    assert len(rows[1].top) == 3


def test_person_who_appears_twice_in_collage_is_named_twice(predictor, people):
    rows = predictor.predict_image(encode_jpeg(people.compose_row((1, 5), (1, 0))))

    assert [row.label for row in rows] == ["bo", "bo"]


@pytest.mark.parametrize(
    ("similarities", "qualities", "expected"),
    [
        ([0.8, 0.47], [1, 1], ["ada", None]),
        ([0.45, 0.47], [1, 1], [None, "ada"]),
        ([0.8, 0.47], [0.2, 1], [None, "ada"]),
        ([0.8, 0.8], [1, 0.2], ["ada", None]),
    ],
)
def test_weak_second_match_and_low_quality_face_are_unknown(
    predictor, similarities, qualities, expected
):
    boxes = [(0, 0, 99, 99), (100, 0, 199, 99)]
    probabilities = np.array([[1, 0, 0]] * 2, np.float32)

    (rows,) = predictor.task.rule.apply([("", boxes)], probabilities, similarities, qualities)

    assert [row.label for row in rows] == expected


def test_face_below_min_size_is_detected_but_unknown(predictor, people):
    def predict_at_height(height):
        placements = [((100, 100), people.crop_portrait(1, 0, height))]
        (row,) = predictor.predict_image(encode_jpeg(compose_image((250, 250), placements)))
        return row.status, row.top[0].label

    assert [predict_at_height(40), predict_at_height(60)] == [("unknown", "bo"), ("ok", "bo")]


def test_faceless_image_and_invalid_file_each_get_one_prediction(project, predict, shared):
    landscape = next((shared / "data/formats").rglob("Landscape_1.jpg"))

    rows = predict(landscape, write_image(Path("text.jpg"), b"text"), expect=1)

    assert [(row["status"], row["box"]) for row in rows] == [("no_face", None), ("error", None)]


def test_missing_or_mismatched_detector_is_reported(project, facecli, people, weights):
    shutil.copyfile(weights.embedder, "models/detector.onnx")
    assert "not the detector" in facecli("predict", people.get_path(0, 0), expect=2).stderr

    Path("models/detector.onnx").unlink()
    assert "detector.onnx: missing" in facecli("predict", people.get_path(0, 0), expect=2).stderr


def test_face_commands_open_no_network_connection(project, facecli, people, weights, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *target: attempts.append(target))
    images = people.get_path(0, 0), people.get_path(0, 1)

    facecli("predict", *images, "--sort-into", "sorted", "--annotate", "drawn")
    facecli("cluster", *images, "--into", "groups", *weights.options)
    facecli("verify", *images, *weights.options)

    assert not attempts


def test_retrained_head_reuses_cached_embeddings(
    project, predict, people, weights, enrolled, embedded_crops
):
    write_image(Path("images/both.jpg"), people.compose_row((0, 5), (1, 5)))
    write_image(Path("images/empty.jpg"), compose_image((64, 64), []))
    first = predict("images", "--sort-into", "sorted")
    assert len(embedded_crops) == 2

    write_face_model(Path("models"), weights, {"Ada L": enrolled["ada"], "bo": enrolled["bo"]})
    second = predict("images", "--sort-into", "sorted")

    assert len(embedded_crops) == 2
    assert (get_labels(first), get_labels(second)) == (["ada", "bo", None], ["Ada L", "bo", None])
    assert {path.parent.name for path in Path("sorted").glob("*/both.jpg")} == {"Ada L", "bo"}
    assert second == predict("images", "--no-cache")


def test_no_embedding_is_stored_outside_project_or_with_no_cache(predict, face_model, people):
    predict(people.get_path(0, 5), "--model", face_model)
    Path("dvc.yaml").touch()
    predict(people.get_path(0, 5), "--model", face_model, "--no-cache")

    assert list(Path().iterdir()) == [Path("dvc.yaml")]


def test_loaded_model_is_unaffected_by_file_replacement(project, people, weights, enrolled):
    predictor = Predictor.load()
    write_face_model(Path("models"), weights, dict(reversed(enrolled.items())))

    files = [InputFile(people.get_path(0, 5))]
    (predictions,) = predictor.predict_files(files, index_project=Project.find())

    assert "ada" in [prediction.label for prediction in predictions]
