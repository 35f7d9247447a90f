"""Search for a person's face in the images that have other labels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.datasets.boxes import is_centered_in
from pipeline.datasets.preprocessing.face_selection import apply_face_box
from pipeline.datasets.samples import Sample
from serving.batch.library import load_library_files
from serving.common.embedded_image import EmbeddedImage
from serving.common.project import Project
from serving.common.vectors import Vectors, l2_normalize
from serving.engine.face_reader import FaceReader
from serving.faces.boxes import select_primary_face
from serving.faces.weights import resolve_face_config
from serving.media.discovery import InputFile
from serving.predictor import Predictor


def find_appearances(project: Project, samples: Sequence[Sample], label: str) -> set[str]:
    """Return the paths of the samples that show the person called `label`.

    A face counts if it reaches `faces.min_unknown_threshold`, and no other person is more similar.
    """
    config = resolve_face_config(project)
    reader = FaceReader(config.detector, config.embedder, confidence=config.confidence)
    sources = {
        s.path: s.source for s in samples if isinstance(s.source, Path) and s.source.is_file()
    }
    library = load_library_files(reader, map(InputFile, sources.values()), None)
    images_by_file = dict(zip(map(Path.resolve, library.image_paths), library.images, strict=True))
    images = {
        path: image
        for path, source in sources.items()
        if (image := images_by_file.get(source.resolve())) and image.boxes
    }
    pairs_by_label = defaultdict(list)
    for sample in samples:
        if sample.label and sample.path in images:
            pairs_by_label[sample.label].append((apply_face_box(sample), images[sample.path]))
    prototypes = {
        name: prototype
        for name, pairs in pairs_by_label.items()
        if (prototype := _compute_prototype(pairs)) is not None
    }
    if label not in prototypes:
        return set()
    matrix, index = np.stack(list(prototypes.values())), list(prototypes).index(label)

    def shows_person(image: EmbeddedImage) -> bool:
        similarities = image.embeddings @ matrix.T
        is_similar = similarities[:, index] >= config.thresholds.min_unknown
        return bool((is_similar & (similarities.argmax(axis=1) == index)).any())

    return {path for path, image in images.items() if shows_person(image)}


def find_predicted_appearances(model_path: Path, samples: Sequence[Sample], label: str) -> set[str]:
    """Return the group images in which a model finds `label`, whose own images are gone.

    A portrait is kept, because it shows the person that it is labelled as.
    """
    sources = {sample.path: sample.source for sample in samples if isinstance(sample.source, Path)}
    results = Predictor(model_path).predict_files(map(InputFile, sources.values()))
    return {
        path
        for path, predictions in zip(sources, results, strict=True)
        if len(predictions) > 1 and any(prediction.label == label for prediction in predictions)
    }


def _compute_prototype(pairs: Sequence[tuple[Sample, EmbeddedImage]]) -> Vectors | None:
    """Average the faces that are certainly the person's or, without any, the primary faces."""
    certain: list[Vectors] = []
    primary: list[Vectors] = []
    for sample, image in pairs:
        boxes = {
            row: box
            for row, box in enumerate(image.boxes)
            if box and (not sample.box or is_centered_in(box, sample.box))
        }
        if boxes and image.image_size:
            row = list(boxes)[select_primary_face(list(boxes.values()), image.image_size)]
            (certain if len(boxes) == 1 else primary).append(image.embeddings[row])
    return l2_normalize(np.stack(certain or primary).sum(axis=0)) if certain or primary else None
