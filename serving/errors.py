"""Errors that are shown to users."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An error that the user can fix. The CLI prints it as one line, without a traceback."""


class ImageError(UserError):
    """One image cannot be used. The message gives the reason, without the file name."""


class ImageTooLargeError(ImageError):
    """One image exceeds a limit in `serving.limits`."""


def format_error(error: Exception) -> str:
    """Return a library's error message as a single line."""
    return " ".join(str(error).split())


def strip_traceback(error: ImageError) -> ImageError:
    """Return a copy to store as a result. The traceback would keep the decoded pixels alive."""
    return copy.copy(error)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Translate a failed import into an installation hint."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"this requires the '{extra}' extra ({error.name} is not installed): "
            f'run `pip install ".[{extra}]"` in the facecli source directory'
        ) from error
