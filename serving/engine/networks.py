"""The sessions behind a task: the `Runner` of the process that owns the device."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from serving.common.files import compute_file_sha256
from serving.engine.inputs import BACKBONE, CLASSIFIER, DETECTOR, HEAD, Task
from serving.engine.scheduler import Scheduler
from serving.errors import UserError, format_error
from serving.runtime.batching import Tensor, Tensors
from serving.runtime.model_card import DETECTOR_FILE, ModelCard
from serving.runtime.providers import Device
from serving.runtime.session import Session

# A nominal cost for the face networks, which only selects batch sizes.
_FACE_NETWORK_MULTIPLY_ADDS = 200_000_000
# A face embedder has small feature maps and large weights, which a batch reads only once.
_EMBEDDER_CPU_BATCH_SIZE = 4


class Engine:
    """A set of named networks on one device, and the scheduler that feeds them."""

    def __init__(
        self,
        sessions: dict[str, Session],
        device: Device,
        input_shape: tuple[int, int, int],
        scheduler: Scheduler,
    ) -> None:
        self.device = device
        self._sessions, self._input_shape = sessions, input_shape
        self._main_session = sessions.get(CLASSIFIER) or sessions.get(BACKBONE)
        self._scheduler = scheduler

    @classmethod
    def from_model(
        cls,
        path: Path,
        content: bytes,
        card: ModelCard,
        device: Device,
        scheduler: Scheduler,
        *,
        is_split: bool,
    ) -> Self:
        """Open the exported model whose file at `path` holds `content`."""
        open_session = partial(Session, multiply_adds=card.multiply_adds, allow_fp16=True)
        sessions = {}
        if card.faces:
            detector = _find_detector(path, card.faces.detector_sha256)
            sessions[DETECTOR] = _open_detector(detector, device)
            open_session = partial(open_session, min_cpu_batch_size=_EMBEDDER_CPU_BATCH_SIZE)
        try:
            if is_split:
                import onnx

                from serving.runtime.model_parts import split_model

                backbone, head = split_model(onnx.load_from_string(content))
                sessions[BACKBONE] = open_session(backbone.SerializeToString(), device)
                sessions[HEAD] = Session(head.SerializeToString(), "cpu")
            else:
                sessions[CLASSIFIER] = open_session(content, device)
        except Exception as error:  # protobuf, onnx and onnxruntime each raise their own types.
            raise UserError(f"{path}: invalid model: {format_error(error)}") from error
        return cls(sessions, device, card.shape, scheduler)

    @classmethod
    def from_face_models(cls, detector: Path, embedder: bytes | None, device: Device) -> Self:
        """Open a YuNet file and, if given, the result of `build_embedder_graph`."""
        from serving.faces.alignment import CROP_SHAPE

        sessions = {DETECTOR: _open_detector(detector, device)}
        if embedder:
            sessions[BACKBONE] = Session(
                embedder,
                device,
                multiply_adds=_FACE_NETWORK_MULTIPLY_ADDS,
                min_cpu_batch_size=_EMBEDDER_CPU_BATCH_SIZE,
                allow_fp16=True,
            )
        return cls(sessions, device, CROP_SHAPE, Scheduler(uses_gpu=bool(device.accelerators)))

    @property
    def precision(self) -> str:
        return self._main_session.precision if self._main_session else "as exported"

    @property
    def description(self) -> str:
        """The device, and the precision that is running now or the reason for a fallback."""
        if not (self.device.accelerators and self._main_session):
            reason = self.device.fallback_reason
            return f"{self.device.name} ({reason})" if reason else self.device.name
        gpu_count = len(self.device.accelerators)
        devices = self.device.name + (f" x{gpu_count}" if gpu_count > 1 else "")
        return f"{devices} ({self._main_session.describe_precision()})"

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        return self._sessions[network].run(rows)

    def map[Item, Result](
        self,
        task: Task[Item, Result],
        items: Iterable[Item],
        is_input_idle: Callable[[], bool] = lambda: False,
    ) -> Iterator[Result]:
        """Run `task` over `items` on every core, and yield the results in order."""
        # For faces, a chunk's cost can jump a thousandfold from cache hits to misses.
        max_chunk_size = 32 if DETECTOR in self._sessions else 256
        return self._scheduler.map(
            task, self, items, max_chunk_size=max_chunk_size, is_input_idle=is_input_idle
        )

    def warm_up(self) -> None:
        """Run every input shape once, so that no later image pays for a first use."""
        if self._main_session:
            self._main_session.warm_up(np.zeros(self._input_shape, np.uint8))
        if detector := self._sessions.get(DETECTOR):
            from serving.faces.detection import INPUT_SIZES

            for width, height in INPUT_SIZES:
                detector.warm_up(np.zeros((height, width, 3), np.uint8))


def _open_detector(path: Path, device: Device) -> Session:
    from serving.faces.detector_graph import build_detector_graph

    return Session(build_detector_graph(path), device, multiply_adds=_FACE_NETWORK_MULTIPLY_ADDS)


def _find_detector(model_path: Path, expected_sha256: str) -> Path:
    path = model_path.with_name(DETECTOR_FILE)
    hint = "copy it from the directory that the model was exported to"
    if not path.is_file():
        raise UserError(f"{path}: missing, and a face model requires it: {hint}")
    if compute_file_sha256(path) != expected_sha256:
        raise UserError(f"{path}: not the detector that {model_path.name} was trained with: {hint}")
    return path
