"""The server's queue: threads that run queued images through a task, in chunks.

No timer delays a chunk. An idle thread takes its share of whatever is queued, so a single request
runs at once, and chunks grow with the load.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from serving.engine.scheduler import ChunkSizer
from serving.errors import ImageError
from serving.http import metrics
from serving.http.responses import create_overload_error

_MAX_CHUNK_SIZE = 32


class _Job(NamedTuple):
    item: Any
    process: Callable[[list[Any]], Sequence[Any]]
    is_cancelled: Callable[[], bool]
    future: asyncio.Future[Any]


class Batcher:
    def __init__(self, thread_count: int, max_pending: int) -> None:
        self._max_pending = max_pending
        self._pending_count = 0  # used only on the event loop
        self._sizer = ChunkSizer(_MAX_CHUNK_SIZE)
        self._condition = threading.Condition(threading.Lock())  # guards the next two
        self._queue: deque[_Job] = deque()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._run_worker, daemon=True) for _ in range(thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def check_capacity(self) -> None:
        if self._pending_count >= self._max_pending:
            raise create_overload_error(f"the queue is at its limit of {self._max_pending} images")

    async def submit[Item, Result](
        self,
        items: Sequence[Item],
        process: Callable[[list[Item]], Sequence[Result]],
        is_cancelled: Callable[[], bool],
    ) -> list[Result | ImageError]:
        """Return one result per item. Only items with an equal `process` share a chunk."""
        self.check_capacity()
        loop = asyncio.get_running_loop()
        jobs = [_Job(item, process, is_cancelled, loop.create_future()) for item in items]
        self._add_pending(len(jobs))
        with self._condition:
            self._queue.extend(jobs)
            self._condition.notify(len(jobs))
        try:
            results = [await job.future for job in jobs]
        finally:
            self._add_pending(-len(jobs))
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, ImageError):
                raise result
        return results

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _add_pending(self, count: int) -> None:
        self._pending_count += count
        metrics.QUEUED_IMAGES.set(self._pending_count)

    def _run_worker(self) -> None:
        while self._process_chunk(self._take_chunk()):
            pass

    def _take_chunk(self) -> list[_Job]:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return []
            size = min(self._sizer.size, math.ceil(len(self._queue) / len(self._threads)))
            chunk = [self._queue.popleft()]
            while len(chunk) < size and self._queue[0].process == chunk[0].process:
                chunk.append(self._queue.popleft())
            return chunk

    def _process_chunk(self, chunk: list[_Job]) -> bool:
        """Resolve the jobs' futures, and return whether there were any."""
        jobs = []
        for job in chunk:
            if job.is_cancelled():
                _resolve_jobs([job], [ImageError("the client disconnected")])
            else:
                jobs.append(job)
        if jobs:
            metrics.BATCH_SIZE.observe(len(jobs))
            start_time = time.thread_time()
            try:
                results = jobs[0].process([job.item for job in jobs])
            except Exception as error:
                results = [error] * len(jobs)
            self._sizer.record(len(jobs), time.thread_time() - start_time)
            _resolve_jobs(jobs, results)
        return bool(chunk)


def _resolve_jobs(jobs: list[_Job], results: Sequence[Any]) -> None:
    """Wake the event loop once for a whole chunk."""

    def set_results() -> None:
        for job, result in zip(jobs, results, strict=True):
            if not job.future.cancelled():
                job.future.set_result(result)

    jobs[0].future.get_loop().call_soon_threadsafe(set_results)
