"""A model's predictions on one split, as stage records store them."""

import base64
import io
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PlainSerializer, PlainValidator


def _encode_array(array: np.ndarray) -> str:
    np.save(buffer := io.BytesIO(), array)
    return base64.b64encode(buffer.getvalue()).decode()


def _decode_array(value: str | np.ndarray) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(value))) if isinstance(value, str) else value


# Stored as a base64 .npy file, which takes a fraction of the memory of nested JSON lists.
_Array = Annotated[
    np.ndarray[Any, Any], PlainValidator(_decode_array), PlainSerializer(_encode_array)
]


class ScoredPrediction(NamedTuple):
    """Stored as a JSON array, so the field order is part of the format."""

    path: str
    label: str
    predicted_label: str | None  # None if no face was detected
    confidence: float
    is_unknown: bool
    similarity_score: float | None = None

    @property
    def is_correct(self) -> bool:
        """Whether the top-1 label is the true label, regardless of the unknown threshold."""
        return self.predicted_label == self.label


class LabelOutputs(BaseModel):
    """A multi-label model's outputs, with one row per image and one column per label."""

    labels: list[str]
    thresholds: list[float]
    probabilities: _Array
    targets: _Array  # a LabelMatrix


class SplitPredictions(BaseModel):
    """One prediction per image, in manifest order. The field names are the stored JSON keys."""

    answers: list[ScoredPrediction]
    unknown_threshold: float | None = None
    label_outputs: LabelOutputs | None = None

    @property
    def is_multi_label(self) -> bool:
        return self.label_outputs is not None

    @property
    def top_labels(self) -> list[tuple[str | None, float]]:
        """Each image's most probable label, and its probability."""
        if not (outputs := self.label_outputs):
            return [(answer.predicted_label, answer.confidence) for answer in self.answers]
        return [
            (outputs.labels[row.argmax()], round(float(row.max()), 4))
            for row in outputs.probabilities
        ]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return np.array([prediction.is_correct for prediction in self.answers], bool)

    @property
    def confidence(self) -> NDArray[np.float32]:
        return np.array([prediction.confidence for prediction in self.answers], np.float32)
