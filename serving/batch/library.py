"""The items of a collection of images, loaded through the project's index."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from serving.batch.source_scanner import SourceImageScanner
from serving.common.embedded_image import EmbeddedImage
from serving.common.geometry import Box
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.predictions import Prediction
from serving.common.progress import track_progress
from serving.common.project import Project
from serving.common.vectors import Vectors
from serving.engine.indexing import locate_files, open_indexed_encoder
from serving.engine.inputs import to_image_input
from serving.errors import ImageError
from serving.index.store import ImageIndex, erase_index_entries
from serving.media.discovery import InputFile
from serving.predictor import Predictor

if TYPE_CHECKING:
    from serving.engine.face_reader import FaceReader

logger = logging.getLogger(__name__)

# Bounds the head's intermediate tensors, which have a column per prototype.
_HEAD_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Library:
    """Readable images in input order. An item is a face or, for an object model, a whole image.

    The fields have one entry per image. The properties have one row per item.
    """

    image_paths: list[Path]
    image_hashes: list[str]  # the SHA-256 of each file's content, in hexadecimal
    images: list[EmbeddedImage]
    errors: list[tuple[Path, str]]  # the unreadable files, which the other fields exclude

    @cached_property
    def image_indices(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.images)), [len(x.boxes) for x in self.images] or 0)

    @cached_property
    def paths(self) -> list[Path]:
        return [self.image_paths[index] for index in self.image_indices.tolist()]

    @cached_property
    def sha256s(self) -> list[str]:
        return [self.image_hashes[index] for index in self.image_indices.tolist()]

    @cached_property
    def image_sizes(self) -> list[tuple[int, int] | None]:
        return [image.image_size for image in self.images for _ in image.boxes]

    @cached_property
    def boxes(self) -> list[Box | None]:
        return [box for image in self.images for box in image.boxes]

    @cached_property
    def qualities(self) -> NDArray[np.float64]:
        return np.array([quality for image in self.images for quality in image.qualities], float)

    @cached_property
    def rolls(self) -> NDArray[np.float64]:
        return np.array([roll for image in self.images for roll in image.rolls], float)

    @cached_property
    def embeddings(self) -> Vectors:
        return _stack_embeddings(self.images)

    def map_embeddings[Values: np.generic](
        self, function: Callable[[Vectors], NDArray[Values]]
    ) -> NDArray[Values]:
        """Return `function(self.embeddings)`, without a second copy of all of the embeddings.

        `function` returns one row per embedding. The library must have at least one item.
        """
        batches = batched((image for image in self.images if image.boxes), _HEAD_BATCH_SIZE)
        return np.concatenate([function(_stack_embeddings(batch)) for batch in batches])

    def select_images(self, indices: Iterable[int]) -> Library:
        indices = list(indices)
        return Library(
            [self.image_paths[index] for index in indices],
            [self.image_hashes[index] for index in indices],
            [self.images[index] for index in indices],
            self.errors,
        )

    def find_distinct_rows(self) -> list[int]:
        """Return the rows of all items but those in a copy of an earlier image."""
        first_indices: dict[str, int] = {}
        pairs = zip(self.sha256s, self.image_indices.tolist(), strict=True)
        return [
            row
            for row, (sha256, index) in enumerate(pairs)
            if first_indices.setdefault(sha256, index) == index
        ]

    def predict_images(self, predictor: Predictor) -> list[list[Prediction]]:
        """Return what `predict` writes for each image. Only the model's head runs."""
        return _predict_embedded(predictor, map(str, self.image_paths), self.images)

    def predict_items(self, predictor: Predictor) -> list[list[Prediction]]:
        """Return each item's predictions. Only a multi-label model gives more than one."""
        results: list[list[Prediction]] = []
        for image, predictions in zip(self.images, self.predict_images(predictor), strict=True):
            if image.image_size is None:
                results.append(predictions)
            elif image.boxes:
                results += ([prediction] for prediction in predictions)
        return results


