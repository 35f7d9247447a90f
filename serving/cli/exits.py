"""Exit codes, and conversion of expected exceptions to one-line messages."""

import atexit
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from serving.cli.terminal import configure_terminal
from serving.errors import UserError

logger = logging.getLogger(__name__)

EXIT_PARTIAL_FAILURE = 1
EXIT_CHECK_FAILED = 1
EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as shells report it


@contextmanager
def handle_errors() -> Iterator[None]:
    """Configure the process for a command, and map its exceptions to exit codes."""
    # Imports allocate many long-lived objects. Garbage collection passes over them, during import
    # and at exit, would take a fifth of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    configure_terminal()
    try:
        yield
    except UserError as error:
        logger.error("error: %s", error)
        sys.exit(EXIT_USAGE_ERROR)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        logger.error("error: %s%s", prefix, error.strerror or error)
        sys.exit(EXIT_USAGE_ERROR)
    except BaseException as error:
        if not _is_interrupt(error):
            raise
        sys.exit(EXIT_INTERRUPTED)


def _is_interrupt(error: BaseException | None) -> bool:
    """Search the exception chain, because an import can wrap KeyboardInterrupt in another error."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None
