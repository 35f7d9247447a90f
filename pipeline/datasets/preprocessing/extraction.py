"""Extraction of a model's input tensors from a file: the whole image, a box, or each face."""

import hashlib
import json
import math
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from PIL import Image

from pipeline.artifacts.shards import compute_tensor_id
from pipeline.datasets.boxes import clip_box
from pipeline.datasets.preprocessing.thumbnails import create_thumbnails
from serving.common.cache import Cache
from serving.common.files import compute_cache_key
from serving.common.geometry import Box
from serving.engine.inputs import DETECTOR, Runner
from serving.engine.scheduler import Scheduler
from serving.errors import ImageError
from serving.media.decoding import (
    ImageSource,
    Pixels,
    get_decoder_version,
    read_image_file,
    reserve_decoded_image,
)
from serving.media.resizing import Crop, ResizeRule, load_resized_image, resize_image

if TYPE_CHECKING:  # Worker processes import this module, and must start quickly.
    from serving.faces.detection import DetectedFaces, FaceDetector

# Part of the cache key. Increment it with any change to the content of an ExtractionResult.
_CACHE_VERSION = 4
# The detector decodes the image itself. This decode is only for the thumbnails.
_THUMBNAIL_SOURCE_SIDE = 128
# A smaller file decodes about as fast as its cache entry can be read.
_MIN_CACHED_FILE_BYTES = 4096
# A tensor up to this size is cheap to cache, and to send between processes.
_MAX_SMALL_TENSOR_BYTES = 16_384

ExtractionJob = tuple[ImageSource, Box | None]


class ExtractionSettings(NamedTuple):
    shape: tuple[int, int, int]
    resize: ResizeRule
    crop: Crop | None
    with_thumbnails: bool


class ExtractionResult(NamedTuple):
    sha256: str
    tensor_ids: list[str]
    boxes: list[Box]  # of the detected faces, or the listed box
    image_size: tuple[int, int]  # (0, 0) for a whole image
    thumbnails: bytes
    pixels: bytes  # the concatenated tensors; may be empty if the previous shards hold them
    qualities: Sequence[float] = ()  # of the detected faces


class _Lookup(NamedTuple):
    sha256: str
    content: bytes | Pixels
    box: Box | None
    cache_key: str | None


