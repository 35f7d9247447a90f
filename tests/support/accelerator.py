"""The GPU code path on the CPU provider, with a record of every batch that it runs."""

from typing import NamedTuple

import pytest

from serving.runtime.nvidia import find_driver
from serving.runtime.providers import Device, Provider

_DRIVER = find_driver()
requires_gpu = pytest.mark.skipif(not (_DRIVER and _DRIVER.gpus), reason="there is no NVIDIA GPU")
requires_no_gpu = pytest.mark.skipif(bool(_DRIVER and _DRIVER.gpus), reason="there is a GPU")


class BatchRecord(NamedTuple):
    session: object
    input_name: str
    shape: tuple[int, ...]
    fp16: bool


class RecordingProvider(Provider):
    """Calls `before_run(record)`, if given, before each batch."""

    def __init__(self, before_run=None):
        super().__init__()
        vars(self).update(batches=[], before_run=before_run or (lambda record: None))

    def open_session(self, graph, *, thread_count=1, fp16=False):
        session = super().open_session(graph)
        create_binding, run = session.io_binding, session.run_with_iobinding

        def create_recorded_binding():
            binding = create_binding()
            bind_input = binding.bind_ortvalue_input

            def bind_recorded_input(name, value):
                binding.record = BatchRecord(session, name, tuple(value.shape()), fp16)
                bind_input(name, value)

            binding.bind_ortvalue_input = bind_recorded_input
            return binding

        def run_recorded(binding):
            self.before_run(binding.record)
            self.batches.append(binding.record)
            run(binding)

        session.io_binding, session.run_with_iobinding = create_recorded_binding, run_recorded
        return session


def create_device(*providers):
    return Device(providers or (RecordingProvider(),))
