"""The face steps as a task: detect, align and embed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from serving.common.embedded_image import EmbeddedImage
from serving.common.files import compute_cache_key
from serving.common.geometry import Box
from serving.engine.inputs import BACKBONE, DETECTOR, ImageInput, Runner
from serving.errors import ImageError, strip_traceback
from serving.faces.alignment import CROP_SHAPE
from serving.faces.detection import DETECTION_VERSION, DetectedFaces, FaceDetector
from serving.media.decoding import ImageSource, Pixels, get_decoder_version
from serving.media.resizing import ResizeRule, resize_to_tensor

_MAX_PENDING_CROPS = 64


@dataclass(slots=True)
class EmbeddedFaces(EmbeddedImage):
    """The index stores only the fields of `EmbeddedImage`."""

    image_size: tuple[int, int]
    boxes: list[Box]


@dataclass(frozen=True)
class FaceEncoder:
    """A task from images to their faces' boxes and embeddings."""

    detector: FaceDetector
    detector_sha256: str
    body_id: str
    shape: tuple[int, int, int] = CROP_SHAPE  # of the backbone's input
    resize: ResizeRule = "stretch"

    def __call__(
        self, runner: Runner, inputs: Sequence[ImageInput]
    ) -> list[EmbeddedFaces | ImageError]:
        errors: dict[int, ImageError] = {}

        def get_sources() -> Iterator[ImageSource]:
            for index, image in enumerate(inputs):
                try:
                    yield image.get_source()
                except ImageError as error:
                    errors[index] = strip_traceback(error)

        results = iter(list(self._encode_images(runner, get_sources())))
        return [errors.get(index) or next(results) for index in range(len(inputs))]

    def compute_key(self) -> str:
        """Return a hash of everything but the image that determines the result."""
        versions = DETECTION_VERSION, get_decoder_version()
        detector = self.detector_sha256, self.detector.confidence
        resize = None if self.shape == CROP_SHAPE else (self.shape, self.resize)
        return compute_cache_key(versions, detector, self.body_id, resize)

    def resize_crop(self, crop: Pixels) -> Pixels:
        if crop.shape == self.shape:
            return crop
        return resize_to_tensor(Image.fromarray(crop), self.shape, self.resize)

    def _encode_images(
        self, runner: Runner, sources: Iterator[ImageSource]
    ) -> Iterator[EmbeddedFaces | ImageError]:
        pending: list[DetectedFaces | ImageError] = []
        crops: list[Pixels] = []
        for detected in self.detector.detect(sources, partial(runner.run, DETECTOR)):
            pending.append(detected)
            if isinstance(detected, DetectedFaces):
                crops += [self.resize_crop(face.crop) for face in detected.faces]
            if len(crops) >= _MAX_PENDING_CROPS:
                yield from _embed_crops(runner, pending, crops)
                pending, crops = [], []
        yield from _embed_crops(runner, pending, crops)


def _embed_crops(
    runner: Runner, images: Sequence[DetectedFaces | ImageError], crops: Sequence[Pixels]
) -> Iterator[EmbeddedFaces | ImageError]:
    embeddings = runner.run(BACKBONE, crops)[0] if crops else np.empty((0, 0), np.float32)
    for image in images:
        if isinstance(image, ImageError):
            yield image
        else:
            count = len(image.faces)
            rows = embeddings[:count] if count else np.empty((0, 0), np.float32)
            yield EmbeddedFaces(
                image.image_size,
                [face.box for face in image.faces],
                rows,
                [face.quality for face in image.faces],
                [face.roll for face in image.faces],
            )
            embeddings = embeddings[count:]
