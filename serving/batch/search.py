"""Queries on a library: by predicted label, and by similarity to an example."""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from serving.batch.library import Library
from serving.common.project import Project
from serving.common.vectors import Vectors, l2_normalize
from serving.engine.indexing import locate_files, open_indexed_encoder
from serving.engine.inputs import ImageInput
from serving.errors import ImageError, UserError
from serving.faces.boxes import select_primary_face
from serving.faces.quality import is_usable_face
from serving.predictor import Predictor


def validate_labels(labels: Collection[str], model_labels: Sequence[str]) -> None:
    for label in labels:
        if label not in model_labels:
            closest = difflib.get_close_matches(label, model_labels, n=5, cutoff=0)
            raise UserError(
                f"the model has no label {label!r}: the closest are {', '.join(map(repr, closest))}"
            )


def filter_by_labels(library: Library, predictor: Predictor, labels: Collection[str]) -> Library:
    """Return the images for which `predict` gives every one of `labels`."""
    if not predictor.card.label_thresholds:
        library = _select_candidates(library, predictor, labels)
    required_labels = set(labels)
    return library.select_images(
        index
        for index, predictions in enumerate(library.predict_images(predictor))
        if required_labels <= {prediction.label for prediction in predictions}
    )


def _select_candidates(library: Library, predictor: Predictor, labels: Collection[str]) -> Library:
    """Return the images in which each label ranks first for an item, which acceptance requires.

    The similarity score and the decision rule cost far more per image than this does.
    """
    if not len(library.image_indices):
        return library
    columns = [predictor.card.labels.index(label) for label in labels]

    def match_labels(embeddings: Vectors) -> NDArray[np.bool_]:
        probabilities = predictor.compute_probabilities(embeddings)
        return probabilities[:, columns] == probabilities.max(axis=1, keepdims=True)

    is_first = np.zeros((len(library.images), len(columns)), bool)
    np.logical_or.at(is_first, library.image_indices, library.map_embeddings(match_labels))
    return library.select_images(np.flatnonzero(is_first.all(axis=1)).tolist())


def embed_example(predictor: Predictor, path: Path, project: Project | None) -> Vectors:
    """Return the embedding of an image or of its primary face. It is not added to the index."""
    inputs = [ImageInput(str(path))]
    with open_indexed_encoder(project, predictor.task.encoder, is_writable=False) as encoder:
        (stored,) = encoder.find_unchanged_files(locate_files(inputs))
        result = stored or encoder(predictor.split_engine, inputs)[0]
    if isinstance(result, ImageError):
        raise UserError(f"{path}: {result}")
    image = result.image
    if not (settings := predictor.card.faces) or not image.image_size:
        return image.embeddings[0]
    rows_by_box = {
        box: row
        for row, (box, quality) in enumerate(zip(image.boxes, image.qualities, strict=True))
        if box and is_usable_face(box, quality, settings.min_size)
    }
    if not (boxes := list(rows_by_box)):
        raise UserError(
            f"{path}: no face of sufficient quality and at least "
            f"faces.min_size={settings.min_size} pixels found"
        )
    return image.embeddings[rows_by_box[boxes[select_primary_face(boxes, image.image_size)]]]


def rank_by_similarity(
    library: Library, example: Vectors, min_similarity: float, min_face_size: int
) -> list[Path]:
    """Return the images with an item of at least `min_similarity`, the most similar first."""
    if not len(library.image_indices):
        return []
    direction = l2_normalize(example)

    def compute_cosines(embeddings: Vectors) -> Vectors:
        norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings)).clip(min=1e-12)
        return np.einsum("ij,j->i", embeddings, direction) / norms

    similarities = library.map_embeddings(compute_cosines)
    rows = np.flatnonzero(similarities >= min_similarity)
    rows = rows[np.argsort(-similarities[rows], kind="stable")]
    boxes, qualities = library.boxes, library.qualities.tolist()
    usable_rows = [
        row
        for row in rows.tolist()
        if (box := boxes[row]) is None or is_usable_face(box, qualities[row], min_face_size)
    ]
    image_indices = dict.fromkeys(library.image_indices[usable_rows].tolist())
    return [library.image_paths[index] for index in image_indices]
