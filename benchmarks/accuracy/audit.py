"""Accuracy of the label audit, `unknown`, calibration and saliency, with default settings.

python -m benchmarks.accuracy.audit [flips] [unknown] [calibration] [explain]
"""

import csv
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness.paths import CATS_AND_DOGS, CIFAR, LFW, VOC, WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import read_metrics
from pipeline.artifacts.dataset import Dataset
from pipeline.datasets.readers.voc import find_exclusive_labels
from pipeline.paths import DATA, DATASET
from serving.common.project import Project
from serving.media.resizing import load_tensor
from serving.predictor import Predictor
from serving.saliency.occlusion import compute_saliency

_FLIPPED_FRACTION, _REVIEWED_FRACTION = 0.04, 0.06
_DRAW_COUNT = 3
_PORTRAITS_PER_PERSON = 5
_PAIR_COUNT = 10
_OPPOSITE_LABEL = {"cat": "dog", "dog": "cat"}


def prepare_project(name: str, data: Path, cache_source: Path | None = None) -> Path:
    """Create the project once. Delete the `audit` work directory after a code change."""
    directory = WORK_DIRECTORY / "audit" / name
    if not directory.exists():
        run_command("facecli", "init", directory, "--data", data)
        if cache_source:
            shutil.copytree(cache_source / ".facecli/cache", directory / ".facecli/cache")
    run_command("dvc", "repro", cwd=directory)
    return directory


def measure_label_audit() -> None:
    clean, paths = prepare_project("catsdogs", CATS_AND_DOGS), sorted(CATS_AND_DOGS.glob("*.jpg"))
    for draw in range(_DRAW_COUNT):
        order = np.random.default_rng(draw).permutation(len(paths))
        flipped = {paths[i].name for i in order[: round(_FLIPPED_FRACTION * len(paths))]}
        with tempfile.TemporaryDirectory() as data:
            for path in paths:
                label = path.name.partition(".")[0]
                directory = Path(data, _OPPOSITE_LABEL[label] if path.name in flipped else label)
                directory.mkdir(exist_ok=True)
                shutil.copy(path, directory)
            noisy = prepare_project(f"flipped-{draw}", Path(data), cache_source=clean)
        with (noisy / "reports/suspects.csv").open(encoding="utf-8-sig") as file:
            reviewed = list(csv.DictReader(file))[: round(_REVIEWED_FRACTION * len(paths))]
        found_count = sum(Path(row["path"]).name in flipped for row in reviewed)
        print(f"draw {draw}: {found_count} of {len(flipped)} flipped in {len(reviewed)} rows")


def measure_unknown_rates() -> None:
    directory = prepare_project("catsdogs", CATS_AND_DOGS)
    predictor = Predictor(directory / "models/model.onnx")
    # The shipped model was refitted on the test split, so use the rate from before the refit.
    print(f"test split: {read_metrics(directory)['test']['unknown_rate']:.1%} unknown")
    people = sorted(LFW.iterdir())
    paths_by_source = {
        "LFW portraits": [
            p for person in people for p in sorted(person.iterdir())[:_PORTRAITS_PER_PERSON]
        ],
        "VOC cars": _list_voc_images("car"),
        "VOC people": _list_voc_images("person"),
        "VOC cats and dogs": _list_voc_images("cat", "dog"),
    }
    for name, paths in paths_by_source.items():
        count = sum(row.status == "unknown" for row in predictor.predict(paths))
        print(f"{name}: {count} of {len(paths)} unknown ({count / len(paths):.1%})")


def measure_calibration() -> None:
    for name, data in (("cifar", CIFAR), ("catsdogs", CATS_AND_DOGS)):
        metrics = read_metrics(prepare_project(name, data))
        print(f"{name}, {metrics['model']}, test split: {metrics['test']}")


def measure_saliency() -> None:
    """Check that each label's saliency peaks on its half of a side-by-side cat and dog."""
    directory = prepare_project("catsdogs", CATS_AND_DOGS)
    predictor = Predictor(directory / "models/model.onnx")
    half_shape = predictor.card.height, predictor.card.width // 2, 3
    cats, dogs = (
        [p for p in _list_test_images(directory) if p.name.startswith(k)] for k in _OPPOSITE_LABEL
    )
    hit_count = 0
    for pair in range(_PAIR_COUNT):
        sides = [("cat", cats[pair]), ("dog", dogs[pair])][:: 1 if pair % 2 else -1]
        tensor = np.hstack([load_tensor(path, half_shape, "stretch") for _, path in sides])
        for side, (label, _) in enumerate(sides):
            peaks = compute_saliency(predictor, tensor, predictor.card.labels.index(label)).max(
                axis=0
            )
            hit_count += np.sign(peaks.argmax() - len(peaks) // 2) == (1 if side else -1)
    print(f"the peak is on the correct half in {hit_count} of {2 * _PAIR_COUNT} maps")


def _list_test_images(directory: Path) -> list[Path]:
    dataset = Dataset(Project(directory), directory / DATASET)
    return [directory / DATA / entry.path for entry in dataset.get_entries("test")]


def _list_voc_images(*requested_labels: str) -> list[Path]:
    lists = {p.stem.partition("_")[0]: p for p in VOC.glob("ImageSets/Main/*_trainval.txt")}
    labels = find_exclusive_labels(lists)
    return [
        p for p in sorted(VOC.glob("JPEGImages/*.jpg")) if labels.get(p.stem) in requested_labels
    ]


def main(names: Sequence[str]) -> None:
    benchmarks = {
        "flips": measure_label_audit,
        "unknown": measure_unknown_rates,
        "calibration": measure_calibration,
        "explain": measure_saliency,
    }
    if set(names) - set(benchmarks):
        sys.exit(__doc__)
    for name in names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
