"""One ONNX graph, ready to run on the CPU or on every selected GPU."""

import os
import threading
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from serving.runtime.batching import BatchQueue, Tensor, Tensors
from serving.runtime.providers import Device, DeviceName, Provider, select_device

if TYPE_CHECKING:
    from serving.runtime.executor import Executor

# On a CPU, batching pays only until it hides the call overhead; larger batches spill the cache.
_CPU_BATCH_MULTIPLY_ADDS = 200_000_000
_MAX_CPU_BATCH_SIZE = 32
# A GPU batch is always padded, so these limits bound the latency of a single image.
_GPU_BATCH_MULTIPLY_ADDS = 50_000_000_000
_GPU_BATCH_BYTES = 16 * 1024**2
_MAX_GPU_BATCH_SIZE = 64
# Two runs let one graph's transfers overlap another's kernels.
_CONCURRENT_RUNS_PER_GPU = 2

_run_slots: defaultdict[Provider, threading.Semaphore] = defaultdict(
    partial(threading.Semaphore, _CONCURRENT_RUNS_PER_GPU)
)


class Session:
    """A graph with one input, whose outputs have one row per input row. It is thread-safe.

    On the CPU, a call runs on its caller's thread: one thread per core, each with its own images,
    is faster than splitting each image across cores. On a GPU, concurrent calls share batches.
    `multiply_adds`, the cost of one row, sets the batch size; `min_cpu_batch_size` bounds it.
    """

    def __init__(
        self,
        graph: Path | bytes,
        device: DeviceName | Device = "auto",
        *,
        multiply_adds: int = 0,
        min_cpu_batch_size: int = 1,
        allow_fp16: bool = False,
        thread_count: int = 1,
    ) -> None:
        self.device = select_device(device)
        self._multiply_adds = max(1, multiply_adds)
        self._executors: list[Executor] = []
        graph = graph.read_bytes() if isinstance(graph, Path) else graph
        if self.device.accelerators:
            from serving.runtime.fp16 import convert_to_fp16

            self._graph = graph
            allow_fp16 = allow_fp16 and os.environ.get("FACECLI_FP16") != "0"
            self._load_fp16_graph = cache(partial(convert_to_fp16, graph)) if allow_fp16 else None
            self._queues: dict[tuple[int, ...], BatchQueue] = {}
            self._queues_lock = threading.Lock()
        else:
            graph = _optimize_for_cpu(graph)
            self._cpu_session = Provider().open_session(graph, thread_count=thread_count)
            self._input_name = self._cpu_session.get_inputs()[0].name
            batch_size = min(_CPU_BATCH_MULTIPLY_ADDS // self._multiply_adds, _MAX_CPU_BATCH_SIZE)
            self._cpu_batch_size = max(batch_size, min_cpu_batch_size)

    @property
    def precision(self) -> str:
        """The precision that is running now: "fp16", or "as exported"."""
        return "fp16" if any(executor.uses_fp16 for executor in self._executors) else "as exported"

    def describe_precision(self) -> str:
        """Describe the precision that is running now on a GPU, and why it is not fp16."""
        if self.precision == "fp16":
            return "fp16"
        if reason := next((e.fp32_reason for e in self._executors if e.fp32_reason), None):
            return f"fp32: {reason}"
        return "fp32 until fp16 is checked on the first images" if self._load_fp16_graph else "fp32"

    def run(self, rows: Tensors) -> list[Tensor]:
        """Return the graph's outputs for one or more rows."""
        if self.device.accelerators:
            return self._get_queue(rows[0]).run(rows)
        size = self._cpu_batch_size
        parts = [
            self._cpu_session.run(None, {self._input_name: np.asarray(rows[start : start + size])})
            for start in range(0, len(rows), size)
        ]
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def warm_up(self, example_row: Tensor) -> None:
        """Do the one-time work for rows of this shape, so that no later call pays for it."""
        if self.device.accelerators:
            self._get_queue(example_row, warm_up=True)
        else:
            self.run([example_row])

    def _get_queue(self, row: Tensor, warm_up: bool = False) -> BatchQueue:
        with self._queues_lock:
            if row.shape not in self._queues:
                executors = [self._create_executor(p, row) for p in self.device.accelerators]
                if warm_up:
                    for executor in executors:
                        executor.warm_up()
                self._executors += executors
                self._queues[row.shape] = BatchQueue(executors)
            return self._queues[row.shape]

    def _create_executor(self, provider: Provider, row: Tensor) -> Executor:
        from serving.runtime.executor import Executor

        limit = min(_GPU_BATCH_MULTIPLY_ADDS // self._multiply_adds, _GPU_BATCH_BYTES // row.nbytes)
        batch_size = max(1, min(limit, _MAX_GPU_BATCH_SIZE))
        slots = _run_slots[provider]
        return Executor(self._graph, self._load_fp16_graph, provider, row, batch_size, slots)


def _optimize_for_cpu(graph: bytes) -> bytes:
    if b"PRelu" not in graph:  # Importing onnx would add a tenth to a short command's time.
        return graph
    import onnx

    from serving.runtime.graphs import rewrite_prelu

    model = onnx.load_from_string(graph)
    rewrite_prelu(model)
    return model.SerializeToString()
