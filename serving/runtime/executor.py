"""Execution of one graph, at one input shape, on one accelerator.

onnxruntime's CUDA provider keeps only the last shape's cuDNN plan for each convolution, so a
session here never sees a second shape: a short batch is padded to the full batch size.
"""

import logging
import re
import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnxruntime as ort

from serving.errors import UserError, format_error
from serving.runtime import fp16
from serving.runtime.batching import Tensor, Tensors
from serving.runtime.providers import Provider

logger = logging.getLogger(__name__)

FP16_CHECK_ROWS = 64
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|smaller than requested bytes|out of memory|ALLOC(ATION)?_FAILED"
)


class Executor:
    """Runs in fp32 until fp16 has matched it on the first `FP16_CHECK_ROWS` real inputs.

    `load_fp16_graph` is None for a graph that stays in fp32. `run_slots` bounds the concurrent
    runs on the accelerator.
    """

    def __init__(
        self,
        graph: bytes,
        load_fp16_graph: Callable[[], bytes] | None,
        provider: Provider,
        example_row: Tensor,
        batch_size: int,
        run_slots: threading.Semaphore,
    ) -> None:
        self.batch_size = batch_size
        self.uses_fp16 = False
        self.fp32_reason: str | None = None  # why fp16 was rejected
        self._graph, self._load_fp16_graph, self._provider = graph, load_fp16_graph, provider
        self._example_row = np.zeros_like(example_row)
        self._run_slots = run_slots
        self._unchecked_rows = FP16_CHECK_ROWS if load_fp16_graph else 0

    def warm_up(self) -> None:
        """Open the sessions and build their cuDNN plans, without counting toward the fp16 check."""
        self._run_within_memory([self._example_row], is_real=False)

    def run(self, rows: Tensors) -> list[Tensor]:
        return self._run_within_memory(rows, is_real=True)

    def _run_within_memory(self, rows: Tensors, is_real: bool) -> list[Tensor]:
        while True:
            try:
                with self._run_slots:
                    parts = [
                        self._run_batch(rows[start : start + self.batch_size], is_real)
                        for start in range(0, len(rows), self.batch_size)
                    ]
                return list(map(np.concatenate, zip(*parts, strict=True)))
            except Exception as error:  # onnxruntime reports the cause only in the message.
                if not _OUT_OF_MEMORY.search(str(error)):
                    raise
                if self.batch_size == 1:
                    raise UserError(
                        f"GPU {self._provider.index} is out of memory at batch size 1: "
                        "free GPU memory, or use the CPU"
                    ) from None
            self.batch_size //= 2
            vars(self).pop("_fp32_session", None)
            vars(self).pop("_fp16_session", None)
            logger.warning("The GPU is out of memory: batch size reduced to %d.", self.batch_size)

    def _run_batch(self, rows: Tensors, is_real: bool) -> list[Tensor]:
        if self.uses_fp16:
            outputs = self._fp16_session.run(rows)
            # An input can overflow fp16 although the checked inputs did not.
            if all(np.isfinite(output).all() for output in outputs):
                return outputs
        outputs = self._fp32_session.run(rows)
        if self._unchecked_rows > 0:
            self._check_fp16(rows, outputs, is_real)
        return outputs

    def _check_fp16(self, rows: Tensors, expected: list[Tensor], is_real: bool) -> None:
        try:
            error = fp16.compute_max_error(expected, self._fp16_session.run(rows))
        except Exception as failure:  # The converter and onnxruntime each raise many types.
            self._reject_fp16(f"fp16 failed: {format_error(failure)[:200]}")
            return
        if not is_real:
            return
        if error <= fp16.MAX_ERROR:
            self._unchecked_rows -= len(rows)
            self.uses_fp16 = self._unchecked_rows <= 0
        else:
            self._reject_fp16(f"fp16 error {error:.3f} exceeds {fp16.MAX_ERROR}")

    def _reject_fp16(self, reason: str) -> None:
        self.fp32_reason, self._unchecked_rows = reason, 0
        vars(self).pop("_fp16_session", None)

    @cached_property
    def _fp32_session(self) -> _BoundSession:
        return self._bind_session(self._provider.open_session(self._graph))

    @cached_property
    def _fp16_session(self) -> _BoundSession:
        assert self._load_fp16_graph
        return self._bind_session(self._provider.open_session(self._load_fp16_graph(), fp16=True))

    def _bind_session(self, session: ort.InferenceSession) -> _BoundSession:
        batch = np.repeat(self._example_row[None], self.batch_size, axis=0)
        return _BoundSession(session, self._provider, batch)


class _BoundSession:
    """A session whose input and outputs are bound to buffers that every run reuses."""

    def __init__(self, session: ort.InferenceSession, provider: Provider, batch: Tensor) -> None:
        self._session, self._batch = session, batch
        self._input = ort.OrtValue.ortvalue_from_numpy(batch, provider.device, provider.index)
        self._binding = session.io_binding()
        self._binding.bind_ortvalue_input(session.get_inputs()[0].name, self._input)
        for output in session.get_outputs():
            self._binding.bind_output(output.name, provider.device, provider.index)

    def run(self, rows: Tensors) -> list[Tensor]:
        # The remaining rows of the buffer are padding, and their outputs are discarded.
        np.stack(list(rows), out=self._batch[: len(rows)])
        self._input.update_inplace(self._batch)
        self._session.run_with_iobinding(self._binding)
        return [output[: len(rows)] for output in self._binding.copy_outputs_to_cpu()]
