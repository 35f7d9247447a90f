"""What `forget` will remove. It is stored until the last step ends, so that a rerun resumes."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from pipeline.datasets.editing import read_editable_samples
from pipeline.datasets.samples import is_multi_label
from pipeline.datasets.subset import resolve_class_names
from pipeline.erasure.appearances import find_appearances, find_predicted_appearances
from pipeline.erasure.data_files import find_companion_files, find_copies, has_label
from pipeline.erasure.mentions import NameMatcher
from pipeline.erasure.mlflow_store import list_stored_models
from pipeline.params.schema import Params
from pipeline.paths import DATA
from serving.common.files import compute_file_sha256, write_atomically
from serving.common.project import MODEL_FILE, Project
from serving.errors import UserError
from serving.runtime.model_card import read_model_card

JOURNAL_DIRECTORY = "erasure"


class ErasurePlan(BaseModel):
    """Paths are relative to data/."""

    label: str
    is_multi_label: bool
    remaining_labels: list[str]
    labelled_paths: list[str]
    other_image_paths: list[str]  # copies, and images with other labels that show the person
    companion_paths: list[str]
    sha256s: list[str]
    completed_steps: list[str] = []

    @property
    def paths(self) -> set[str]:
        return {*self.labelled_paths, *self.other_image_paths, *self.companion_paths}

    @property
    def matcher(self) -> NameMatcher:
        return NameMatcher(self.label, self.remaining_labels)

    def is_for(self, name: str) -> bool:
        with suppress(UserError):
            labels = {self.label, *self.remaining_labels}
            return resolve_class_names([name], labels) == [self.label]
        return False

    @classmethod
    def read_journal(cls, project: Project) -> Self | None:
        path = _get_journal_path(project)
        return cls.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_journal(self, project: Project) -> None:
        with write_atomically(_get_journal_path(project)) as temporary_path:
            temporary_path.write_text(self.model_dump_json(), encoding="utf-8")


def create_plan(project: Project, params: Params, name: str) -> ErasurePlan:
    """Read the project, and change nothing. `name` may already have been deleted from data/."""
    root = project.root / DATA
    samples = read_editable_samples(root, params.preprocess)
    labels = {label for sample in samples for label in sample.label_names}
    label, model_path = _resolve_label(project, name, labels)
    # A table can list a file outside data/, which is not the project's to delete.
    existing = [s for s in samples if (root / s.path).is_file() and _is_inside(Path(s.path))]
    labelled = {sample.path for sample in existing if has_label(sample, label)}
    others = find_copies(root, labelled)
    if params.faces.enabled and labelled:
        others |= find_appearances(project, existing, label) - labelled
    elif params.faces.enabled and model_path:
        others |= find_predicted_appearances(model_path, existing, label)
    images = labelled | others
    kept = [sample for sample in existing if sample.label and sample.path not in images]
    companions = find_companion_files(root, images, label, [sample.path for sample in kept])
    return ErasurePlan(
        label=label,
        is_multi_label=is_multi_label(samples),
        remaining_labels=sorted({name for sample in kept for name in sample.label_names}),
        labelled_paths=sorted(labelled),
        other_image_paths=sorted(others),
        companion_paths=sorted(companions),
        sha256s=[compute_file_sha256(root / path) for path in sorted(images)],
    )


def _resolve_label(project: Project, name: str, data_labels: set[str]) -> tuple[str, Path | None]:
    """Return the label and, if data/ no longer has it, a stored model that does."""
    try:
        return resolve_class_names([name], data_labels, "LABEL")[0], None
    except UserError:
        paths = (*list_stored_models(project), project.root / MODEL_FILE)
        models = {label: p for p in paths if p.is_file() for label in read_model_card(p).labels}
        (label,) = resolve_class_names([name], data_labels | models.keys(), "LABEL")
        return label, models[label]


def _is_inside(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts


def _get_journal_path(project: Project) -> Path:
    return project.get_state_directory(JOURNAL_DIRECTORY) / "plan.json"
