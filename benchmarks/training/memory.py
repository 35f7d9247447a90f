"""Peak memory of the train stage on 100,000 images in 1,230 classes, with the CASIA networks.

The images are noise and the runs are short, because memory depends on neither.
"""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.harness.paths import WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from pipeline.artifacts.dataset import (
    SHARDS_DIRECTORY,
    DatasetSummary,
    ManifestEntry,
    write_dataset,
)
from pipeline.artifacts.shards import PreviousShards, compute_tensor_id, open_shard_writer
from pipeline.params.loading import validate_params
from pipeline.params.writing import render_params
from pipeline.paths import DATASET, PARAMS
from pipeline.scaffold.recipes import load_recipe

_IMAGE_COUNT, _CLASS_COUNT, _STEP_COUNT = 100_000, 1_230, 30
_VALIDATION_STRIDE = 97


def write_noise_dataset(directory: Path, shape: tuple[int, int, int]) -> None:
    rng, entries = np.random.default_rng(0), []
    previous_shards = PreviousShards(directory / SHARDS_DIRECTORY, shape, workers=1)
    with open_shard_writer(directory / SHARDS_DIRECTORY, shape, previous_shards) as shards:
        for index in range(_IMAGE_COUNT):
            pixels = rng.integers(0, 256, shape, np.uint8).tobytes()
            shards.add(tensor := compute_tensor_id(pixels), pixels)
            split = "train" if index % _VALIDATION_STRIDE else "validation"
            label = f"{index % _CLASS_COUNT:04}"
            entries.append(
                ManifestEntry(f"{label}/{index}.jpg", label, tensor, split, tensor=tensor)
            )
    labels = sorted({entry.label for entry in entries})
    summary = DatasetSummary(
        labels=labels, resize="stretch", faces=None, data_hash="noise", notes=[]
    )
    write_dataset(directory, summary, entries)


def main() -> None:
    project = WORK_DIRECTORY / "training_memory"
    for recipe in ("casia-32", "casia-64"):
        shutil.rmtree(project, ignore_errors=True)
        params = validate_params(load_recipe(recipe, [f"models.net.steps={_STEP_COUNT}"]), recipe)
        write_noise_dataset(project / DATASET, params.preprocess.shape)
        (project / PARAMS).write_text(render_params(params))
        peak_mb = run_command(
            "facecli", "stage", "train", "net", cwd=project, DVC_ROOT=str(project)
        ).peak_mb
        print(f"{recipe}: {peak_mb:,.0f} MB")
    shutil.rmtree(project)


if __name__ == "__main__":
    main()
