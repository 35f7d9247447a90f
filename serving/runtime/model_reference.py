"""What a model file records about its training data, for `evaluate`, `promote` and `drift`.

It is a second metadata entry, so that the model card stays small. It holds no image.
"""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from serving.errors import UserError
from serving.runtime.model_card import parse_metadata

REFERENCE_KEY = "facecli_reference"
PROBABILITY_DTYPE = "<f2"
_IMAGE_ID_LENGTH = 16


def to_image_id(sha256: str) -> str:
    """Return the 64-bit prefix of a file's SHA-256, which identifies it in a reference."""
    return sha256[:_IMAGE_ID_LENGTH]


class DriftReference(BaseModel):
    """A sample of held-out images, as the model saw them."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    sketches: bytes  # little-endian float16, one row per image
    classes: list[int]  # the predicted label's index, or -1 for unknown
    confidences: list[float]


class TrainingReference(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    # The images that the model was trained, calibrated or refitted on.
    seen_image_ids: list[str]
    # For a refitted model, the test images' labels as predicted before the refit.
    held_out_labels: dict[str, str | None] = {}
    # Likewise, a multi-label model's probabilities, as one PROBABILITY_DTYPE per label.
    held_out_probabilities: dict[str, bytes] = {}
    drift: DriftReference | None = None


def parse_training_reference(content: bytes, path: Path) -> TrainingReference | None:
    """Return the reference in the ONNX file `content`, or None if it was exported without one."""
    text = parse_metadata(content, path).get(REFERENCE_KEY.encode())
    try:
        return TrainingReference.model_validate_json(text) if text else None
    except ValidationError as error:
        raise UserError(f"{path}: corrupt {REFERENCE_KEY!r} metadata: export it again") from error
