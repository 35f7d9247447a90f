"""Fit the weights of serving/faces/animals.py, on images that the accuracy benchmarks exclude."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from benchmarks.faces.embeddings import open_reader
from benchmarks.faces.protocols import list_calibration_people, list_voc_images, split_pets
from benchmarks.harness.paths import EMBEDDER
from serving.common.vectors import l2_normalize
from serving.engine.inputs import BACKBONE, DETECTOR
from serving.faces.animals import extract_animal_features
from serving.faces.boxes import get_face_size
from serving.faces.detection import DEFAULT_MIN_SIZE, DetectedFaces, Face, FaceDetector

# SFace maps all dogs to nearly one point, which labels them: some images of pets also show people.
_MIN_ANIMAL_SIMILARITY = 0.42
_ACCEPTED_ANIMAL_FRACTION = 0.05


def print_weights(
    lfw_directory: Annotated[Path, typer.Argument(help="All of funneled LFW, with pairs.txt.")],
) -> None:
    """Print `_WEIGHTS` and `_BIAS`, and their cross-validated error counts."""
    engine = open_reader(EMBEDDER).engine

    def detect_faces(paths: Iterable[Path]) -> list[Face]:
        images = FaceDetector().detect(paths, partial(engine.run, DETECTOR))
        faces = (face for x in images if isinstance(x, DetectedFaces) for face in x.faces)
        return [face for face in faces if get_face_size(face.box) >= DEFAULT_MIN_SIZE]

    candidates = detect_faces(split_pets()[0] + list_voc_images("dog", without="person"))
    embeddings = engine.run(BACKBONE, [face.crop for face in candidates])[0]
    is_animal = embeddings @ l2_normalize(embeddings.mean(axis=0)) > _MIN_ANIMAL_SIMILARITY
    animals = [candidates[index] for index in np.flatnonzero(is_animal)]
    portraits = [
        min(directory.glob("*.jpg")) for directory in list_calibration_people(lfw_directory)
    ]
    faces = animals + detect_faces(portraits + list_voc_images("person"))
    features = [
        extract_animal_features(Image.fromarray(f.crop).convert("L"), f.score) for f in faces
    ]
    targets = np.arange(len(faces)) < len(animals)

    model = LogisticRegression(alpha=0.7, max_iter=1000)
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    logits = cross_val_predict(model, features, targets, cv=folds, method="decision_function")
    threshold = np.quantile(logits[targets], _ACCEPTED_ANIMAL_FRACTION)
    model.fit(features, targets)
    print(f"# {(logits[targets] < threshold).sum()} of {len(animals)} animals accepted")
    print(f"# {(logits[~targets] >= threshold).sum()} of {(~targets).sum()} human faces rejected")
    print(f"_WEIGHTS = np.array({model.coef_[0].round(2).tolist()})")
    print(f"_BIAS = {model.intercept_[0] - threshold:.2f}")


if __name__ == "__main__":
    typer.run(print_weights)
