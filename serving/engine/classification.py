"""The complete path from images to predictions, as a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, repeat
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from serving.common.embedded_image import EmbeddedImage
from serving.common.geometry import Box
from serving.common.predictions import Prediction
from serving.common.vectors import Vectors
from serving.engine.decision import DecisionRule
from serving.engine.image_encoder import ImageEncoder
from serving.engine.inputs import BACKBONE, CLASSIFIER, DETECTOR, HEAD, ImageInput, Runner
from serving.errors import ImageError
from serving.faces.boxes import get_face_size, select_primary_face
from serving.limits import MAX_PIXELS
from serving.media.decoding import ImageSource, Pixels
from serving.runtime.batching import Tensors
from serving.runtime.model_card import ModelCard

if TYPE_CHECKING:
    from serving.engine.face_encoder import FaceEncoder


class ImageResult(NamedTuple):
    predictions: list[Prediction]  # one for the image, or one per face
    similarities: Sequence[float]  # one per face or image
    embeddings: Vectors | None  # one row per face or image, if the backbone runs separately
    image_size: tuple[int, int] | None  # from a face model

    def find_primary_index(self, min_face_size: int) -> int | None:
        """Return the index of the prediction for the image's subject, or None if there is none."""
        if self.image_size is None:
            return 0
        boxes = [p.box for p in self.predictions if p.box and get_face_size(p.box) >= min_face_size]
        if not boxes:
            return None
        primary_box = boxes[select_primary_face(boxes, self.image_size)]
        return [prediction.box for prediction in self.predictions].index(primary_box)


type Outcome = ImageResult | ImageError


@dataclass(frozen=True)
class ClassificationTask:
    """A task from images to their predictions.

    With `is_split`, the backbone and the head run separately, and results include embeddings.
    """

    card: ModelCard
    rule: DecisionRule
    face_encoder: FaceEncoder | None
    max_pixels: int
    is_split: bool

    @classmethod
    def create(
        cls,
        card: ModelCard,
        rule: DecisionRule | None = None,
        *,
        max_pixels: int = MAX_PIXELS,
        is_split: bool = False,
    ) -> Self:
        encoder = None
        if faces := card.faces:
            from serving.engine.face_encoder import FaceEncoder
            from serving.faces.detection import FaceDetector

            detector = FaceDetector(faces.confidence, max_pixels)
            encoder = FaceEncoder(
                detector, faces.detector_sha256, card.body_id, card.shape, card.resize
            )
        rule = rule or DecisionRule.from_card(card)
        return cls(card, rule, encoder, max_pixels, is_split or bool(faces))

    @property
    def encoder(self) -> FaceEncoder | ImageEncoder:
        """The steps before the head. They need a runner with a separate backbone."""
        return self.face_encoder or self._image_encoder

    @property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self.card, self.max_pixels)

    def __call__(self, runner: Runner, inputs: Sequence[ImageInput]) -> list[list[Prediction]]:
        """Like `classify`, with an error prediction for each image that cannot be decoded."""
        return list(map(to_predictions, inputs, self.classify(runner, inputs), strict=True))

    def classify(self, runner: Runner, inputs: Sequence[ImageInput]) -> list[Outcome]:
        batches = batched(inputs, self._image_encoder.batch_size)
        return [outcome for batch in batches for outcome in self._classify_batch(runner, batch)]

    def load_tensors(self, runner: Runner, source: ImageSource) -> list[Pixels]:
        """Return the model's input for the image, or for each face. Raise `ImageError`."""
        if not self.face_encoder:
            return [self._image_encoder.load_tensor(source)]
        detector = self.face_encoder.detector
        (detected,) = detector.detect([source], lambda rows: runner.run(DETECTOR, rows))
        if isinstance(detected, ImageError):
            raise detected
        return [self.face_encoder.resize_crop(face.crop) for face in detected.faces]

    def score(self, runner: Runner, tensors: Tensors) -> tuple[Vectors, Vectors]:
        """Return the probabilities and similarity scores of preprocessed tensors."""
        return self._run_head(runner, self._run_backbone(runner, tensors))

    def classify_embedded(
        self, runner: Runner, names: Sequence[str], images: Sequence[EmbeddedImage | ImageError]
    ) -> list[Outcome]:
        """Apply the head and the decision rule to the results of `encoder`."""
        valid = {i: image for i, image in enumerate(images) if isinstance(image, EmbeddedImage)}
        embeddings = np.array([row for image in valid.values() for row in image.embeddings])
        predictions, similarities = self.decide(
            runner,
            [(names[index], image.boxes) for index, image in valid.items()],
            embeddings,
            [quality for image in valid.values() for quality in image.qualities],
        )
        remaining_predictions = iter(predictions)
        outcomes: list[Outcome] = []
        start = 0
        for image in images:
            if isinstance(image, ImageError):
                outcomes.append(image)
                continue
            rows = slice(start, start + len(image.boxes))
            outcomes.append(
                ImageResult(
                    next(remaining_predictions),
                    similarities[rows],
                    embeddings[rows],
                    image.image_size,
                )
            )
            start = rows.stop
        return outcomes

    def decide(
        self,
        runner: Runner,
        images: Sequence[tuple[str, Sequence[Box | None]]],
        rows: Tensors,
        qualities: Sequence[float],
    ) -> tuple[list[list[Prediction]], list[float]]:
        """Return the predictions of each (name, boxes) in `images`, and each row's similarity.

        `rows` holds an embedding per box or, unless `is_split`, an input tensor.
        """
        probabilities, similarities = self._run_head(runner, rows)
        scores = similarities.tolist()
        return self.rule.apply(images, probabilities, scores, qualities), scores

    def _classify_batch(self, runner: Runner, inputs: Sequence[ImageInput]) -> list[Outcome]:
        if self.is_split:
            names = [image.name for image in inputs]
            return self.classify_embedded(runner, names, self.encoder(runner, inputs))
        loaded = self._image_encoder.load_batch(inputs)
        valid = {i: tensor for i, tensor in enumerate(loaded) if not isinstance(tensor, ImageError)}
        images = [(inputs[index].name, (None,)) for index in valid]
        predictions, scores = self.decide(runner, images, list(valid.values()), [1.0] * len(valid))
        results = map(ImageResult, predictions, zip(scores), repeat(None), repeat(None))
        return [tensor if isinstance(tensor, ImageError) else next(results) for tensor in loaded]

    def _run_backbone(self, runner: Runner, tensors: Tensors) -> Tensors:
        """Return the input of `_run_head`: unless the model is split, the tensors themselves."""
        return runner.run(BACKBONE, tensors)[0] if self.is_split and len(tensors) else tensors

    def _run_head(self, runner: Runner, rows: Tensors) -> tuple[Vectors, Vectors]:
        if not len(rows):
            return np.empty((0, len(self.card.labels)), np.float32), np.empty(0, np.float32)
        probabilities, similarities = runner.run(HEAD if self.is_split else CLASSIFIER, rows)
        return probabilities, similarities


def to_predictions(image: ImageInput, outcome: Outcome) -> list[Prediction]:
    if isinstance(outcome, ImageError):
        return [Prediction(image.name, "error", error=str(outcome))]
    return outcome.predictions
