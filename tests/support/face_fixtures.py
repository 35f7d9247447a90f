"""Fixtures for the default face models, YuNet and SFace."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from serving.engine.face_reader import FaceReader
from serving.engine.inputs import BACKBONE, DETECTOR
from serving.engine.networks import Engine
from serving.faces.detection import FaceDetector
from tests.support.people import LfwImages, embed_primary_face, write_face_model


class FaceWeights(NamedTuple):
    detector: Path
    embedder: Path

    @property
    def options(self):
        return "--detector", self.detector, "--embedder", self.embedder


@pytest.fixture(scope="session")
def weights(shared):
    return FaceWeights(
        shared / "models/face_detection_yunet_2023mar.onnx",
        shared / "models/face_recognition_sface_2021dec.onnx",
    )


@pytest.fixture(scope="session")
def people(shared):
    return LfwImages(shared)


@pytest.fixture(scope="session")
def reader(weights):
    return FaceReader(*weights, "cpu")


@pytest.fixture(scope="session")
def detect_faces(reader):
    """A function from one image to its `DetectedFaces` or `ImageError`."""
    run_detector = partial(reader.engine.run, DETECTOR)
    return lambda source, **options: next(FaceDetector(**options).detect([source], run_detector))


@pytest.fixture(scope="session")
def embed_crops(reader):
    return lambda crops: reader.engine.run(BACKBONE, crops)[0]


@pytest.fixture(scope="session")
def enrolled(people, reader):
    """Embeddings of the first three images of persons 0, 1 and 2."""
    return {
        name: [embed_primary_face(reader, people.get_path(person, index)) for index in range(3)]
        for person, name in enumerate(["ada", "bo", "cy"])
    }


@pytest.fixture(scope="session")
def face_model(tmp_path_factory, weights, enrolled):
    return write_face_model(tmp_path_factory.mktemp("face_model"), weights, enrolled)


@pytest.fixture
def embedded_crops(monkeypatch):
    """A list of every crop that an embedder receives from now on."""
    crops, run = [], Engine.run

    def run_and_record(engine, network, rows):
        if network == BACKBONE:
            crops.extend(rows)
        return run(engine, network, rows)

    monkeypatch.setattr(Engine, "run", run_and_record)
    return crops
