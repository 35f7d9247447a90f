"""Projects for the preprocess benchmarks. All files are distinct, so no cache can serve one."""

import shutil
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness.inputs import cache_directory, prepare_large_images, prepare_random_crops
from benchmarks.harness.paths import CATS_AND_DOGS, WORK_DIRECTORY

TINY_CLASS_COUNT = 1230
# `repro-second` adds this many images to the same set of crops.
ADDED_IMAGE_COUNT = 10


@cache_directory("preprocess-large")
def prepare_large_project(project: Path, count: int) -> None:
    """Pad each JPEG after its end marker, which changes its hash but not its pixels."""
    sources = cycle(sorted(prepare_large_images(min(count, 48)).iterdir()))
    for index, source in enumerate(islice(sources, count)):
        path = _create_label_directory(project, index % 2) / f"{index}.jpg"
        path.write_bytes(source.read_bytes() + bytes(index))
    _write_project_files(project, 224)


@cache_directory("preprocess-tiny")
def prepare_tiny_project(project: Path, count: int) -> None:
    """Write random 32 px patches of real images."""
    rng, paths = np.random.default_rng(0), sorted(CATS_AND_DOGS.iterdir())
    sources = [Image.open(path).convert("RGB").resize((96, 96)) for path in paths]
    class_count = min(TINY_CLASS_COUNT, count // 20)
    for index, source in enumerate(islice(cycle(sources), count)):
        left, top = rng.integers(0, 64, 2).tolist()
        patch = source.crop((left, top, left + 32, top + 32))
        patch.save(_create_label_directory(project, index % class_count) / f"{index}.png")
    _write_project_files(project, 32)


def create_small_project(count: int) -> Path:
    """Recreate the project on every call, because the benchmark adds images to it."""
    project = WORK_DIRECTORY / "projects/preprocess-small"
    shutil.rmtree(project, ignore_errors=True)
    for source in sorted(prepare_random_crops(count + ADDED_IMAGE_COUNT).glob("*/*"))[:count]:
        shutil.copyfile(source, _create_label_directory(project, source.parent.name) / source.name)
    _write_project_files(project, 224)
    return project


def remove_outputs(project: Path) -> None:
    for name in ("build", ".facecli"):
        shutil.rmtree(project / name, ignore_errors=True)
    (project / "splits.json").unlink(missing_ok=True)


def _write_project_files(project: Path, side: int) -> None:
    (project / "data.dvc").write_text("outs: [{path: data}]\n")
    (project / "dvc.yaml").touch()  # marks the project root, which holds the cache
    (project / "params.yaml").write_text(f"preprocess: {{size: {side}}}\nmodels: {{any: {{}}}}\n")


def _create_label_directory(project: Path, label: object) -> Path:
    (directory := project / f"data/{label}").mkdir(parents=True, exist_ok=True)
    return directory
