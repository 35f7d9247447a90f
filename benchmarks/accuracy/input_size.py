"""The effect of input size, distillation and session layout on EfficientNet-B0.

python -m benchmarks.accuracy.input_size [DATA]
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from benchmarks.harness.paths import CATS_AND_DOGS
from benchmarks.harness.projects import preprocess_images
from benchmarks.harness.results import RunSettings
from pipeline.features.extractor import load_frozen_extractor
from pipeline.params.candidate import Candidate
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.project import Project
from serving.runtime.session import Session

_SIDES = (224, 160, 128)  # the first is the teacher's
_TEMPERATURE = 2
_TIMED_IMAGE_COUNT = 100


def extract_features(
    project: Project, data: Path, side: int
) -> tuple[np.ndarray, np.ndarray, bytes]:
    """Return the features and classes of the non-test images, and the backbone's graph."""
    dataset = preprocess_images(project, data, side)
    extractor = load_frozen_extractor(Candidate(backbone="efficientnet_b0"), dataset)
    splits = dataset.get_examples("train"), dataset.get_examples("validation")
    features = extractor.embed(
        dataset.shards, [tensor for split in splits for tensor in split.tensors]
    )
    return features, np.concatenate([split.classes for split in splits]), extractor.graph


def fit_head(features: np.ndarray, targets: np.ndarray) -> LogisticRegression:
    """Fit soft targets by repeating each row once per class, weighted by its probability."""
    row_count, class_count = targets.shape
    rows, labels = features.repeat(class_count, axis=0), np.tile(np.arange(class_count), row_count)
    return LogisticRegression(alpha=10, max_iter=1000).fit(rows, labels, targets.ravel())


def cross_validate_heads(
    features: np.ndarray, teacher: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Return the accuracy of a head fit to the labels, and of one distilled from `teacher`."""
    labels, correct_counts = np.eye(classes.max() + 1)[classes], np.zeros(2)
    for train_rows, test_rows in StratifiedKFold(shuffle=True, random_state=0).split(
        features, classes
    ):
        logits = fit_head(teacher[train_rows], labels[train_rows]).predict_log_proba(
            teacher[train_rows]
        )
        distilled = (labels[train_rows] + softmax(logits / _TEMPERATURE, axis=1)) / 2
        heads = (
            fit_head(features[train_rows], labels[train_rows]),
            fit_head(features[train_rows], distilled),
        )
        correct_counts += [
            (head.predict(features[test_rows]) == classes[test_rows]).sum() for head in heads
        ]
    return correct_counts / len(classes)


def measure_rate(get_session: Callable[[], Session], thread_count: int, side: int) -> float:
    image, start_time = np.zeros((1, side, side, 3), np.uint8), time.perf_counter()
    for _ in map_in_order(
        lambda _: get_session().run(image), range(_TIMED_IMAGE_COUNT), thread_count
    ):
        pass
    return _TIMED_IMAGE_COUNT / (time.perf_counter() - start_time)


def create_session_runners(graph: bytes, side: int) -> dict[str, Callable[[], float]]:
    core_count = get_cpu_count()
    shared_session, multithreaded_session = (
        Session(graph, "cpu"),
        Session(graph, "cpu", thread_count=core_count),
    )
    per_thread_sessions = [Session(graph, "cpu") for _ in range(core_count)]

    def get_thread_session() -> Session:
        return per_thread_sessions[int(threading.current_thread().name.rpartition("_")[2])]

    return {
        f"{side} px, one session, one thread per core": partial(
            measure_rate, lambda: shared_session, core_count, side
        ),
        f"{side} px, one session per core": partial(
            measure_rate, get_thread_session, core_count, side
        ),
        f"{side} px, each image on all cores": partial(
            measure_rate, lambda: multithreaded_session, 1, side
        ),
    }


def main() -> None:
    data = Path(sys.argv[1]).resolve() if sys.argv[1:] else CATS_AND_DOGS
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory, "project"))
        results = {side: extract_features(project, data, side) for side in _SIDES}
    runners, teacher = {}, results[_SIDES[0]][0]
    for side, (features, classes, graph) in results.items():
        plain, distilled = cross_validate_heads(features, teacher, classes)
        print(f"{side} px: {plain:.2%} of {len(classes):,} correct; distilled, {distilled:.2%}")
        runners |= create_session_runners(graph, side)
    for name, rates in RunSettings().measure_interleaved(runners).items():
        print(f"{name}: {median(rates):.0f} images/s")


if __name__ == "__main__":
    main()
