"""Measure the precision target, drift detection and `evaluate` on images that training never saw.

Each dataset is split at random: one part trains a project, and the other part is the new data.
"""

import argparse
import gzip
import json
import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.harness.paths import CATS_AND_DOGS, LFW, MNIST, SMALL_RECIPE, WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import train_project
from serving.batch.drift_check import load_drift_reference, observe_files
from serving.common.project import MODEL_FILE
from serving.engine.drift import DriftSample, Observation, detect_drift
from serving.media.discovery import InputFile
from serving.predictor import Predictor

type LabeledImage = tuple[str, Image.Image]

_DIRECTORY = WORK_DIRECTORY / "deployment"
_DRIFT_IMAGE_COUNT = 200
_NEW_CLASS_COUNT = 40
_DRAW_COUNT = 20
_MAX_POOL_SIZE = 1000
_BASELINE_IMAGE_COUNT = 10
_TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.4),
}


def read_cats_and_dogs() -> list[LabeledImage]:
    paths = sorted(CATS_AND_DOGS.glob("*.jpg"))
    return [(path.name.split(".")[0], Image.open(path).convert("RGB")) for path in paths]


def read_mnist() -> list[LabeledImage]:
    labels = gzip.decompress((MNIST / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    pixels = gzip.decompress((MNIST / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    images = map(Image.fromarray, np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28))
    return list(zip(map(str, labels), images, strict=True))


def write_images(images: Sequence[LabeledImage], directory: Path) -> list[Path]:
    """Replace `directory` with one subdirectory per label."""
    shutil.rmtree(directory, ignore_errors=True)
    paths = [directory / label / f"{index}.jpg" for index, (label, _) in enumerate(images)]
    for path, (_, image) in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=95)
    return paths


def report_precision(project: Path, directory: Path) -> None:
    output = run_command("facecli", "predict", directory, "--format=jsonl", cwd=project).stdout
    rows = list(map(json.loads, output.splitlines()))
    accepted = [row for row in rows if row["label"] is not None]
    precision = np.mean([row["label"] == Path(row["path"]).parent.name for row in accepted])
    print(f"precision {precision:.2%} at coverage {len(accepted) / len(rows):.1%} of {len(rows)}")


def report_rates(project: Path, directory: Path, small_directory: Path) -> None:
    """Print each command's rate, after subtracting its time on `small_directory`."""
    count = len(list(directory.rglob("*.jpg"))) - _BASELINE_IMAGE_COUNT
    for command in ("predict", "evaluate"):
        fixed_seconds = run_command("facecli", command, small_directory, cwd=project).seconds
        seconds = run_command("facecli", command, directory, cwd=project).seconds
        print(
            f"{command}: {fixed_seconds:.1f} s + {count / (seconds - fixed_seconds):.0f} images/s"
        )


def report_drift(
    model: Path, images: list[LabeledImage], paths: list[Path], generator: random.Random
) -> None:
    """Print how many random draws of each case are reported as drift."""
    predictor = Predictor(model, with_embeddings=True)
    reference = load_drift_reference(predictor)

    def observe_paths(paths: list[Path]) -> list[Observation]:
        return [item for _, item in observe_files(predictor, map(InputFile, paths), len(paths))]

    unchanged = observe_paths(paths)
    portraits = observe_paths(generator.sample(sorted(LFW.rglob("*.jpg")), _DRIFT_IMAGE_COUNT))
    cases = {
        "unchanged": [(unchanged, _DRIFT_IMAGE_COUNT)],
        "20% portraits": [
            (unchanged, _DRIFT_IMAGE_COUNT - _NEW_CLASS_COUNT),
            (portraits, _NEW_CLASS_COUNT),
        ],
    }
    for name, transform in _TRANSFORMS.items():
        transformed = [(label, transform(image)) for label, image in images[:_MAX_POOL_SIZE]]
        pool = observe_paths(write_images(transformed, _DIRECTORY / name))
        cases[name] = [(pool, _DRIFT_IMAGE_COUNT)]
    for name, pools in cases.items():
        drift_count = 0
        for _ in range(_DRAW_COUNT):
            draw = (item for pool, count in pools for item in generator.sample(pool, count))
            report = detect_drift(reference, DriftSample.from_observations(draw))
            drift_count += bool(report.drifted_signals)
        print(f"{name}: drift in {drift_count} of {_DRAW_COUNT} draws", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy.deployment", description=__doc__
    )
    parser.add_argument("dataset", choices=["catsdogs", "mnist"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = random.Random(arguments.seed)
    is_mnist = arguments.dataset == "mnist"
    images = read_mnist() if is_mnist else read_cats_and_dogs()
    generator.shuffle(images)
    training_images, new_images = images[: len(images) // 2], images[len(images) // 2 :]
    write_images(training_images, _DIRECTORY / "training")
    paths = write_images(new_images, _DIRECTORY / "new")
    options = [f"--data={_DIRECTORY / 'training'}", "--set=export.target_precision=0.99"]
    project = train_project("deployment", options + [f"--recipe={SMALL_RECIPE}"] * is_mnist)
    report_precision(project, _DIRECTORY / "new")
    write_images(new_images[:_BASELINE_IMAGE_COUNT], _DIRECTORY / "small")
    report_rates(project, _DIRECTORY / "new", _DIRECTORY / "small")
    report_drift(project / MODEL_FILE, new_images, paths, generator)


if __name__ == "__main__":
    main()
