"""The export stage's outputs for one candidate: a record, and the model files next to it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.scores import SplitPredictions
from pipeline.artifacts.training_record import StageRecord, TrainingRecord

# The model that is evaluated. A candidate with `refit` ships REFITTED_FILE instead.
SCORED_FILE = "model.onnx"
REFITTED_FILE = "refitted.onnx"
_HIDDEN_UNITS_FILE = "hidden_units.npz"


class LayerSummary(NamedTuple):
    """Stored as a JSON array, so the field order is part of the format."""

    name: str
    output_shape: tuple[int, ...]
    parameter_count: int | None  # None for an ONNX embedder
    trainable_count: int


class HiddenUnit(NamedTuple):
    label: str
    unit_index: int
    weights: NDArray[np.float32]  # [height, width]


class ExportRecord(StageRecord):
    """The field names are the stored JSON keys."""

    trained: TrainingRecord
    body_id: str = ""
    layers: tuple[LayerSummary, ...] = ()
    multiply_adds: int = 0
    file_bytes: int = 0
    latency_ms: float = 0  # one image on one CPU thread, without decoding
    parity_gap: float = 0  # the maximum absolute error against the reference
    temperature: float = 1
    unknown_threshold: float | None = None
    confidence_threshold: float | None = None  # if export.target_precision is set
    int8: str | None = None  # "kept: ..." or "dropped: ...", if export.int8 is set
    refitted_on: int | None = None  # the number of images in the refit
    validation: SplitPredictions | None = None  # None if screening skipped the candidate
    # Out-of-fold predictions of a logistic head on training and validation images, calibrated.
    cross_validation: SplitPredictions | None = None

    @property
    def name(self) -> str:
        return self.trained.name

    @property
    def shipped_file(self) -> str:
        return REFITTED_FILE if self.refitted_on else SCORED_FILE


def write_hidden_units(directory: Path, units: list[HiddenUnit]) -> None:
    if units:
        np.savez(directory / _HIDDEN_UNITS_FILE, *zip(*units, strict=True))


def read_hidden_units(directory: Path) -> list[HiddenUnit]:
    if not (directory / _HIDDEN_UNITS_FILE).exists():
        return []
    with np.load(directory / _HIDDEN_UNITS_FILE) as columns:
        return [HiddenUnit(*row) for row in zip(*columns.values(), strict=True)]
