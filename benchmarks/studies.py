"""Run the studies' recipes through the real stages, and rewrite their rows in docs/studies.md.

python -m benchmarks.studies [NAME...] [--data DIRECTORY] [--full]
"""

import argparse
import re
import shutil
import statistics
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlflow

from benchmarks.harness.machine import get_instruction_set
from benchmarks.harness.paths import REPOSITORY, WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import FACE_SETTINGS
from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import SCORED_FILE
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.datasets.preprocessing.splits import SPLITS
from pipeline.evaluation.scoring import evaluate_split
from pipeline.evaluation.selection import SelectionRecord
from pipeline.evaluation.tasks import get_task
from pipeline.params.loading import load_params
from pipeline.paths import EXPORTED, SELECTED, TRAINED
from pipeline.scaffold.recipes import list_recipe_files, load_recipe, read_recipe_header
from serving.common.project import Project
from serving.runtime.nvidia import find_driver

PAGE = REPOSITORY / "docs/studies.md"
PROJECTS_DIRECTORY = WORK_DIRECTORY / "studies"
TRACKING_URI = f"sqlite:///{PROJECTS_DIRECTORY / 'mlflow.db'}"

# The image count of each complete data set. A run with fewer images is marked as a subset.
_IMAGE_COUNTS = {"mnist": 70_000, "cifar10": 60_000, "cifar100": 60_000, "catsdogs": 25_000}
_IMAGE_COUNTS |= {"facescrub": 1_382}  # the rows that list the six people
_MAX_DUPLICATE_FRACTION = 0.01
_AVERAGED_EPOCH_COUNT = 4
TABLE_HEAD = (
    "| Recipe | Published | Faithful | Better | Images | Steps | Training time (CPU time) | CPU |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |\n"
)


@dataclass(frozen=True)
class Study:
    name: str
    data: str  # the directory name that `facecli data get` uses
    steps: int | None = None  # overrides each candidate's step count
    per_class: int | None = None  # the maximum training and test images per class
    recipe: str | None = None  # defaults to `name`
    settings: tuple[str, ...] = ()

    @property
    def recipe_file(self) -> Path:
        return list_recipe_files()[self.recipe or self.name]

    @property
    def candidates(self) -> dict[str, Any]:
        return load_recipe(str(self.recipe_file), [])["models"]

    def build_overrides(self) -> list[str]:
        settings = list(self.settings)
        if self.steps:
            settings += [f"models.{c}.steps={self.steps}" for c in self.candidates]
        if self.per_class:
            settings.append(f"preprocess.max_per_class={self.per_class}")
        return settings


_VOC = "voc2007-trainval"
# In the table's order. A study that starts from another's weights comes after it.
STUDIES = [
    Study("mnist-2conv", "mnist"),
    Study("mnist-fast", "mnist"),
    Study("cifar10-v1", "cifar10", steps=1000),
    Study("cifar10-v2", "cifar10"),
    Study("cifar10-v3", "cifar10", steps=1000),
    Study("cifar10-vgg16", "cifar10", per_class=100),
    Study("cifar10-fast-3", "cifar10", recipe="cifar10-fast", settings=("models.net.epochs=3",)),
    Study("cifar10-fast", "cifar10"),
    Study("cifar10-transfer", "cifar10", per_class=200),
    Study("cifar100", "cifar100", steps=5000),
    Study("cifar100-transfer", "cifar100", per_class=10),
    Study("lfw-64", "lfw", steps=200),
    Study("lfw-32", "lfw"),
    Study("lfw-fast", "lfw"),
    Study("lfw-pretrain", "lfw"),
    Study("lfw-transfer", "lfw"),
    Study("casia-64", "CASIA-WebFace"),
    Study("casia-32", "CASIA-WebFace"),
    Study("casia-to-lfw", "lfw"),
    Study("casia-fast", "CASIA-WebFace"),
    Study("catsdogs", "catsdogs", steps=63),
    Study("catsdogs-transfer", "catsdogs", per_class=1000),
    Study("voc-128", _VOC, steps=250),
    Study("voc-256", _VOC, steps=125),
    Study("voc-transfer", _VOC),
    Study("voc-multilabel", _VOC),
    Study("facescrub-mlp", "facescrub"),
    Study("facescrub-vgg16", "facescrub"),
    Study("facescrub-faces", "facescrub", settings=FACE_SETTINGS),
]


def get_skip_reason(study: Study, data: Path) -> str | None:
    if not (data / study.data).exists():
        return f"{data / study.data} does not exist: see `facecli data get --help`"
    for candidate in study.candidates.values():
        source = candidate.get("backbone")
        if (
            source in list_recipe_files()
            and not (PROJECTS_DIRECTORY / source / "metrics.json").exists()
        ):
            return f"it starts from {source}, which has not been run"
    return None


