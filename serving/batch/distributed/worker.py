"""A Ray actor, which runs the single-machine engine on chunks of inputs."""

import pickle
import socket
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import ray

from serving.common.parallel import map_in_order
from serving.common.predictions import Prediction
from serving.common.project import MODEL_FILE
from serving.engine.classification import ClassificationTask
from serving.engine.decision import DecisionRule
from serving.engine.inputs import ImageInput
from serving.errors import ImageError, UserError
from serving.media import s3
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from serving.runtime.providers import DeviceName

_DOWNLOAD_THREADS_PER_CPU = 4


@dataclass(frozen=True)
class ActorConfig:
    model_files: ray.ObjectRef[dict[str, bytes]]
    device: DeviceName
    rule: DecisionRule
    cpu_count: int
    working_directory: Path  # the driver's
    probe_path: Path | None  # a file that exists for the driver, and so must on every node


def encode_chunk(value: object) -> pa.Table:
    """Pickle a chunk into one cell, because Arrow strings cannot hold every file name."""
    return pa.table({"chunk": pa.array([pickle.dumps(value)], pa.large_binary())})


def decode_chunks(table: pa.Table) -> Iterator[list]:
    for cell in table["chunk"]:
        value = pickle.loads(cell.as_py())
        if isinstance(value, UserError):
            raise value
        yield value


class PredictionActor:
    def __init__(self, config: ActorConfig) -> None:
        self._config = config

    def __call__(self, table: pa.Table) -> pa.Table:
        try:
            files = [file for chunk in decode_chunks(table) for file in chunk]
            return encode_chunk(list(self._predict_files(files)))
        except UserError as error:  # If raised, it would reach the user inside Ray's traceback.
            return encode_chunk(UserError(f"on node {socket.gethostname()}: {error}"))

    @cached_property
    def _predictor(self) -> Predictor:
        config = self._config
        if config.probe_path and not config.probe_path.exists():
            raise UserError(f"{config.probe_path}: no such file: mount the images on every node")
        with tempfile.TemporaryDirectory() as directory:
            for name, content in ray.get(config.model_files).items():
                Path(directory, name).write_bytes(content)
            path = Path(directory, MODEL_FILE.name)
            return Predictor(path, config.device, cpu_count=config.cpu_count)

    @cached_property
    def _task(self) -> ClassificationTask:
        return replace(self._predictor.task, rule=self._config.rule)

    def _predict_files(self, files: Sequence[InputFile]) -> Iterator[list[Prediction]]:
        inputs: Iterable[ImageInput] = map(self._resolve_input, files)
        if any(s3.is_s3(file.path) for file in files):
            thread_count = _DOWNLOAD_THREADS_PER_CPU * self._config.cpu_count
            inputs = map_in_order(self._resolve_input, files, thread_count)
        return self._predictor.engine.map(self._task, inputs)

    def _resolve_input(self, file: InputFile) -> ImageInput:
        name = s3.format_path(file.path)
        if file.error or not s3.is_s3(file.path):
            return ImageInput(name, self._config.working_directory / file.path, file.error)
        try:
            return ImageInput(name, s3.read_object(file.path))
        except ImageError as error:
            return ImageInput(name, error=str(error))
