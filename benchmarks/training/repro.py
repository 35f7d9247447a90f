"""The whole pipeline through `dvc repro`: a first run, and a run after adding images."""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.harness.inputs import prepare_random_crops, sample_evenly
from benchmarks.harness.paths import CATS_AND_DOGS, WORK_DIRECTORY
from benchmarks.harness.processes import run_command, run_module
from benchmarks.harness.projects import read_metrics
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.training.preprocess_inputs import ADDED_IMAGE_COUNT

# DVC runs each stage command with $SHELL, so this wrapper can log its start and end times.
_TIMING_SHELL = """#!/bin/sh
start_time=$(date +%s.%N)
bash "$@"
exit_code=$?
echo "$start_time $(date +%s.%N) $*" >> "$TIMING_LOG"
exit $exit_code
"""
_TIMING_LINE = re.compile(r"^(\S+) (\S+) .*facecli stage (\w+)", re.MULTILINE)


class ReproTiming(NamedTuple):
    total_seconds: float
    seconds_by_stage: dict[str, float]

    @property
    def stage_seconds(self) -> float:
        return sum(self.seconds_by_stage.values())

    def format_stages(self) -> str:
        return ", ".join(f"{name} {value:.1f} s" for name, value in self.seconds_by_stage.items())


def measure_first_run(settings: RunSettings) -> list[Comparison]:
    """Take one sample. Both sides have the weights on disk, and facecli has converted them."""
    count = settings.select_size(800, 80)
    with TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        project, data = Path(directory, "project"), Path(directory, "images")
        for path in sample_evenly(CATS_AND_DOGS.rglob("*.jpg"), count):
            (data / path.name[:3]).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, data / path.name[:3])
        init_seconds = run_command("facecli", "init", project, f"--data={data}").seconds
        timing = _time_repro(project, "select")
        accuracy = read_metrics(project)["validation"]["accuracy"]
        peer = run_module("training.keras_guide_peer", data, accuracy - 1e-4, cwd=Path(directory))
    job, baseline = f"{count} images to an exported model", "Keras transfer-learning guide"
    note = (
        f"validation accuracy {accuracy:.1%} against {peer.last_number:.1%}; "
        f"init {init_seconds:.1f} s, {timing.format_stages()}"
    )
    seconds = init_seconds + timing.total_seconds
    return [Comparison(job, baseline, [seconds], [peer.seconds], "s", 5, note)]


def measure_second_run(settings: RunSettings) -> list[Comparison]:
    """Take one sample."""
    count = settings.select_size(10_000, 100)
    source = prepare_random_crops(count + ADDED_IMAGE_COUNT)
    added_paths = sorted((source / "cat").iterdir())[-ADDED_IMAGE_COUNT:]
    with TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        project, data = Path(directory, "project"), Path(directory, "images")
        ignore_added = shutil.ignore_patterns(*(path.name for path in added_paths))
        shutil.copytree(source, data, ignore=ignore_added)
        run_command("facecli", "init", project, f"--data={data}")
        first = _time_repro(project)
        for path in added_paths:
            shutil.copy(path, project / "data/cat")
        second = _time_repro(project)
    job, baseline = f"`dvc repro`, {ADDED_IMAGE_COUNT} images added to {count:,}", "the first run"
    stages = [second.stage_seconds], [first.stage_seconds]
    totals = [second.total_seconds], [first.total_seconds]
    return [
        Comparison(f"{job}: stages only", baseline, *stages, "s", 1 / 0.15, second.format_stages()),
        Comparison(f"{job}: including DVC's hashing", baseline, *totals, "s"),
    ]


def _time_repro(project: Path, *targets: str) -> ReproTiming:
    shell, log = project.with_name("bash"), project.with_name("timing.log")
    shell.write_text(_TIMING_SHELL)
    shell.chmod(0o755)
    log.unlink(missing_ok=True)
    variables = {"SHELL": str(shell), "TIMING_LOG": str(log)}
    result = run_command("dvc", "repro", *targets, cwd=project, **variables)
    seconds_by_stage: dict[str, float] = defaultdict(float)
    for start_time, end_time, stage in _TIMING_LINE.findall(log.read_text()):
        seconds_by_stage[stage] += float(end_time) - float(start_time)
    return ReproTiming(result.seconds, seconds_by_stage)
