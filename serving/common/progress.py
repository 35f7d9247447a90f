"""Progress reporting. It logs by default; the CLI substitutes a progress bar on a terminal."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta

logger = logging.getLogger(__name__)

type Advance = Callable[[int], None]
type ProgressReporter = Callable[[str, int | None, int], AbstractContextManager[Advance]]

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def _log_progress(task: str, total: int | None, initial_count: int) -> Iterator[Advance]:
    start_time = last_log_time = time.monotonic()
    count = initial_count

    def advance(amount: int) -> None:
        nonlocal count, last_log_time
        count += amount
        now = time.monotonic()
        if now - last_log_time < _LOG_INTERVAL_SECONDS or count == initial_count:
            return
        last_log_time = now
        if total is None:
            logger.info("%s: %d", task, count)
        else:
            seconds = round((now - start_time) * (total - count) / (count - initial_count))
            logger.info("%s: %d/%d, %s remaining", task, count, total, timedelta(seconds=seconds))

    yield advance


progress_reporter: ContextVar[ProgressReporter] = ContextVar("reporter", default=_log_progress)


def track_progress(
    task: str, total: int | None, *, done: int = 0, show: bool = True
) -> AbstractContextManager[Advance]:
    """Return a context that yields a function to call with each completed amount of work."""
    return progress_reporter.get()(task, total, done) if show else nullcontext(lambda _: None)
