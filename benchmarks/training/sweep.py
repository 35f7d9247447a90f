"""A 27-trial sweep of a head, compared with one training run. Both start with no cached features.

The grid is the FaceScrub study's. EfficientNet-B0 is much cheaper than that study's VGG16, so the
trials make up a larger fraction of the time.
"""

import json
import shutil
from functools import partial
from pathlib import Path

from benchmarks.harness.paths import CATS_AND_DOGS, WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.results import Comparison, RunSettings

_RECIPE = {
    "models": {
        "head": {"backbone": "efficientnet_b0", "layers": [{"dense": 512}], "patience": 8},
    },
    "sweep": {
        "space": {
            "hidden_dropout": [0, 0.25, 0.5],
            "hidden_layers": [1, 2, 3],
            "hidden_width": [32, 128, 512],
        }
    },
}


def measure_sweep(settings: RunSettings) -> list[Comparison]:
    time_command = partial(_time_without_cache, _prepare_project())
    seconds = settings.measure_interleaved(
        {
            "sweep": partial(time_command, "sweep", "--fresh"),
            "train": partial(time_command, "stage", "train", "head"),
        }
    )
    job, note = "27-trial head sweep, 800 images", "EfficientNet-B0; empty feature cache"
    return [Comparison(job, "one training run", *seconds.values(), "s", 1 / 3, note)]


def _prepare_project() -> Path:
    """Preprocess the images and convert the backbone, so that neither is timed."""
    project = WORK_DIRECTORY / "projects/sweep"
    if not (project / "build/trained/head/record.json").exists():
        shutil.rmtree(project, ignore_errors=True)
        project.parent.mkdir(parents=True, exist_ok=True)
        (recipe := project.with_suffix(".yaml")).write_text(json.dumps(_RECIPE))
        run_command("facecli", "init", project, f"--data={CATS_AND_DOGS}", f"--recipe={recipe}")
        run_command("dvc", "repro", "train@head", cwd=project)
    return project


def _time_without_cache(project: Path, *arguments: str) -> float:
    shutil.rmtree(project / ".facecli/cache")
    return run_command("facecli", *arguments, cwd=project).seconds
