"""The metadata of an exported model file: its schema and its reader."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from serving.errors import UserError
from serving.media.resizing import Crop, ResizeRule

# A file has the lowest version that describes it, so that older releases still read it.
FORMAT_VERSION = 1
MULTI_LABEL_FORMAT_VERSION = 2
_MAX_FORMAT_VERSION = MULTI_LABEL_FORMAT_VERSION
METADATA_KEY = "facecli"
DETECTOR_FILE = "detector.onnx"

INPUT = "images"
PROBABILITIES = "probabilities"
SIMILARITY = "familiarity"
# The tensor at which the backbone ends and the head begins.
EMBEDDING = "embedding"

# Field numbers of ModelProto in onnx.proto.
_GRAPH_FIELD = 7
_METADATA_FIELD = 14
# The only wire types that ModelProto and its metadata entries use.
_VARINT, _LENGTH_DELIMITED = 0, 2
_MAX_VARINT_BYTES = 10


class FaceSettings(BaseModel):
    """The detector settings with which a face model was trained."""

    model_config = ConfigDict(frozen=True)

    detector_sha256: str
    confidence: float
    min_size: int


class ModelCard(BaseModel):
    """The preprocessing, labels and provenance of a model file."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    labels: list[str] = Field(min_length=1)
    height: int
    width: int
    channels: Literal[1, 3]
    resize: ResizeRule
    crop: Crop | None = None
    unknown_threshold: float | None
    confidence_threshold: float | None = None  # fitted for `export.target_precision`
    # For a multi-label model: the minimum probability at which each of `labels` is accepted.
    label_thresholds: list[float] | None = None
    faces: FaceSettings | None = None
    # Equal for files that compute equal embeddings, so cached embeddings survive retraining.
    body_id: str
    multiply_adds: int
    candidate: str
    run_id: str
    data_hash: str
    git_commit: str | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def is_multi_label(self) -> bool:
        return self.label_thresholds is not None

    @model_validator(mode="after")
    def _validate_label_thresholds(self) -> Self:
        if self.label_thresholds is not None and len(self.label_thresholds) != len(self.labels):
            raise ValueError(
                f"label_thresholds has {len(self.label_thresholds)} values, "
                f"expected {len(self.labels)}"
            )
        return self


def parse_metadata(content: bytes, path: Path) -> dict[bytes, bytes]:
    """Return the metadata in `content`, the bytes of the ONNX file at `path`.

    It parses only the top-level fields, so it needs neither the onnx package nor a session.
    """
    try:
        fields = list(_parse_fields(memoryview(content)))
        entries = (dict(_parse_fields(data)) for n, data in fields if n == _METADATA_FIELD)
        metadata = {bytes(entry.get(1, b"")): bytes(entry.get(2, b"")) for entry in entries}
    except ValueError:
        fields = []
    if all(number != _GRAPH_FIELD for number, _ in fields):
        raise UserError(f"{path}: not an ONNX file, or truncated")
    return metadata


def parse_model_card(content: bytes, path: Path) -> ModelCard:
    metadata = parse_metadata(content, path)
    if METADATA_KEY.encode() not in metadata:
        raise UserError(f"{path}: no {METADATA_KEY!r} metadata: not exported by facecli")
    try:
        values = json.loads(metadata[METADATA_KEY.encode()])
        if values["format_version"] > _MAX_FORMAT_VERSION:
            raise UserError(
                f"{path}: format version {values['format_version']} exceeds the supported "
                f"version {_MAX_FORMAT_VERSION}: upgrade facecli"
            )
        return ModelCard.model_validate(values)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: corrupt model metadata: export or download it again") from error


def _parse_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the length-delimited fields as views. protobuf's parser would copy the weights."""
    while message:
        tag, message = _read_varint(message)
        value, message = _read_varint(message)
        number, wire_type = divmod(tag, 8)
        if number and wire_type == _LENGTH_DELIMITED and value <= len(message):
            yield number, message[:value]
            message = message[value:]
        elif not number or wire_type != _VARINT:
            raise ValueError(f"field {number} is truncated, or has wire type {wire_type}")


def _read_varint(data: memoryview) -> tuple[int, memoryview]:
    """Return the integer at the start of `data`, and the remaining bytes."""
    value = 0
    for index, byte in enumerate(data[:_MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, data[index + 1 :]
    raise ValueError("unterminated varint")


def read_model_card(path: Path) -> ModelCard:
    """Read the card without creating a session, so the model need not be runnable here."""
    return parse_model_card(path.read_bytes(), path)
