"""The preprocess stage compared with plain decoding, and an incremental run with a full one.

Each sample is a new process, timed from start to exit.
"""

import sys
from pathlib import Path

from PIL import Image

from benchmarks.harness.processes import run_command, run_module
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.training.preprocess_inputs import (
    ADDED_IMAGE_COUNT,
    create_small_project,
    prepare_large_project,
    prepare_tiny_project,
    remove_outputs,
)

_TARGET = 0.8


def measure_preprocess(settings: RunSettings) -> list[Comparison]:
    large_project = prepare_large_project(settings.select_size(384, 16))
    tiny_project = prepare_tiny_project(settings.select_size(25_000, 200))
    small_project = create_small_project(settings.select_size(10_000, 100))
    comparisons = [
        _compare_with_decoding("12 MP images", large_project, 224, settings),
        _compare_with_decoding("32 px images", tiny_project, 32, settings),
        _compare_with_decoding("small images", small_project, 224, settings),
    ]
    comparisons.append(_measure_incremental_run(small_project, comparisons[-1]))
    remove_outputs(small_project)
    return comparisons


def _time_preprocess(project: Path) -> float:
    return run_command(sys.executable, "-m", "pipeline.stages", "preprocess", cwd=project).seconds


def _compare_with_decoding(
    description: str, project: Path, side: int, settings: RunSettings
) -> Comparison:
    # Reading every file warms the page cache.
    count = sum(bool(path.read_bytes()) for path in project.glob("data/*/*"))

    def measure_stage_rate() -> float:
        remove_outputs(project)
        return count / _time_preprocess(project)

    def measure_limit_rate() -> float:
        return count / run_module("limits", "decode", project / "data", side).seconds

    rates = settings.measure_interleaved({"stage": measure_stage_rate, "limit": measure_limit_rate})
    job = f"preprocess, {count:,} {description}"
    return Comparison(job, "limit: decoding only", *rates.values(), "images/s", _TARGET)


def _measure_incremental_run(project: Path, full_run: Comparison) -> Comparison:
    count, seconds = len(list(project.glob("data/*/*"))), []
    for repeat in range(len(full_run.samples)):
        paths = sorted(project.glob("data/*/*"))[repeat :: count // ADDED_IMAGE_COUNT]
        for path in paths[:ADDED_IMAGE_COUNT]:
            Image.open(path).rotate(90 + repeat).save(path.with_stem(f"{path.stem}-new"))
        seconds.append(_time_preprocess(project))
    job = f"preprocess, {ADDED_IMAGE_COUNT} images added to {count:,}"
    return Comparison(job, "the first run", seconds, [count / r for r in full_run.samples], "s")
