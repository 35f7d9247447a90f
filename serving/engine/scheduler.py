"""Runs a task over a stream of inputs, in order and on every core."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from serving.common.parallel import get_cpu_count, map_in_order
from serving.engine.inputs import Runner, Task
from serving.engine.workers import WorkerPool, run_timed

type SchedulerMode = Literal["auto", "threads", "staged"]

# Long enough to amortize a chunk's overhead, and short enough to balance the cores.
_MIN_CHUNK_CPU_SECONDS = 0.04
# Each step is faster on consecutive images, while its code and weights are in the CPU's caches. A
# job's chunks therefore grow, but its last one idles the other cores for only a small fraction.
_MAX_CHUNK_CPU_SECONDS = 0.4
_MAX_CHUNK_JOB_FRACTION = 0.07
# Above this rate, threads contend for the GIL, which Pillow holds for most of a tiny image.
_GIL_BOUND_ITEMS_PER_SECOND = 1500
_MIN_MEASUREMENT_SECONDS = 0.15
# A shorter job would finish before its worker processes had started.
_MIN_STAGED_GPU_ITEMS = 32
# A worker is idle while the GPU runs its tensors, so extra workers keep the cores busy.
_GPU_WORKERS_PER_CPU = 1.5


class ChunkSizer:
    """Adapts the number of inputs per task call to their measured cost."""

    def __init__(self, max_size: int) -> None:
        self.size = 1
        self._max_size = max_size

    def record(self, item_count: int, cpu_seconds: float, job_seconds: float = 0) -> None:
        """Record one chunk. `job_seconds` is the elapsed time of the job that it belongs to."""
        target_seconds = min(_MAX_CHUNK_JOB_FRACTION * job_seconds, _MAX_CHUNK_CPU_SECONDS)
        target_seconds = max(target_seconds, _MIN_CHUNK_CPU_SECONDS)
        affordable = int(item_count * target_seconds / max(cpu_seconds, 1e-6))
        self.size = max(1, min(affordable, 2 * self.size, self._max_size))


class Scheduler:
    """Runs tasks on threads, or in the staged mode, in which worker processes decode.

    "auto" starts on threads and moves to the staged mode where that is faster: on a GPU, and on a
    CPU when the measured rate shows that the threads are bound by the GIL. It is thread-safe.
    """

    def __init__(
        self,
        *,
        uses_gpu: bool = False,
        mode: SchedulerMode = "auto",
        cpu_count: int | None = None,
    ) -> None:
        self._cpu_count = cpu_count or get_cpu_count()
        self._thread_count = round(self._cpu_count * (_GPU_WORKERS_PER_CPU if uses_gpu else 1))
        self._uses_gpu, self._mode = uses_gpu, mode
        self._pool: WorkerPool | None = None
        self._pool_lock = threading.Lock()

    def map[Item, Result](
        self,
        task: Task[Item, Result],
        runner: Runner,
        items: Iterable[Item],
        *,
        max_chunk_size: int = 256,
        is_input_idle: Callable[[], bool] = lambda: False,
    ) -> Iterator[Result]:
        """Yield one result per item. `is_input_idle` returns True if the next item may block."""
        sizer, start_time = ChunkSizer(max_chunk_size), time.perf_counter()
        pool = self._get_pool(task) if self._mode == "staged" else None

        def generate_chunks() -> Iterator[list[Item]]:
            nonlocal pool
            chunk: list[Item] = []
            for item_count, item in enumerate(items, 1):
                chunk.append(item)
                if len(chunk) >= sizer.size or is_input_idle():
                    if not pool and self._should_stage(item_count, start_time):
                        pool = self._get_pool(task)
                    yield chunk
                    chunk = []
            if chunk:
                yield chunk

        def run_chunk(chunk: Sequence[Item]) -> list[Result]:
            # In "auto" mode, threads continue to do the work while the workers start.
            outcome = pool and pool.run(task, runner, chunk, block=self._mode == "staged")
            results, cpu_seconds = outcome or run_timed(task, runner, chunk)
            sizer.record(len(chunk), cpu_seconds, time.perf_counter() - start_time)
            return results

        for results in map_in_order(
            run_chunk, generate_chunks(), self._thread_count, is_input_idle
        ):
            yield from results

    def _should_stage(self, item_count: int, start_time: float) -> bool:
        if self._mode == "threads" or self._cpu_count == 1:
            return False
        if self._uses_gpu:
            return item_count >= _MIN_STAGED_GPU_ITEMS
        seconds = time.perf_counter() - start_time
        is_gil_bound = item_count > _GIL_BOUND_ITEMS_PER_SECOND * seconds
        return seconds > _MIN_MEASUREMENT_SECONDS and is_gil_bound

    def _get_pool(self, task: Task[Any, Any]) -> WorkerPool:
        with self._pool_lock:
            if self._pool is None or self._pool.has_failed:
                self._pool = WorkerPool(self._thread_count, task)
            return self._pool
