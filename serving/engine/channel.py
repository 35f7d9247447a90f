"""Inference requests from a worker process to the process that owns the device."""

import pickle
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import numpy as np

from serving.engine.inputs import Runner
from serving.runtime.batching import Tensor, Tensors

_BUFFER_BYTES = 4 * 1024**2


class _RunMessage(NamedTuple):
    network: str
    shape: tuple[int, ...]
    dtype: str
    oversized_row: Tensor | None  # sent through the pipe, because it exceeds the buffer


class Channel:
    """One end of a pipe, and a shared-memory buffer that carries the input tensors.

    The worker's end is a `Runner`. One thread uses each end, so one request is in flight, and the
    buffer's size bounds the queued bytes.
    """

    def __init__(self, connection: Connection, buffer: Any) -> None:
        self.connection, self._buffer = connection, buffer

    def __reduce__(self) -> tuple[Any, ...]:
        # Only multiprocessing's own pickler can pass a RawArray to a starting process.
        return _load_channel, (bytes(ForkingPickler.dumps((self.connection, self._buffer))),)

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        first_row = rows[0]
        is_oversized = first_row.nbytes > _BUFFER_BYTES
        capacity = max(1, _BUFFER_BYTES // first_row.nbytes)
        parts = []
        for start in range(0, len(rows), capacity):
            part = rows[start : start + capacity]
            shape, dtype = (len(part), *first_row.shape), first_row.dtype.str
            request = _RunMessage(network, shape, dtype, part[0] if is_oversized else None)
            if not is_oversized:
                np.stack(list(part), out=self._view_rows(request))
            self.connection.send(request)
            if isinstance(reply := self.connection.recv(), Exception):
                raise reply
            parts.append(reply)
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def serve_requests(self, runner: Runner) -> Any:
        """Run the other end's requests until it sends another kind of message, and return that."""
        while isinstance(message := self.connection.recv(), _RunMessage):
            reply: list[Tensor] | Exception
            try:
                reply = runner.run(message.network, self._view_rows(message))
            except Exception as error:
                reply = make_picklable(error)
            self.connection.send(reply)
        return message

    def _view_rows(self, request: _RunMessage) -> Tensor:
        if request.oversized_row is not None:
            return request.oversized_row[None]
        return np.ndarray(request.shape, request.dtype, self._buffer)


def create_channel() -> tuple[Channel, Channel]:
    """Return both ends. Pass one to a new process, and then close its connection here."""
    # Unlike SharedMemory, a RawArray has no name to leak, and survives a full /dev/shm.
    buffer = RawArray("B", _BUFFER_BYTES)
    first, second = Pipe()
    return Channel(first, buffer), Channel(second, buffer)


def make_picklable(error: Exception) -> Exception:
    """Return `error`, or a RuntimeError with its message if it cannot cross a pipe."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # Pickling fails with arbitrary exception types.
        return RuntimeError(f"{type(error).__name__}: {error}")


def _load_channel(state: bytes) -> Channel:
    return Channel(*pickle.loads(state))
