"""The output of the preprocess stage: a summary, a manifest and shards."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pipeline.artifacts.labels import LabelMatrix, compute_strata, encode_labels
from pipeline.artifacts.shards import Shards
from pipeline.paths import DATASET
from serving.common.files import compute_cache_key, compute_file_sha256
from serving.common.geometry import Box
from serving.common.project import Project
from serving.errors import UserError
from serving.media.resizing import Crop, ResizeRule
from serving.runtime.model_card import FaceSettings

SUMMARY_FILE = "dataset.json"
MANIFEST_FILE = "manifest.jsonl"
SHARDS_DIRECTORY = "shards"
EMBEDDER_FILE = "embedder.onnx"

Split = Literal["train", "validation", "test"]
# A class index per image or, in a multi-label dataset, a LabelMatrix.
type Targets = NDArray[np.int64] | LabelMatrix


@dataclass(slots=True)
class ManifestEntry:
    """One line of the manifest."""

    path: str
    label: str | None = None  # in a multi-label dataset, `format_labels(labels)`
    sha256: str | None = None
    split: Split | None = None
    skipped: str | None = None  # the reason
    group: str | None = None  # shared by exact and near duplicates
    box: Box | None = None
    # The id of the model's input. None for a held-out image with no face, scored as an error.
    tensor: str | None = None
    # The id of the face that was selected using the label. Never used for scoring.
    labelled_tensor: str | None = None
    labels: tuple[str, ...] | None = None  # None in a single-label dataset
    ignored_labels: tuple[str, ...] = ()  # neither present nor absent

    def __post_init__(self) -> None:
        self.box = self.box and (self.box[0], self.box[1], self.box[2], self.box[3])  # from a list
        if self.labels is not None:
            self.labels, self.ignored_labels = tuple(self.labels), tuple(self.ignored_labels)

    @property
    def label_names(self) -> tuple[str, ...]:
        if self.labels is not None:
            return self.labels
        return (self.label,) if self.label else ()


class DatasetSummary(BaseModel):
    labels: list[str]
    multi_label: bool = False
    resize: ResizeRule
    crop: Crop | None = None
    faces: FaceSettings | None
    min_unknown_threshold: float | None = None  # `faces.min_unknown_threshold`, for the exporter
    data_hash: str
    notes: list[str]


@dataclass(frozen=True)
class Examples:
    """Entries that have a tensor, with their classes as indices into the dataset's labels."""

    entries: Sequence[ManifestEntry]
    tensors: Sequence[str]
    classes: NDArray[np.int64]  # with a `label_matrix`, only strata for sampling
    label_matrix: LabelMatrix | None = None

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def targets(self) -> Targets:
        return self.classes if self.label_matrix is None else self.label_matrix

    @property
    def group_ids(self) -> list[str]:
        """One id per example, shared by duplicates."""
        return [entry.group or entry.path for entry in self.entries]

    def take(self, indices: NDArray[np.int64]) -> Examples:
        entries = [self.entries[i] for i in indices]
        tensors = [self.tensors[i] for i in indices]
        matrix = None if self.label_matrix is None else self.label_matrix[indices]
        return Examples(entries, tensors, self.classes[indices], matrix)

    def sample_balanced(self, count: int, seed: int = 0) -> Examples:
        """Return up to `count` class-balanced examples, mostly stable when images are added."""
        order = sorted(range(len(self)), key=lambda i: compute_cache_key(seed, self.tensors[i]))
        class_counts: dict[int, int] = {}
        ranks = {}
        for i in order:
            ranks[i] = class_counts[self.classes[i]] = class_counts.get(self.classes[i], 0) + 1
        return self.take(np.array(sorted(order, key=ranks.__getitem__)[:count], np.int64))


class Dataset:
    def __init__(self, project: Project, directory: Path = DATASET) -> None:
        if not (directory / SUMMARY_FILE).is_file():
            raise UserError(
                f"{directory}: missing or incomplete: run `dvc repro preprocess` or `dvc pull`"
            )
        self.project, self.directory = project, directory
        self.summary = DatasetSummary.model_validate_json((directory / SUMMARY_FILE).read_bytes())
        self.labels = self.summary.labels
        self.shards = Shards(directory / SHARDS_DIRECTORY)
        self.id = compute_file_sha256(directory / MANIFEST_FILE)
        with (directory / MANIFEST_FILE).open() as lines:
            self.entries = [ManifestEntry(**json.loads(line)) for line in lines]

    @property
    def is_multi_label(self) -> bool:
        return self.summary.multi_label

    def get_entries(self, split: Split) -> list[ManifestEntry]:
        return [entry for entry in self.entries if entry.split == split and not entry.skipped]

    def count_images(self) -> Counter[tuple[str, Split | None]]:
        """Count the usable images by label and split."""
        usable = (entry for entry in self.entries if not entry.skipped)
        return Counter((label, entry.split) for entry in usable for label in entry.label_names)

    def get_examples(self, split: Split) -> Examples:
        return self._build_examples([(e, e.tensor) for e in self.get_entries(split) if e.tensor])

    def get_non_test_examples(self) -> Examples:
        """Return the training examples, followed by the validation examples."""
        entries = (*self.get_entries("train"), *self.get_entries("validation"))
        return self._build_examples([(entry, entry.tensor) for entry in entries if entry.tensor])

    def get_all_examples(self) -> Examples:
        """Return all splits, for the refit that follows scoring."""
        usable = (entry for entry in self.entries if not entry.skipped)
        return self._build_examples([(e, e.labelled_tensor) for e in usable if e.labelled_tensor])

    def get_audit_examples(self) -> Examples:
        """Return all splits. A held-out image with no matching face uses its scored face."""
        usable = (entry for entry in self.entries if not entry.skipped)
        return self._build_examples(
            [(e, t) for e in usable if (t := e.labelled_tensor or e.tensor)]
        )

    def _build_examples(self, pairs: list[tuple[ManifestEntry, str]]) -> Examples:
        entries, tensors = [entry for entry, _ in pairs], [tensor for _, tensor in pairs]
        if self.is_multi_label:
            rows = [(entry.label_names, entry.ignored_labels) for entry in entries]
            matrix = encode_labels(self.labels, rows)
            return Examples(entries, tensors, compute_strata(matrix), matrix)
        index: dict[str | None, int] = {label: i for i, label in enumerate(self.labels)}
        return Examples(entries, tensors, np.array([index[e.label] for e in entries], np.int64))


def write_dataset(
    directory: Path, summary: DatasetSummary, entries: Sequence[ManifestEntry]
) -> None:
    keys = [field.name for field in fields(ManifestEntry)]  # asdict is five times slower
    if not summary.multi_label:  # Sweep and checkpoint ids depend on the manifest's hash.
        keys = [key for key in keys if key not in ("labels", "ignored_labels")]
    with (directory / MANIFEST_FILE).open("w") as lines:
        lines.writelines(json.dumps({key: getattr(e, key) for key in keys}) + "\n" for e in entries)
    (directory / SUMMARY_FILE).write_text(summary.model_dump_json(indent=2), encoding="utf-8")
