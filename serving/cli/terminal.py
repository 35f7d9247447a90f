"""Log messages and progress bars. They go to stderr, so that stdout holds only results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from serving.common.console import escape_control_characters
from serving.common.progress import Advance, progress_reporter


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(record.getMessage()), file=sys.stderr, flush=True)


def configure_terminal() -> None:
    for package in ("serving", "pipeline"):
        logger = logging.getLogger(package)
        logger.handlers = [_StderrHandler()]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    if sys.stderr.isatty():
        progress_reporter.set(_show_progress_bar)


@contextmanager
def _show_progress_bar(task: str, total: int | None, initial_count: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task(task, total=total, completed=initial_count)
        yield lambda amount: bar.advance(task_id, amount)
