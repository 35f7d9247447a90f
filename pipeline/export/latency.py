"""Measure the latency of exported model files."""

import time
from collections.abc import Sequence
from pathlib import Path

from serving.media.decoding import Pixels
from serving.runtime.session import Session

_ROUND_COUNT = 5


def measure_latencies_ms(paths: Sequence[Path], batch: Pixels) -> list[float]:
    """Return each file's minimum time for `batch` on one CPU thread.

    The runs are interleaved, so that a load spike affects all files equally.
    """
    sessions = [Session(path.read_bytes(), "cpu") for path in paths]

    def measure_run_ms(session: Session) -> float:
        start_time = time.perf_counter()
        session.run(batch)
        return 1000 * (time.perf_counter() - start_time)

    rounds = [[measure_run_ms(session) for session in sessions] for _ in range(_ROUND_COUNT)]
    return [min(durations) for durations in zip(*rounds, strict=True)]
