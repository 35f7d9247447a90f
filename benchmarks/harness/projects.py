"""The projects whose models the benchmarks run, trained through the real commands."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from benchmarks.harness.inputs import prepare_lfw_dataset
from benchmarks.harness.paths import (
    CATS_AND_DOGS,
    CIFAR,
    DETECTOR,
    EMBEDDER,
    SMALL_RECIPE,
    WORK_DIRECTORY,
)
from benchmarks.harness.processes import run_command
from pipeline.artifacts.dataset import Dataset
from pipeline.paths import DATASET
from serving.common.project import MODEL_FILE, Project

# catsdogs: EfficientNet-B0. small: a CNN for 32 px images. faces: SFace with 106 LFW people.
type ModelName = Literal["catsdogs", "small", "faces", "faces-int8"]

FACE_SETTINGS = (f"faces.detector={DETECTOR}", f"faces.embedder={EMBEDDER}")
FACE_OPTIONS = ("--recipe=faces", *(f"--set={setting}" for setting in FACE_SETTINGS))

_PROJECTS_DIRECTORY = WORK_DIRECTORY / "projects"
_IMAGES_PER_PERSON = 14


def prepare_model(name: ModelName) -> Path:
    """Return the model file, training its project if the file does not exist."""
    model = _PROJECTS_DIRECTORY / name / MODEL_FILE
    if not model.exists():
        train_project(name, _build_init_options(name))
    return model


def train_project(name: str, init_options: Sequence[str]) -> Path:
    """Replace the project called `name`, and run its stages up to the selected model."""
    project = _PROJECTS_DIRECTORY / name
    shutil.rmtree(project, ignore_errors=True)
    run_command("facecli", "init", project, *init_options)
    run_command("dvc", "repro", "select", cwd=project)
    return project


def preprocess_images(project: Project, data: Path, side: int) -> Dataset:
    """Replace `project` with one that holds only the preprocessed dataset."""
    shutil.rmtree(project.root, ignore_errors=True)
    run_command("facecli", "init", project.root, f"--data={data}", f"--set=preprocess.size={side}")
    run_command("facecli", "stage", "preprocess", cwd=project.root)
    return Dataset(project, project.root / DATASET)


def read_metrics(project: Path) -> dict[str, Any]:
    return json.loads((project / "metrics.json").read_text())


def _build_init_options(name: ModelName) -> list[str]:
    if name == "catsdogs":
        return [f"--data={CATS_AND_DOGS}"]
    if name == "small":
        return [f"--data={CIFAR}", f"--recipe={SMALL_RECIPE}"]
    options = [f"--data={prepare_lfw_dataset(_IMAGES_PER_PERSON)}", *FACE_OPTIONS]
    return [*options, "--set=export.int8=true"] if name == "faces-int8" else options
