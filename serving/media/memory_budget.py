"""Admission control that bounds the memory of concurrent decodes."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serving.common.parallel import get_cpu_count
from serving.limits import MAX_DECODE_BYTES_PER_CPU, MAX_DECODE_MEMORY_FRACTION

_CGROUP_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryBudget:
    """A semaphore counted in bytes, which admits threads in arrival order.

    A request that does not fit is admitted once no running thread holds a reservation. An image
    above `capacity_bytes` is therefore decoded alone, and nested reservations cannot deadlock.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._condition = threading.Condition()
        self._bytes_by_thread: Counter[int] = Counter()
        self._waiting_threads: list[int] = []

    @property
    def reserved_bytes(self) -> int:
        with self._condition:
            return self._bytes_by_thread.total()

    @property
    def waiting_count(self) -> int:
        return len(self._waiting_threads)

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` is admitted, and hold it until the context exits."""
        thread_id = threading.get_ident()
        with self._condition:
            self._waiting_threads.append(thread_id)
            self._condition.notify_all()
            try:
                self._condition.wait_for(lambda: self._can_admit(thread_id, byte_count))
                self._bytes_by_thread[thread_id] += byte_count
            finally:
                self._waiting_threads.remove(thread_id)
                self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._bytes_by_thread -= Counter({thread_id: byte_count})
                self._condition.notify_all()

    def _can_admit(self, thread_id: int, byte_count: int) -> bool:
        # Threads that hold a reservation have priority, because only they can release memory.
        blocked_holders = [t for t in self._waiting_threads if t in self._bytes_by_thread]
        if thread_id != (blocked_holders or self._waiting_threads)[0]:
            return False
        has_capacity = self._bytes_by_thread.total() + byte_count <= self.capacity_bytes
        return has_capacity or len(blocked_holders) == len(self._bytes_by_thread)


def _compute_decode_capacity() -> int:
    memory_limits = []
    if hasattr(os, "sysconf"):
        memory_limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _CGROUP_MEMORY_FILES:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or holds "max".
            memory_limits.append(int(Path(name).read_text()))
    capacities = [int(MAX_DECODE_MEMORY_FRACTION * limit) for limit in memory_limits]
    return min([MAX_DECODE_BYTES_PER_CPU * get_cpu_count(), *capacities])


decode_budget = MemoryBudget(_compute_decode_capacity())