def load_library(
    model: Predictor | FaceReader, paths: Iterable[Path], project: Project | None
) -> Library:
    """Load the images under `paths`, except those that facecli generated."""
    return load_library_files(model, SourceImageScanner().find(paths), project)


def load_library_files(
    model: Predictor | FaceReader, files: Iterable[InputFile], project: Project | None
) -> Library:
    """Embed the new and changed files, and update the index of `project`, if there is one.

    A file that is reached through several paths is loaded once. Unreadable files are logged.
    """
    encoder = model.task.encoder if isinstance(model, Predictor) else model.encoder
    files = list(files)
    inputs = list(map(to_image_input, files))
    locations = locate_files(inputs)
    library = Library([], [], [], [])
    resolved_paths: set[bytes] = set()
    with open_indexed_encoder(project, encoder, is_writable=True) as indexed_encoder:
        results = indexed_encoder.find_unchanged_files(locations)
        if changed_indices := [index for index, result in enumerate(results) if result is None]:
            engine = model.split_engine if isinstance(model, Predictor) else model.engine
            embedded = engine.map(indexed_encoder, (inputs[index] for index in changed_indices))
            with track_progress("Indexing", len(changed_indices)) as advance:
                for index, image in zip(changed_indices, embedded, strict=True):
                    results[index] = image
                    advance(1)
        for file, location, result in zip(files, locations, results, strict=True):
            if isinstance(result, ImageError) or isinstance(location, ImageError):
                logger.warning("%s: %s", file.path, result)
                library.errors.append((file.path, str(result)))
            elif result and location.path not in resolved_paths:
                resolved_paths.add(location.path)
                library.image_paths.append(file.path)
                library.image_hashes.append(result.sha256)
                library.images.append(result.image)
        if indexed_encoder.index:
            indexed_encoder.index.remove_deleted_files(resolved_paths)
    return library


def erase_label(
    project: Project, label: str, predictor: Predictor | None, sha256s: Collection[str] = ()
) -> int:
    """Erase everything that the index may hold about `label`. Return the number of images erased.

    Those are the images in `sha256s`, those whose path contains `label`, and those in which `label`
    is the most probable label of an item, accepted or not. Embeddings that `predictor` cannot
    classify, and so all of them without one, are erased too.
    """

    def select_hashes(index: ImageIndex) -> set[str]:
        selected = set(sha256s)
        if predictor:
            for batch in batched(index.list_hashes(), _HEAD_BATCH_SIZE):
                stored = dict(filter(None, map(index.find_content, batch)))
                selected.update(set(batch).difference(stored))  # corrupt entries
                for predictions in _predict_embedded(predictor, stored, stored.values()):
                    selected.update(
                        prediction.path
                        for prediction in predictions
                        if label in (prediction.label, prediction.top and prediction.top[0].label)
                    )
        return selected

    def is_path_erased(path: bytes) -> bool:
        return not predictor or label.casefold() in os.fsdecode(path).casefold()

    encoder_key = predictor.task.encoder.compute_key() if predictor else ""
    return erase_index_entries(project, encoder_key, select_hashes, is_path_erased)


def _predict_embedded(
    predictor: Predictor, names: Iterable[str], images: Iterable[EmbeddedImage]
) -> list[list[Prediction]]:
    task, engine = predictor.split_task, predictor.head_engine

    def decide_batch(batch: Sequence[tuple[str, EmbeddedImage]]) -> list[list[Prediction]]:
        return task.decide(
            engine,
            [(name, image.boxes) for name, image in batch],
            _stack_embeddings(image for _, image in batch),
            [quality for _, image in batch for quality in image.qualities],
        )[0]

    batches = batched(zip(names, images, strict=True), _HEAD_BATCH_SIZE)
    return list(chain.from_iterable(map_in_order(decide_batch, batches, get_cpu_count())))


def _stack_embeddings(images: Iterable[EmbeddedImage]) -> Vectors:
    blocks = [image.embeddings for image in images if image.boxes]
    return np.concatenate(blocks) if blocks else np.empty((0, 0), np.float32)
