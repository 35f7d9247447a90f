"""Every interface and scheduler mode gives the same predictions."""

from pathlib import Path

import pytest

from serving.engine.inputs import ImageInput
from serving.predictor import Predictor
from tests.support.accelerator import RecordingProvider, create_device
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.people import write_image
from tests.support.server import start_server


@pytest.fixture
def face_paths(people, shared):
    portraits = [people.get_path(person, index) for person in range(3) for index in (4, 5)]
    return [*portraits, shared / "data/group_photos/2008_002079.jpg"]


def summarize(predictions):
    """Confidences may differ in the last digit, because the batch size affects rounding."""
    return [
        (p["status"], p["label"], p["box"], pytest.approx(p["confidence"], abs=2e-4))
        for p in predictions
    ]


def test_api_cli_server_and_staged_mode_agree(facecli, face_model, face_paths):
    predictor = Predictor(face_model, "cpu")
    expected = [p.as_dict() for path in face_paths for p in predictor.predict_image(path)]

    staged = [p.as_dict() for p in Predictor(face_model, "cpu", mode="staged").predict(face_paths)]
    printed = facecli("predict", *face_paths, "--model", face_model, "--format=jsonl").rows
    with start_server(Path.cwd(), "--model", face_model, "--workers=2") as server:
        responses = [server.predict(path.read_bytes()).json() for path in face_paths]
    served = [prediction for response in responses for prediction in response["predictions"]]

    assert {p["label"] for p in expected} == {"ada", "bo", "cy", None}
    for actual in (staged, printed, served):
        assert summarize(expected) == [
            (p["status"], p["label"], p["box"], p["confidence"]) for p in actual
        ]


def test_detector_and_embedder_receive_batches_across_images_at_constant_shapes(
    face_model, face_paths, monkeypatch
):
    monkeypatch.setenv("FACECLI_FP16", "0")
    provider = RecordingProvider()
    predictor = Predictor(face_model, create_device(provider))
    inputs = [ImageInput(str(path)) for path in face_paths]

    actual = predictor.task(predictor.engine, inputs)

    # Seven images and their faces take one batch per step and shape, in one session per shape.
    assert sorted(batch.shape for batch in provider.batches) == [
        (28, 384, 512, 3),
        (64, 112, 112, 3),
        (64, 128, 128, 3),  # refinement
        (64, 128, 128, 3),  # orientation
        (64, 256, 256, 3),
    ]
    assert len({batch.session for batch in provider.batches}) == 4
    expected = Predictor(face_model, "cpu").predict(face_paths)
    assert [(p.label, p.box) for row in actual for p in row] == [(p.label, p.box) for p in expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["ok", "unknown"]),
        (["--min-confidence=0"], ["ok", "ok"]),
        (["--min-confidence=0.9999"], ["unknown", "unknown"]),
        (["--no-unknown"], ["ok", "ok"]),
    ],
)
def test_confidence_threshold_and_its_override_apply_to_predict_and_serve(
    facecli, options, expected
):
    write_color_model(Path("models/model.onnx"), confidence_threshold=0.9)
    images = [encode_solid_image("red"), encode_solid_image((200, 190, 0))]
    paths = [write_image(Path(f"{index}.jpg"), image) for index, image in enumerate(images)]

    printed = facecli("predict", *paths, "--format=jsonl", *options).rows
    with start_server(Path.cwd(), *options) as server:
        served = [server.predict(image).json()["predictions"][0] for image in images]

    assert [p["status"] for p in printed] == [p["status"] for p in served] == expected
