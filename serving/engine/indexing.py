"""Tasks that consult the project's index before they run an encoder."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from serving.common.embedded_image import EmbeddedImage
from serving.common.predictions import Prediction
from serving.common.project import Project
from serving.engine.classification import ClassificationTask, to_predictions
from serving.engine.inputs import ImageInput, Runner
from serving.errors import ImageError, strip_traceback
from serving.index.locations import FileLocation, FileLocator
from serving.index.store import ImageIndex, IndexedImage, open_index
from serving.media.decoding import read_image_file

# The encoder decodes the bytes that were hashed, so they stay in memory until it has run.
_MAX_PENDING_BYTES = 16 * 1024**2


class Encoder(Protocol):
    def __call__(
        self, runner: Runner, inputs: Sequence[ImageInput]
    ) -> Sequence[EmbeddedImage | ImageError]: ...

    def compute_key(self) -> str: ...


@dataclass(frozen=True)
class IndexedEncoder:
    """A task from image files to their content hashes and items. It embeds only new content."""

    encoder: Encoder
    index: ImageIndex | None
    is_writable: bool

    def __call__(
        self, runner: Runner, inputs: Sequence[ImageInput]
    ) -> list[IndexedImage | ImageError]:
        locations = locate_files(inputs)
        results = self.find_unchanged_files(locations)
        changed_indices = [index for index, result in enumerate(results) if result is None]
        hashes: dict[int, str] = {}
        found: dict[str, IndexedImage | ImageError] = {}
        embedded: dict[str, IndexedImage | ImageError] = {}
        pending: dict[str, bytes] = {}
        for index in changed_indices:
            try:
                content = read_image_file(Path(inputs[index].name))
            except ImageError as error:
                results[index] = strip_traceback(error)
                continue
            sha256 = hashes[index] = hashlib.sha256(content).hexdigest()
            if stored := self.index and self.index.find_content(sha256):
                found[sha256] = stored
            elif sha256 not in embedded:
                pending[sha256] = content
            if sum(map(len, pending.values())) >= _MAX_PENDING_BYTES:
                embedded |= self._embed_contents(runner, pending)
                pending = {}
        embedded |= self._embed_contents(runner, pending)
        found |= embedded
        files = []
        for index, sha256 in hashes.items():
            results[index] = found[sha256]
            if isinstance(location := locations[index], FileLocation):
                files.append((location, sha256))
        if self.index and self.is_writable:
            images = [image for image in embedded.values() if isinstance(image, IndexedImage)]
            self.index.add_entries(files, images)
        return [result for result in results if result is not None]

    def find_unchanged_files(
        self, locations: Sequence[FileLocation | ImageError]
    ) -> list[IndexedImage | ImageError | None]:
        """Return each file's stored result or error, or None if the file must be read."""
        valid = [location for location in locations if not isinstance(location, ImageError)]
        stored = iter(self.index.find_files(valid) if self.index else ())
        return [x if isinstance(x, ImageError) else next(stored, None) for x in locations]

    def _embed_contents(
        self, runner: Runner, contents: dict[str, bytes]
    ) -> dict[str, IndexedImage | ImageError]:
        if not contents:
            return {}
        results = self.encoder(runner, [ImageInput(*item) for item in contents.items()])
        return {
            sha256: result if isinstance(result, ImageError) else IndexedImage(sha256, result)
            for sha256, result in zip(contents, results, strict=True)
        }


@dataclass(frozen=True)
class IndexedClassifier:
    """`task`, with its embeddings from `encoder`."""

    task: ClassificationTask
    encoder: IndexedEncoder

    def __call__(self, runner: Runner, inputs: Sequence[ImageInput]) -> list[list[Prediction]]:
        images = [x if isinstance(x, ImageError) else x.image for x in self.encoder(runner, inputs)]
        outcomes = self.task.classify_embedded(runner, [image.name for image in inputs], images)
        return list(map(to_predictions, inputs, outcomes, strict=True))


@contextmanager
def open_indexed_encoder(
    project: Project | None, encoder: Encoder, is_writable: bool
) -> Iterator[IndexedEncoder]:
    """Put the project's index in front of `encoder`. Outside a project, nothing is stored."""
    with open_index(project, encoder.compute_key(), create=is_writable) as index:
        if index and is_writable:
            index.record_use()
        yield IndexedEncoder(encoder, index, is_writable)


def locate_files(inputs: Sequence[ImageInput]) -> list[FileLocation | ImageError]:
    locator = FileLocator()
    locations: list[FileLocation | ImageError] = []
    for name, _, scan_error in inputs:
        try:
            locations.append(ImageError(scan_error) if scan_error else locator.locate(name))
        except (OSError, ValueError) as error:  # ValueError: a NUL character in the path
            locations.append(ImageError(getattr(error, "strerror", None) or str(error)))
    return locations
