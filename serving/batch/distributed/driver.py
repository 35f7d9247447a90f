"""Distribution of images over a Ray cluster, with predictions returned in input order."""

import logging
import math
import os
import socket
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from urllib.parse import urlsplit

import ray
import ray.data

from serving.batch.distributed.worker import (
    ActorConfig,
    PredictionActor,
    decode_chunks,
    encode_chunk,
)
from serving.common.predictions import Prediction
from serving.common.project import MODEL_FILE
from serving.errors import UserError, format_error
from serving.media import s3
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from serving.runtime.model_card import DETECTOR_FILE
from serving.runtime.providers import DeviceName

logger = logging.getLogger(__name__)

# A chunk is one task: large enough to amortize task overhead, small enough to balance the load.
_MAX_CHUNK_SIZE = 1024
_CHUNKS_PER_ACTOR = 16
_MAX_CONSECUTIVE_FAILURES = 3
_CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class ActorPoolPlan:
    actor_count: int
    cpus_per_actor: int
    gpus_per_actor: int

    @property
    def device(self) -> DeviceName:
        return "cuda" if self.gpus_per_actor else "cpu"


def plan_actor_pool(
    node_resources: Iterable[dict[str, float]], device: DeviceName
) -> ActorPoolPlan:
    """Plan one actor per GPU, with an equal number of CPUs for decoding, or else one per CPU."""
    nodes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in node_resources]
    cpu_count = sum(cpus for cpus, _ in nodes)
    gpu_count = sum(gpus for _, gpus in nodes)
    if gpu_count and device != "cpu":
        return ActorPoolPlan(gpu_count, min(cpus // gpus for cpus, gpus in nodes if gpus), 1)
    if device == "cuda":
        raise UserError(f"device cuda requires a GPU, but the {len(nodes)} Ray nodes have no GPU")
    if not cpu_count:
        raise UserError(f"the {len(nodes)} Ray nodes have no CPU resource: start a worker node")
    return ActorPoolPlan(cpu_count, 1, 0)


class RayPredictor:
    """Runs the model of a local `Predictor` on a pool of Ray actors."""

    def __init__(self, predictor: Predictor, device: DeviceName) -> None:
        self._device, self._rule = device, predictor.task.rule
        self._plan = self._plan_for_live_nodes()
        contents = {MODEL_FILE.name: predictor.content}
        if predictor.card.faces:
            contents[DETECTOR_FILE] = predictor.path.with_name(DETECTOR_FILE).read_bytes()
        self._model_files = ray.put(contents)

    @property
    def description(self) -> str:
        return f"Ray ({self._plan.actor_count} actors, each on {self._plan.device})"

    def predict_files(self, inputs: Iterable[InputFile]) -> Iterator[list[Prediction]]:
        """Yield each image's predictions. If an actor dies, a new pool gets the remaining images.

        Ray's own actor restart is disabled, because it blocks indefinitely if the node is lost.
        """
        inputs, completed_count, failure_count = list(inputs), 0, 0
        while completed_count < len(inputs):
            try:
                for predictions in self._run_pool(inputs[completed_count:]):
                    expected_path = s3.format_path(inputs[completed_count].path)
                    if predictions[0].path != expected_path:
                        raise ray.exceptions.RayError(
                            f"results out of order: expected {expected_path}, "
                            f"got {predictions[0].path}"
                        )
                    completed_count, failure_count = completed_count + 1, 0
                    yield predictions
            except ray.exceptions.RayError as error:
                failure_count += 1
                if failure_count == _MAX_CONSECUTIVE_FAILURES:
                    path = s3.format_path(inputs[completed_count].path)
                    reason = str(error).strip().splitlines()[-1]
                    raise UserError(
                        f"Ray failed {failure_count} consecutive times at {path}: {reason}"
                    ) from error
                self._plan = self._plan_for_live_nodes()
                logger.warning("A worker failed. Retrying with %d actors.", self._plan.actor_count)

    def _plan_for_live_nodes(self) -> ActorPoolPlan:
        node_resources = (node["Resources"] for node in ray.nodes() if node["Alive"])
        return plan_actor_pool(node_resources, self._device)

    def _run_pool(self, inputs: list[InputFile]) -> Iterator[list[Prediction]]:
        plan, working_directory = self._plan, Path.cwd()
        local_paths = (working_directory / file.path for file in inputs if not s3.is_s3(file.path))
        # Each actor checks this path, to detect a file system that is not mounted on its node.
        probe_path = next(filter(os.path.isfile, local_paths), None)
        config = ActorConfig(
            self._model_files,
            plan.device,
            self._rule,
            max(1, plan.cpus_per_actor),
            working_directory,
            probe_path,
        )
        chunk_size = math.ceil(len(inputs) / (plan.actor_count * _CHUNKS_PER_ACTOR))
        chunks = [
            encode_chunk(chunk) for chunk in batched(inputs, min(_MAX_CHUNK_SIZE, chunk_size))
        ]
        actor_count = min(plan.actor_count, len(chunks))
        results = ray.data.from_arrow(chunks).map_batches(
            PredictionActor,
            fn_constructor_args=[config],
            batch_size=None,
            batch_format="pyarrow",
            # With min_size=1, the job starts even if a busy cluster cannot schedule every actor.
            compute=ray.data.ActorPoolStrategy(
                min_size=1, initial_size=actor_count, max_size=actor_count
            ),
            num_cpus=plan.cpus_per_actor,
            num_gpus=plan.gpus_per_actor,
            max_restarts=0,
        )
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for chunk in decode_chunks(table):
                yield from chunk


@contextmanager
def connect_cluster(
    address: str, predictor: Predictor, device: DeviceName
) -> Iterator[RayPredictor]:
    """Connect to the running cluster at `address`. This machine must be one of its nodes."""
    if address != "auto":
        _check_connection(address)
    # Ray reports dead workers on stdout, which is reserved for predictions.
    with redirect_stdout(sys.stderr):
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UserError(f"cannot connect to Ray at {address}: {format_error(error)}") from error
        try:
            _configure_ray_data()
            yield RayPredictor(predictor, device)
        finally:
            ray.shutdown()


def _configure_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # The other handlers write Ray's log files.
            handler.setLevel(logging.CRITICAL)
    # Triggered by `max_restarts`. pyproject.toml caps Ray at the last version that accepts it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")


def _check_connection(address: str) -> None:
    """Fail fast on an unreachable `address`, which `ray.init` would retry for minutes."""
    hint = "expected the head node's HOST:PORT, as printed by `ray start --head`, or auto"
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port) or url.path:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UserError(f"invalid Ray address {address}: {hint}") from None
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"cannot connect to Ray at {address}: {reason}: {hint}") from error
