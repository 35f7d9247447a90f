"""`facecli predict` with whole-image classifiers, compared with peers and with the limit."""

import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.harness.environments import PEERS_DIRECTORY, prepare_peer_python
from benchmarks.harness.inputs import (
    prepare_large_images,
    prepare_small_images,
    prepare_tiny_images,
)
from benchmarks.harness.paths import CATS_AND_DOGS, WORK_DIRECTORY
from benchmarks.harness.processes import CommandMeasurement, run_command, run_module
from benchmarks.harness.projects import prepare_model
from benchmarks.harness.results import Comparison, RunSettings

_RATE_UNIT = "images/s"
_LIMIT_NAME = "limit: decoding and inference only"
_ULTRALYTICS_VERSION = "8.4.190"
_SCRIPTS_DIRECTORY = Path(__file__).parent


def measure_large_images(settings: RunSettings) -> list[Comparison]:
    model = prepare_model("catsdogs")
    directory = prepare_large_images(settings.select_size(48, 16))
    # The sequential peers are several times slower, so fewer images give them a stable rate.
    subset = prepare_large_images(16)
    python = prepare_peer_python("ultralytics", f"ultralytics=={_ULTRALYTICS_VERSION}")
    baselines = {
        _LIMIT_NAME: (None, partial(_measure_limit_rate, model, directory)),
        "Pillow and onnxruntime loop": (3, partial(_measure_peer_rate, "pillow", model, subset)),
        f"Keras {version('keras')} `predict`": (2, partial(_measure_peer_rate, "keras", directory)),
        f"Ultralytics {_ULTRALYTICS_VERSION}, YOLO11n": (
            2,
            partial(_measure_peer_rate, "ultralytics", subset, python=python),
        ),
    }
    runners = {name: runner for name, (_, runner) in baselines.items()}
    rates = settings.measure_interleaved(
        {"facecli": partial(_measure_predict_rate, model, directory), **runners}
    )
    job = "predict, 12 MP images"
    note = f"peak memory {_run_predict(model, directory).peak_mb:.0f} MB"
    return [
        Comparison(job, name, rates["facecli"], rates[name], _RATE_UNIT, target, note)
        for name, (target, _) in baselines.items()
    ]


def measure_small_images(settings: RunSettings) -> list[Comparison]:
    directory = prepare_small_images(settings.select_size(400, 100))
    return _compare_with_limit("small images", prepare_model("catsdogs"), directory, settings)


def measure_tiny_images(settings: RunSettings) -> list[Comparison]:
    directory = prepare_tiny_images(settings.select_size(100_000, 3000))
    return _compare_with_limit("32 px images", prepare_model("small"), directory, settings)


def measure_startup(settings: RunSettings) -> list[Comparison]:
    model, image = prepare_model("catsdogs"), min(CATS_AND_DOGS.rglob("*.jpg"))
    baseline = "minimal onnxruntime script"
    commands = {
        baseline: (sys.executable, _SCRIPTS_DIRECTORY / "pillow_peer.py", model, image),
        "predict, one image": ("facecli", "predict", "--device=cpu", "--model", model, image),
        "`facecli --help`": ("facecli", "--help"),
    }
    # These runs are short and noisy, so they get three times the samples.
    runs = RunSettings(3 * settings.repeat_count).measure_interleaved(
        {job: partial(run_command, *command) for job, command in commands.items()}
    )
    seconds = {job: [run.seconds for run in job_runs] for job, job_runs in runs.items()}
    baseline_seconds = seconds.pop(baseline)
    return [
        Comparison(job, baseline, samples, baseline_seconds, "s", 1 / 1.5)
        for job, samples in seconds.items()
    ]


def measure_scaling(settings: RunSettings) -> list[Comparison]:
    model = prepare_model("small")
    counts = large_count, small_count = settings.select_size((100_000, 10_000), (3000, 300))
    runs = settings.measure_interleaved(
        {count: partial(_run_predict, model, prepare_tiny_images(count)) for count in counts}
    )
    job, baseline = f"predict, {large_count:,} images", f"{small_count:,} images"
    rates = ([count / run.seconds for run in runs[count]] for count in counts)
    peak_mb = ([run.peak_mb for run in runs[count]] for count in counts)
    note = f"{median(run.seconds for run in runs[large_count]):.1f} s in total"
    return [
        Comparison(job, baseline, *rates, _RATE_UNIT, 1, note),
        Comparison(job, baseline, *peak_mb, "MB", 1 / 1.2),
    ]


def _compare_with_limit(
    description: str, model: Path, directory: Path, settings: RunSettings
) -> list[Comparison]:
    rates = settings.measure_interleaved(
        {
            "facecli": partial(_measure_predict_rate, model, directory),
            "limit": partial(_measure_limit_rate, model, directory),
        }
    )
    return [Comparison(f"predict, {description}", _LIMIT_NAME, *rates.values(), _RATE_UNIT, 0.9)]


def _run_predict(model: Path, path: Path) -> CommandMeasurement:
    with TemporaryDirectory() as directory:
        options = ("--model", model, "--device=cpu", "--output", Path(directory, "output.jsonl"))
        return run_command("facecli", "predict", *options, path)


def _measure_predict_rate(model: Path, directory: Path) -> float:
    """Subtract a one-image run, because the peers exclude startup and model loading."""
    paths = sorted(directory.rglob("*.*"))
    startup_seconds = _run_predict(model, paths[0]).seconds
    return (len(paths) - 1) / (_run_predict(model, directory).seconds - startup_seconds)


def _measure_limit_rate(model: Path, directory: Path) -> float:
    return run_module("limits", "classify", directory, model).last_number


def _measure_peer_rate(name: str, *arguments: Path, python: object = sys.executable) -> float:
    return run_command(
        python,
        _SCRIPTS_DIRECTORY / f"{name}_peer.py",
        *arguments,
        cwd=WORK_DIRECTORY,
        CUDA_VISIBLE_DEVICES="-1",
        YOLO_OFFLINE="1",
        YOLO_CONFIG_DIR=str(PEERS_DIRECTORY),
    ).last_number
