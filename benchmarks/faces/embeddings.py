"""Cached face embeddings."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness.paths import DETECTOR, EMBEDDER, WORK_DIRECTORY
from serving.batch.library import load_library
from serving.common.embedded_image import EmbeddedImage
from serving.common.geometry import Box
from serving.common.project import STAGES_FILE, Project
from serving.common.vectors import Vectors
from serving.engine.face_reader import FaceReader
from serving.faces.boxes import select_primary_face
from serving.faces.detection import DEFAULT_MIN_SIZE
from serving.faces.quality import is_usable_face


class AnalyzedImage(NamedTuple):
    boxes: list[Box]
    is_usable: list[bool]
    embeddings: Vectors  # one row per box
    primary_index: int | None  # selected without the label; None if there is no usable face


@cache
def open_reader(embedder: Path) -> FaceReader:
    return FaceReader(DETECTOR, embedder, "cpu")


def analyze_images(paths: Iterable[Path], embedder: Path = EMBEDDER) -> dict[Path, AnalyzedImage]:
    """Detect and embed the faces of each image, reusing the results of earlier runs."""
    project = Project(WORK_DIRECTORY / "embeddings")
    project.root.mkdir(parents=True, exist_ok=True)
    (project.root / STAGES_FILE).touch()
    library = load_library(open_reader(embedder), paths, project)
    if library.errors:
        raise SystemExit("{}: {}".format(*library.errors[0]))
    return dict(zip(library.image_paths, map(analyze_faces, library.images), strict=True))


def analyze_faces(faces: EmbeddedImage) -> AnalyzedImage:
    is_usable = [
        is_usable_face(box, quality, DEFAULT_MIN_SIZE)
        for box, quality in zip(faces.boxes, faces.qualities, strict=True)
    ]
    index = select_primary_face(faces.boxes, faces.image_size) if faces.boxes else None
    if index is not None and not is_usable[index]:
        index = None
    return AnalyzedImage(faces.boxes, is_usable, faces.embeddings, index)


def stack_primary_embeddings(images: Iterable[AnalyzedImage]) -> Vectors:
    """Return one row per image. An image with no usable face gets a zero vector."""
    rows = [None if i.primary_index is None else i.embeddings[i.primary_index] for i in images]
    zeros = np.zeros_like(next(row for row in rows if row is not None))
    return np.stack([zeros if row is None else row for row in rows])
