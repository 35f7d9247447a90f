"""Which images a model has already seen, and so must not be scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pipeline.artifacts.dataset import SUMMARY_FILE, Dataset
from pipeline.datasets.preprocessing.duplicates import group_duplicates
from pipeline.datasets.preprocessing.thumbnails import create_thumbnails
from pipeline.deployment.sample_scoring import ScoredSample
from pipeline.paths import DATASET
from serving.common.project import Project
from serving.predictor import Predictor
from serving.runtime.model_reference import parse_training_reference, to_image_id

type OverlapCheck = Literal["complete", "exact copies only", "not possible"]


def load_project_dataset(project: Project) -> Dataset | None:
    directory = project.root / DATASET
    return Dataset(project, directory) if (directory / SUMMARY_FILE).is_file() else None


@dataclass(frozen=True)
class TrainingImages:
    image_ids: frozenset[str] | None  # None if they cannot be determined
    # As in `TrainingReference`.
    held_out_labels: dict[str, str | None] = field(default_factory=dict)
    held_out_probabilities: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def from_model(cls, predictor: Predictor, dataset: Dataset | None) -> Self:
        if reference := parse_training_reference(predictor.content, predictor.path):
            image_ids = frozenset(reference.seen_image_ids)
            return cls(image_ids, reference.held_out_labels, reference.held_out_probabilities)
        # A file without a reference can still be traced through the dataset that produced it.
        if not dataset or dataset.summary.data_hash != predictor.card.data_hash:
            return cls(None)
        may_be_refitted = predictor.card.faces is not None
        entries = [
            e for e in dataset.entries if e.sha256 and (may_be_refitted or e.split != "test")
        ]
        return cls(frozenset(to_image_id(entry.sha256 or "") for entry in entries))

    def contains(self, sha256: str | None) -> bool:
        return to_image_id(sha256 or "") in (self.image_ids or ())

    def find_duplicates(
        self, samples: Sequence[ScoredSample], dataset: Dataset | None
    ) -> tuple[set[str], OverlapCheck]:
        """Return the SHA-256 of each sample that duplicates a training image in `dataset`."""
        if self.image_ids is None:
            return set(), "not possible"
        entries = [e for e in dataset.entries if self.contains(e.sha256)] if dataset else []
        is_complete = len({entry.sha256 for entry in entries}) >= len(self.image_ids)
        check: OverlapCheck = "complete" if is_complete else "exact copies only"
        entries = [entry for entry in entries if entry.tensor and not entry.skipped]
        # The project has already grouped its own images, with its own settings.
        groups = {entry.sha256: entry.group for entry in dataset.entries} if dataset else {}
        training_groups = {entry.group for entry in entries}
        duplicates = {s.sha256 for s in samples if groups.get(s.sha256, "") in training_groups}
        new_samples = [s for s in samples if s.thumbnails and s.sha256 not in groups]
        if not (dataset and entries and new_samples):
            return duplicates, check
        thumbnails = bytearray()
        for entry in entries:
            thumbnails += create_thumbnails(dataset.shards.read([entry.tensor or ""])[0])
        thumbnails += b"".join(sample.thumbnails for sample in new_samples)
        new_groups = group_duplicates(
            [entry.sha256 or "" for entry in entries] + [s.sha256 for s in new_samples],
            [entry.label or "" for entry in entries] + [s.prediction.label for s in new_samples],
            thumbnails,
            # Aligned crops of one person resemble each other too closely for the looser test.
            include_edited=dataset.summary.faces is None,
        )
        matched_groups = set(new_groups[: len(entries)])
        pairs = zip(new_samples, new_groups[len(entries) :], strict=True)
        return duplicates | {s.sha256 for s, group in pairs if group in matched_groups}, check
