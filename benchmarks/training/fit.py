"""Training from scratch, compared with Keras `model.fit` on the same network and images.

Each sample is a new process. Both sides validate after every epoch, and both exclude the first
epoch, which includes tracing. Run as a script with a candidate's JSON, it prints facecli's rate.
"""

import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.harness.paths import CIFAR, SMALL_RECIPE, WORK_DIRECTORY
from benchmarks.harness.processes import run_module
from benchmarks.harness.projects import preprocess_images
from benchmarks.harness.results import Comparison, RunSettings
from pipeline.artifacts.dataset import Dataset
from pipeline.params.candidate import Candidate
from pipeline.scaffold.recipes import load_recipe
from serving.common.project import Project

_PROJECT = Project(WORK_DIRECTORY / "projects/fit")
_ARRAYS_FILE = _PROJECT.root / "arrays.npz"
# Each network's recipe, and an epoch count that takes a few seconds.
_NETWORKS = {"small CNN with BatchNorm": (str(SMALL_RECIPE), 7), "cifar10-v3": ("cifar10-v3", 2)}
_TARGET = 2


def measure_training(settings: RunSettings) -> list[Comparison]:
    dataset, arrays = preprocess_images(_PROJECT, CIFAR, 32), {}
    for split in ("train", "validation"):
        examples = dataset.get_examples(split)
        arrays[split] = dataset.shards.read(examples.tensors)
        arrays[f"{split}_classes"] = examples.classes
    np.savez(_ARRAYS_FILE, **arrays)
    return [row for name in _NETWORKS for row in _compare_with_keras(name, settings)]


def _compare_with_keras(network: str, settings: RunSettings) -> list[Comparison]:
    from pipeline.training.devices import select_training_precision

    recipe, epoch_count = _NETWORKS[network]
    (params,) = load_recipe(recipe, [])["models"].values()
    params |= {"epochs": settings.select_size(epoch_count, 2), "steps": None}

    def measure_rate(module: str, *arguments: Path, precision: str = "auto") -> float:
        candidate = Candidate(**params, precision=precision).model_dump_json()
        return run_module(
            f"training.{module}", *arguments, candidate, cwd=_PROJECT.root
        ).last_number

    default_precision = select_training_precision(Candidate(**params))
    runners = {p: partial(measure_rate, "fit", precision=p) for p in (default_precision, "float32")}
    rates = settings.measure_interleaved(
        runners | {"keras": partial(measure_rate, "keras_fit_peer", _ARRAYS_FILE)}
    )
    return [
        Comparison(
            f"train {network}, 32 px, {precision}",
            f"Keras {version('keras')} `fit`",
            rates[precision],
            rates["keras"],
            "images/s",
            _TARGET if precision == default_precision else None,
        )
        for precision in runners
    ]


def main() -> None:
    from pipeline.training.fitting import fit_candidate

    candidate, dataset = Candidate.model_validate_json(sys.argv[1]), Dataset(_PROJECT)
    epoch_end_times = []
    fit_candidate(candidate, dataset, lambda *_: epoch_end_times.append(time.time()))
    image_count = len(dataset.get_examples("train")) * (len(epoch_end_times) - 1)
    print(image_count / (epoch_end_times[-1] - epoch_end_times[0]))


if __name__ == "__main__":
    main()