@dataclass(frozen=True)
class TensorExtractor:
    """An engine task from jobs to their results or error messages.

    `cache` holds results by file content, settings and decoder version. A cached result may omit
    the pixels of tensors in `stored_tensor_ids`.
    """

    settings: ExtractionSettings
    detector: FaceDetector | None = None
    detector_sha256: str | None = None
    cache: Cache | None = None
    stored_tensor_ids: Container[str] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit `stored_tensor_ids`, which only the main process can read."""
        return TensorExtractor, (self.settings, self.detector, self.detector_sha256, self.cache)

    @property
    def is_lightweight(self) -> bool:
        return not self.detector and math.prod(self.settings.shape) <= _MAX_SMALL_TENSOR_BYTES

    def __call__(
        self, runner: Runner, jobs: Sequence[ExtractionJob]
    ) -> list[ExtractionResult | str]:
        results: dict[int, ExtractionResult | str] = {}
        misses: deque[tuple[int, _Lookup]] = deque()

        def read_misses() -> Iterator[ImageSource]:
            for index, (source, box) in enumerate(jobs):
                try:
                    found = self._look_up(source, None if self.detector else box)
                except ImageError as error:
                    results[index] = str(error)
                    continue
                if isinstance(found, ExtractionResult):
                    results[index] = found
                else:
                    misses.append((index, found))
                    yield found.content

        detections: Iterator[DetectedFaces | ImageError | None] = (None for _ in read_misses())
        if self.detector:
            detections = self.detector.detect(read_misses(), partial(runner.run, DETECTOR))
        for faces in detections:
            index, lookup = misses.popleft()
            try:
                if isinstance(faces, ImageError):
                    raise faces
                results[index] = result = self._extract_tensors(lookup, faces)
                self._store(lookup, result)
            except ImageError as error:
                results[index] = str(error)
        return [results[index] for index in range(len(jobs))]

    @cached_property
    def _key_prefix(self) -> str:
        detector = None
        if self.detector:
            from serving.faces.detection import DETECTION_VERSION

            detector = DETECTION_VERSION, self.detector_sha256, self.detector.confidence
        return compute_cache_key(_CACHE_VERSION, get_decoder_version(), self.settings, detector)

    def _look_up(self, source: ImageSource, box: Box | None) -> ExtractionResult | _Lookup:
        content = read_image_file(source) if isinstance(source, Path) else source
        sha256 = hashlib.sha256(bytes(content)).hexdigest()
        is_tiny = self.is_lightweight and len(content) < _MIN_CACHED_FILE_BYTES
        if not self.cache or isinstance(content, np.ndarray) or is_tiny:
            return _Lookup(sha256, content, box, None)
        key = f"{self._key_prefix}/{sha256}/{box}"
        if cached := self.cache.get(key):
            result = _deserialize_result(sha256, cached)
            if result.pixels or all(i in self.stored_tensor_ids for i in result.tensor_ids):
                return result
        return _Lookup(sha256, content, box, key)

    def _store(self, lookup: _Lookup, result: ExtractionResult) -> None:
        if self.cache and lookup.cache_key:
            # A second copy of a tensor that is larger than its file costs more than it saves.
            is_large_file = len(lookup.content) >= math.prod(self.settings.shape)
            if not (self.detector or self.is_lightweight or is_large_file):
                result = result._replace(pixels=b"")
            self.cache.put(lookup.cache_key, _serialize_result(result))

    def _extract_tensors(self, lookup: _Lookup, faces: DetectedFaces | None) -> ExtractionResult:
        sha256, content, box, _ = lookup
        shape, resize, crop, _ = self.settings
        boxes: list[Box] = []
        image_size = (0, 0)
        tensors: Sequence[Image.Image | Pixels]
        if faces:
            boxes, image_size = [face.box for face in faces.faces], faces.image_size
            tensors, thumbnails = [face.crop for face in faces.faces], b""
            if self.settings.with_thumbnails:
                with reserve_decoded_image(content, _THUMBNAIL_SOURCE_SIDE) as decoded:
                    thumbnails = create_thumbnails(decoded.image)
        elif box:
            with reserve_decoded_image(content) as decoded:
                boxes, image_size = [clip_box(box, decoded.full_size)], decoded.full_size
                tensors = [resize_image(decoded.image.crop(boxes[0]), shape, resize)]
                thumbnails = self._create_thumbnails(decoded.image)
        else:
            if (
                isinstance(content, np.ndarray)
                and np.atleast_3d(content).shape == shape
                and not crop
            ):
                tensors = [np.atleast_3d(content)]
            else:
                tensors = [load_resized_image(content, shape, resize, crop=crop)]
            thumbnails = self._create_thumbnails(tensors[0])
        pixels = [tensor.tobytes() for tensor in tensors]
        tensor_ids = list(map(compute_tensor_id, pixels))
        qualities = [face.quality for face in faces.faces] if faces else []
        return ExtractionResult(
            sha256, tensor_ids, boxes, image_size, thumbnails, b"".join(pixels), qualities
        )

    def _create_thumbnails(self, image: Image.Image | Pixels) -> bytes:
        return create_thumbnails(image) if self.settings.with_thumbnails else b""


def extract_all(
    extractor: TensorExtractor, jobs: Iterable[ExtractionJob], detector_path: Path | None
) -> Iterator[ExtractionResult | str]:
    """Yield each job's result in order, using every core."""
    if detector_path:
        from serving.engine.networks import Engine
        from serving.runtime.providers import select_device

        return Engine.from_face_models(detector_path, None, select_device("auto")).map(
            extractor, jobs
        )
    # Large tensors cost more to send back from worker processes than the GIL does.
    scheduler = Scheduler(mode="auto" if extractor.is_lightweight else "threads")
    return scheduler.map(extractor, cast(Runner, None), jobs)


def _serialize_result(result: ExtractionResult) -> bytes:
    header = [
        result.tensor_ids,
        result.boxes,
        result.image_size,
        result.qualities,
        len(result.thumbnails),
    ]
    return json.dumps(header).encode() + b"\n" + result.thumbnails + result.pixels


def _deserialize_result(sha256: str, serialized: bytes) -> ExtractionResult:
    header, _, body = serialized.partition(b"\n")
    tensor_ids, boxes, image_size, qualities, offset = json.loads(header)
    boxes, thumbnails, pixels = list(map(tuple, boxes)), body[:offset], body[offset:]
    return ExtractionResult(
        sha256, tensor_ids, boxes, tuple(image_size), thumbnails, pixels, qualities
    )
