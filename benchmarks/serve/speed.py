"""Throughput of `facecli serve`, compared with `predict`, MLflow's server and LitServe."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness.inputs import prepare_large_images, sample_evenly
from benchmarks.harness.paths import CATS_AND_DOGS, CIFAR, LFW
from benchmarks.harness.processes import build_environment, start_server
from benchmarks.harness.projects import ModelName, prepare_model
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.serve.client import CLIENT_COUNT, TimedResponse, generate_load
from benchmarks.serve.servers import (
    ServerSpec,
    configure_facecli,
    configure_litserve,
    configure_mlflow,
)
from serving.predictor import Predictor

_IMAGE_COUNT = 48
_SAMPLE_SECONDS = 2.0
_WARMUP_SECONDS = 1.0
_PREDICT_NAME = "facecli predict"


@dataclass(frozen=True)
class Workload:
    job: str
    model_name: ModelName
    get_directory: Callable[[], Path]
    litserve_target: float | None  # None if the peers cannot run the model
    has_large_images: bool = False
    max_images_per_second: int = 1000  # determines how many inputs `predict` is given


WORKLOADS = {
    "small": Workload("serve, small images", "catsdogs", lambda: CATS_AND_DOGS, 1),
    "large": Workload(
        "serve, 12 MP images",
        "catsdogs",
        partial(prepare_large_images, _IMAGE_COUNT),
        2,
        has_large_images=True,
    ),
    "tiny": Workload(
        "serve, 32 px images", "small", lambda: CIFAR, 2, max_images_per_second=30_000
    ),
    "faces": Workload("serve, LFW faces", "faces", lambda: LFW, None),
}


class ServerSampler:
    """Samples one server, and suspends it between samples because some servers poll when idle."""

    def __init__(
        self, spec: ServerSpec, expected_labels: Sequence[str | None], stack: ExitStack
    ) -> None:
        self._spec = spec
        self._requests = list(zip(spec.requests, expected_labels, strict=True))
        self._server = stack.enter_context(start_server(spec.command, spec.health_path))
        self._responses: list[tuple[str | None, TimedResponse]] = []
        self.measure_rate(_WARMUP_SECONDS)
        self._responses.clear()

    def measure_rate(self, seconds: float = _SAMPLE_SECONDS) -> float:
        os.killpg(self._server.pid, signal.SIGCONT)
        rate, responses = generate_load(self._server.port, self._requests, seconds)
        os.killpg(self._server.pid, signal.SIGSTOP)
        self._responses += responses
        return rate

    def summarize_responses(self) -> str:
        latencies_ms = [1000 * response.latency_seconds for _, response in self._responses]
        p50, p99 = np.percentile(latencies_ms, [50, 99])
        agreement = np.mean(
            [self._spec.extract_label(json.loads(r.body)) == label for label, r in self._responses]
        )
        return f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, {agreement:.0%} agreement with `predict`"


def measure_workload(workload: Workload, settings: RunSettings) -> list[Comparison]:
    model = prepare_model(workload.model_name)
    sources = sample_evenly(workload.get_directory().rglob("*.??g"), _IMAGE_COUNT)
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (image_directory := temporary_directory / "images").mkdir()
        images = [
            Path(shutil.copy(path, image_directory / f"{index:02}{path.suffix}"))
            for index, path in enumerate(sources)
        ]
        predictor = Predictor(model, "cpu", unknown=False)
        labels = [predictor.predict_image(path)[0].label for path in images]
        facecli = configure_facecli(model, images)
        peer_groups = _configure_peers(workload, model, images, temporary_directory)
        specs = [facecli, *(spec for group, _ in peer_groups for spec in group)]
        samplers = {spec.name: ServerSampler(spec, labels, stack) for spec in specs}
        pass_count = 3 * workload.max_images_per_second // _IMAGE_COUNT
        rates = settings.measure_interleaved(
            {_PREDICT_NAME: partial(_measure_predict_rate, model, image_directory, pass_count)}
            | {name: sampler.measure_rate for name, sampler in samplers.items()}
        )

    def compare_with(name: str, target: float, note: str) -> Comparison:
        samples = rates[facecli.name], rates[name]
        return Comparison(workload.job, name, *samples, "requests/s", target, note)

    note = f"{CLIENT_COUNT} clients: {samplers[facecli.name].summarize_responses()}"
    comparisons = [compare_with(_PREDICT_NAME, 0.8, note)]
    for group, target in peer_groups:
        fastest = max((spec.name for spec in group), key=lambda name: median(rates[name]))
        note = f"baseline: {samplers[fastest].summarize_responses()}"
        comparisons.append(compare_with(fastest, target, note))
    return comparisons


def _configure_peers(
    workload: Workload, model: Path, images: list[Path], temporary_directory: Path
) -> list[tuple[list[ServerSpec], float]]:
    """Return groups of servers with their target. The fastest of each group is the baseline."""
    if not workload.litserve_target:
        return []
    configure = partial(configure_litserve, model, images)
    litserve_group = [configure(), configure("--batch-size=8")], workload.litserve_target
    if workload.has_large_images:
        return [litserve_group, ([configure("--draft")], 1)]
    return [litserve_group, ([configure_mlflow(model, images, temporary_directory / "mlflow")], 5)]


def _measure_predict_rate(model: Path, directory: Path, pass_count: int) -> float:
    """Return the steady-state rate of `facecli predict`, from the timestamps of its output."""
    command = ["facecli", "predict", "--model", model, "--device=cpu", "--format=jsonl"]
    with subprocess.Popen(
        [*command, "--no-cache", *[directory.name] * pass_count],
        cwd=directory.parent,
        env=build_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        # Consecutive lines with the same path are the faces of one image.
        images = groupby(process.stdout, lambda line: line.partition(b'"status"')[0])
        _measure_iteration_rate(images, _WARMUP_SECONDS)
        return _measure_iteration_rate(images, _SAMPLE_SECONDS)


def _measure_iteration_rate(items: Iterator[object], min_seconds: float) -> float:
    """Consume items for at least `min_seconds` after the first one, or until they end."""
    if next(items, None) is None:
        raise SystemExit("the output of `facecli predict` ended before the sample started")
    start_time, count = time.perf_counter(), 0
    for _ in items:
        count += 1
        if time.perf_counter() - start_time > min_seconds:
            break
    return count / (time.perf_counter() - start_time)
