"""Accuracy of the default recipe beside linear probes, and its unknown rate on little data.

python -m benchmarks.accuracy.suite SETS [SIZE...]    # SETS/NAME/CLASS/IMAGE
python -m benchmarks.accuracy.suite unknown

This runs the recipe's screening, cross-validation, selection and refit on cached features, without
the export. Every score is on images outside the project.
"""

import random
import shutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from sklearn import linear_model

from benchmarks.harness.paths import CATS_AND_DOGS, LFW, VOC, WORK_DIRECTORY
from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.datasets.preprocessing.packing import pack_dataset
from pipeline.datasets.readers.voc import find_exclusive_labels
from pipeline.evaluation.logistic import CrossValidation, LogisticRegression
from pipeline.evaluation.selection import select_candidate
from pipeline.features.extractor import load_frozen_extractor
from pipeline.params.candidate import Candidate
from pipeline.params.schema import Params
from pipeline.scaffold.recipes import load_recipe
from pipeline.training.screening import find_skip_reason
from serving.common.project import Project

_PROBE_BACKBONES = ("efficientnet_b0", "dinov2_small", "siglip2_base")
# Images per class, and the number of disjoint draws of that size.
_DRAW_COUNTS = {5: 20, 20: 5, 100: 1}
_EVALUATION_CLASS_SIZE = 70
_UNKNOWN_DRAW_COUNT, _UNKNOWN_CLASS_SIZE, _UNKNOWN_SOURCE_SIZE = 5, 20, 100

type PathsByLabel = Mapping[str, Sequence[Path]]


def build_dataset(name: str, paths_by_label: PathsByLabel, params: Params) -> Dataset:
    """Preprocess the images. All datasets share one project, and so one feature cache."""
    project = Project(WORK_DIRECTORY / "suite")
    directory = project.root / name
    shutil.rmtree(directory, ignore_errors=True)
    for label, paths in paths_by_label.items():
        (directory / "data" / label).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, directory / "data" / label)
    output = directory / "dataset"
    pack_dataset(project, directory / "data", output, directory / "splits.json", params, name)
    return Dataset(project, output)