def run_study(study: Study, data: Path) -> None:
    """Reuse the project if its settings are unchanged, so that an interrupted run resumes."""
    project = PROJECTS_DIRECTORY / study.name
    command = ["facecli", "init", study.name, f"--recipe={study.recipe_file.stem}"]
    command += [f"--data={data / study.data}", *(f"--set={s}" for s in study.build_overrides())]
    signature_file, signature = (
        project.with_suffix(".settings"),
        repr((command, load_recipe(str(study.recipe_file), []))),
    )
    if not (
        project.exists() and signature_file.exists() and signature_file.read_text() == signature
    ):
        shutil.rmtree(project, ignore_errors=True)
        run_command(*command, cwd=PROJECTS_DIRECTORY)
        signature_file.write_text(signature)
    client = mlflow.MlflowClient(TRACKING_URI)
    if not client.get_experiment_by_name(study.name):
        # Outside the project, which the next run may replace.
        client.create_experiment(study.name, (PROJECTS_DIRECTORY / "mlruns" / study.name).as_uri())
    run_command("dvc", "repro", "select", cwd=project, MLFLOW_TRACKING_URI=TRACKING_URI)


def format_result_row(study: Study) -> str:
    with chdir(PROJECTS_DIRECTORY / study.name):
        dataset = Dataset(Project.find())
        records = [TrainingRecord.read(TRAINED / name) for name in load_params().models]
        records = [record for record in records if not record.passed_over]
        scores = [_compute_accuracy(record, dataset) for record in records]
    sizes = [len(dataset.get_entries(split)) for split in SPLITS]
    names = [f"{record.name} " * (len(study.candidates) > 1) for record in records]
    result = ", ".join(f"{name}{score:.2%}" for name, score in zip(names, scores, strict=True))
    is_subset = sum(sizes) < (1 - _MAX_DUPLICATE_FRACTION) * _IMAGE_COUNTS.get(study.data, 0)
    labels = {"validation": not sizes[2], "shortened": study.steps, "subset": is_subset}
    labels["mean average precision"] = dataset.is_multi_label
    if active_labels := [label for label, applies in labels.items() if applies]:
        result += f" ({', '.join(active_labels)})"
    wall_seconds, cpu_seconds = sum(r.seconds for r in records), sum(r.cpu_seconds for r in records)
    split_sizes = " / ".join(f"{size:,}" for size in sizes)
    hardware = "GPU" if (driver := find_driver()) and driver.gpus else get_instruction_set()
    duration = f"{wall_seconds:,.0f} s ({cpu_seconds:,.0f} s)"
    return _format_row(
        study, result, [split_sizes, _format_steps(study, records), duration, hardware]
    )


def _format_row(study: Study, result: str, details: Sequence[str] = ("",) * 4) -> str:
    published = read_recipe_header(study.recipe_file).published
    result_cells = [published, result, ""] if published else ["", "", result]
    return f"| `{study.name}` | {' | '.join([*result_cells, *details])} |"


def _compute_accuracy(record: TrainingRecord, dataset: Dataset) -> float:
    """Score the exported model on the test split, or else average the last validation scores."""
    if not dataset.get_entries("test"):
        last_epochs = record.history[-_AVERAGED_EPOCH_COUNT:]
        return statistics.mean(epoch["validation_accuracy"] for epoch in last_epochs)
    selected = SelectionRecord.read(SELECTED)
    if record.name == selected.verdict.winner:
        return get_task(dataset).compute_score(selected.test)
    model, frozen = EXPORTED / record.name / SCORED_FILE, record.candidate.caches_features
    return get_task(dataset).compute_score(evaluate_split(model, dataset, "test", frozen=frozen))


def _format_steps(study: Study, records: list[TrainingRecord]) -> str:
    step_counts = ", ".join(dict.fromkeys(f"{record.steps:,}" for record in records))
    if not study.steps:
        return step_counts
    planned = next(iter(study.candidates.values()))
    if "steps" in planned:
        return f"{step_counts} of {planned['steps']:,}"
    return f"{step_counts}: {len(records[0].history)} of {planned['epochs']} epochs"


def with_row(page: str, name: str, new_row: str) -> str:
    """Replace the row of the study `name`, and keep the other rows."""
    before, rest = page.split(TABLE_HEAD)
    table, _, after = f"\n{rest}".partition("\n\n")
    rows = {match[1]: match[0] for match in re.finditer(r"^\| `(.+?)` .*", table, re.MULTILINE)}
    rows[name] = new_row
    ordered = "".join(f"{rows.get(s.name) or _format_row(s, 'not run')}\n" for s in STUDIES)
    return f"{before}{TABLE_HEAD}{ordered}\n{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every study")
    parser.add_argument(
        "--data", type=Path, default=WORK_DIRECTORY / "data", help="directory of data sets"
    )
    parser.add_argument("--full", action="store_true", help="use all steps and all images")
    arguments = parser.parse_args()
    valid_names = [study.name for study in STUDIES]
    if unknown := set(arguments.names) - set(valid_names):
        parser.error(f"unknown study {min(unknown)!r}: expected {', '.join(valid_names)}")
    PROJECTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for study in STUDIES:
        if arguments.names and study.name not in arguments.names:
            continue
        if reason := get_skip_reason(study, arguments.data):
            print(f"Skipped {study.name}: {reason}.")
            continue
        configured_study = replace(study, steps=None, per_class=None) if arguments.full else study
        run_study(configured_study, arguments.data.resolve())
        print(new_row := format_result_row(configured_study), flush=True)
        PAGE.write_text(with_row(PAGE.read_text(), study.name, new_row))
    print(f"Compare the runs with: mlflow ui --backend-store-uri {TRACKING_URI}")


if __name__ == "__main__":
    main()
