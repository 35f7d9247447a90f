"""Ordered parallel work on threads, in bounded memory."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

_PENDING_ITEMS_PER_THREAD = 4


def get_cpu_count(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Return the CPUs available to this process, given its affinity and its cgroup's quota."""
    cpu_count = os.process_cpu_count() or 1
    # Without a container limit, the file is absent or its quota is "max".
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        return min(cpu_count, math.ceil(quota / period))
    return cpu_count


def map_in_order[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    is_input_idle: Callable[[], bool] = lambda: False,
) -> Iterator[Result]:
    """Apply `function` on threads, and yield the results in the order of `items`.

    `is_input_idle` returns True when the next item may block; pending results are then yielded
    first. `Executor.map` cannot do that, because it fills its buffer before the first result.
    """
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    max_pending = thread_count * _PENDING_ITEMS_PER_THREAD
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) >= max_pending or pending[0].done() or is_input_idle()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