def embed_dataset(candidate: Candidate, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and classes of all splits."""
    examples = dataset.get_all_examples()
    extractor = load_frozen_extractor(candidate, dataset)
    return extractor.embed(dataset.shards, examples.tensors), examples.classes


def select_default(dataset: Dataset, params: Params) -> tuple[str, CrossValidation]:
    """Return the candidate that the recipe selects, and its head's settings."""
    examples, records, results = dataset.get_non_test_examples(), [], {}
    for cost_rank, (name, candidate) in enumerate(params.models.items()):
        if candidate.trial and find_skip_reason(candidate, candidate.trial, dataset):
            continue
        extractor = load_frozen_extractor(candidate, dataset)
        features = extractor.embed(dataset.shards, examples.tensors)
        block_widths = extractor.block_widths or [features.shape[1]]
        result = results[name] = LogisticRegression(len(dataset.labels)).cross_validate(
            features, examples.classes, examples.group_ids, block_widths
        )
        pairs = zip(examples.classes[result.indices], result.logits.argmax(axis=1), strict=True)
        predictions = SplitPredictions(
            answers=[ScoredPrediction("", str(true), str(top), 1, False) for true, top in pairs]
        )
        trained = TrainingRecord(name=name, candidate=candidate, run_id="", git_commit=None)
        records.append(
            ExportRecord(
                trained=trained,
                multiply_adds=cost_rank,
                validation=predictions,
                cross_validation=predictions,
            )
        )
    winner = select_candidate(records, params.select).winner
    return winner, results[winner]


def score_draw(dataset: Dataset, evaluation: Dataset, params: Params) -> tuple[str, list[float]]:
    """Return the selected candidate, and the accuracy of the default and then of each probe."""
    winner, settings = select_default(dataset, params)
    center, kernel, bias = LogisticRegression(len(dataset.labels)).fit_weights(
        *embed_dataset(params.models[winner], dataset), settings
    )
    queries, expected = embed_dataset(params.models[winner], evaluation)
    accuracies = [np.mean(((queries - center) @ kernel + bias).argmax(axis=1) == expected)]
    for backbone in _PROBE_BACKBONES:
        features, classes = embed_dataset(Candidate(backbone=backbone), dataset)
        queries, expected = embed_dataset(Candidate(backbone=backbone), evaluation)
        mean = features.mean(axis=0)
        deviation = (features - mean).std()
        probe = linear_model.LogisticRegression(max_iter=1000)
        probe.fit((features - mean) / deviation, classes)
        accuracies.append(probe.score((queries - mean) / deviation, expected))
    return winner, accuracies


def measure_accuracy(sets_directory: Path, sizes: Sequence[int], params: Params) -> None:
    print("set, images per class, selected, default", *_PROBE_BACKBONES, sep=", ")
    rows = []
    for directory in sorted(sets_directory.iterdir()):
        files = {path.name: sorted(path.iterdir()) for path in sorted(directory.iterdir())}
        for paths in files.values():
            random.Random(0).shuffle(paths)
        evaluation_files = _slice_classes(files, 0, _EVALUATION_CLASS_SIZE)
        evaluation = build_dataset("evaluation", evaluation_files, params)
        for size in sizes:
            winners, accuracies = Counter[str](), []
            for draw in range(_DRAW_COUNTS[size]):
                draw_files = _slice_classes(files, _EVALUATION_CLASS_SIZE + draw * size, size)
                dataset = build_dataset("draw", draw_files, params)
                winner, draw_accuracies = score_draw(dataset, evaluation, params)
                winners[winner] += 1
                accuracies.append(draw_accuracies)
            rows.append(np.mean(accuracies, axis=0))
            print(directory.name, size, dict(winners), *(f"{x:.1%}" for x in rows[-1]), flush=True)
    print("mean", *(f"{accuracy:.1%}" for accuracy in np.mean(rows, axis=0)))


def measure_unknown_rates(params: Params) -> None:
    """Train on few cats and dogs, and count rejected pets, portraits and cars."""
    from pipeline.export.output_head import SimilarityScorer
    from pipeline.export.thresholds import compute_unknown_threshold

    # Images 0 to 99 of each class, and the first 50 cars, are the threshold's development set.
    pets = {
        label: [CATS_AND_DOGS / f"{label}.{index}.jpg" for index in range(100, 400)]
        for label in ("cat", "dog")
    }
    labels = find_exclusive_labels(
        {path.stem.partition("_")[0]: path for path in VOC.glob("ImageSets/Main/*_trainval.txt")}
    )
    cars = [path for path in sorted(VOC.glob("JPEGImages/*")) if labels.get(path.stem) == "car"]
    sources = {
        "cars": cars[-_UNKNOWN_SOURCE_SIZE:],
        "pets": [path for paths in pets.values() for path in paths[-_UNKNOWN_SOURCE_SIZE // 2 :]],
        "portraits": [min(p.iterdir()) for p in sorted(LFW.iterdir())[:_UNKNOWN_SOURCE_SIZE]],
    }
    evaluation, rows = build_dataset("evaluation", sources, params), []
    print("selected", *evaluation.labels)
    for draw in range(_UNKNOWN_DRAW_COUNT):
        files = _slice_classes(pets, draw * _UNKNOWN_CLASS_SIZE, _UNKNOWN_CLASS_SIZE)
        dataset = build_dataset("draw", files, params)
        winner, _ = select_default(dataset, params)
        candidate, non_test = params.models[winner], dataset.get_non_test_examples()
        group_ids = dataset.get_all_examples().group_ids
        scorer = SimilarityScorer.from_features(*embed_dataset(candidate, dataset), group_ids)
        features = load_frozen_extractor(candidate, dataset).embed(dataset.shards, non_test.tensors)
        scores = scorer.compute_leave_one_out_scores(features, non_test.group_ids)
        threshold = compute_unknown_threshold(
            scores, params.export.unknown_rate, is_leave_one_out=True
        )
        queries, source_indices = embed_dataset(candidate, evaluation)
        is_unknown = scorer(queries, scorer.exemplars).numpy() < threshold
        rows.append(np.bincount(source_indices, is_unknown) / np.bincount(source_indices))
        print(winner, *(f"{rate:.0%}" for rate in rows[-1]), flush=True)
    print("median", *(f"{rate:.0%}" for rate in np.median(rows, axis=0)))


def _slice_classes(files: PathsByLabel, start: int, count: int) -> PathsByLabel:
    return {label: paths[start : start + count] for label, paths in files.items()}


def main(arguments: Sequence[str]) -> None:
    params = Params.model_validate(load_recipe("objects", []))
    if arguments[0] == "unknown":
        measure_unknown_rates(params)
    else:
        sizes = [int(size) for size in arguments[1:]] or list(_DRAW_COUNTS)
        measure_accuracy(Path(arguments[0]), sizes, params)


if __name__ == "__main__":
    main(sys.argv[1:])
