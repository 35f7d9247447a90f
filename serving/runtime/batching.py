"""A queue that merges concurrent inference requests into batches."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

type Tensor = NDArray[Any]
type Tensors = Sequence[Tensor] | Tensor  # the rows of a batch, all of one shape


class BatchExecutor(Protocol):
    batch_size: int

    def run(self, rows: Tensors) -> list[Tensor]: ...


class BatchQueue:
    """Runs each executor on a thread of its own, with whatever rows are queued when it is idle.

    No timer delays a batch. Under load, a full batch accumulates while the previous one runs.
    """

    def __init__(self, executors: Sequence[BatchExecutor]) -> None:
        self._rows = _PendingRows()
        for executor in executors:
            threading.Thread(target=_run_batches, args=(self._rows, executor), daemon=True).start()
        weakref.finalize(self, self._rows.close)

    def run(self, rows: Tensors) -> list[Tensor]:
        """Block until every row has run, and return each output with one row per input row."""
        request = _Request(rows)
        self._rows.put(request)
        parts = [part.result() for part in request.parts.result()]
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))


type _Outputs = Future[list[Tensor]]


@dataclass(slots=True)
class _Request:
    rows: Tensors  # those not yet assigned to a batch
    assigned: list[_Outputs] = field(default_factory=list)
    parts: Future[list[_Outputs]] = field(default_factory=Future)  # set once all are assigned


class _PendingRows:
    def __init__(self) -> None:
        self._requests: deque[_Request] = deque()
        self._condition = threading.Condition()
        self._is_closed = False

    def put(self, request: _Request) -> None:
        with self._condition:
            self._requests.append(request)
            self._condition.notify_all()

    def take(self, max_rows: int) -> list[tuple[Tensors, _Outputs]]:
        """Block until there are rows, and take up to `max_rows`. Return nothing once closed."""
        parts: list[tuple[Tensors, _Outputs]] = []
        with self._condition:
            self._condition.wait_for(lambda: self._requests or self._is_closed)
            while self._requests and max_rows:
                request = self._requests[0]
                rows, request.rows = request.rows[:max_rows], request.rows[max_rows:]
                max_rows -= len(rows)
                request.assigned.append(Future())
                parts.append((rows, request.assigned[-1]))
                if not len(request.rows):
                    self._requests.popleft()
                    request.parts.set_result(request.assigned)
        return parts

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()


def _run_batches(pending: _PendingRows, executor: BatchExecutor) -> None:
    while parts := pending.take(executor.batch_size):
        try:
            outputs = executor.run([row for rows, _ in parts for row in rows])
        except Exception as error:
            for _, future in parts:
                future.set_exception(error)
            continue
        start = 0
        for rows, future in parts:
            future.set_result([output[start : start + len(rows)] for output in outputs])
            start += len(rows)
