"""The base prediction writer, and its use for stdout, pipes and devices."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from serving.batch.formats import LineFormatter, encode_utf8
from serving.common.predictions import Prediction
from serving.media.discovery import InputFile

# /dev/stdout can resolve to a regular file that the shell opened, which must not be replaced.
_STREAM_DIRECTORIES = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
# Not `sys.stdout`, which is redirected to stderr while Ray runs.
_STDOUT_DESCRIPTOR = 1
_FLUSH_INTERVAL_SECONDS = 0.1


class PredictionWriter:
    """Writes the predictions of one image at a time, and counts images and statuses."""

    def __init__(
        self, name: str, stream: BinaryIO, formatter: LineFormatter, commit_interval_seconds: float
    ) -> None:
        self.image_count = 0
        self.status_counts: Counter[str] = Counter()
        self.is_terminal = stream.isatty()
        self._name, self._stream, self._formatter = name, stream, formatter
        self._commit_interval_seconds = commit_interval_seconds
        self._last_commit_time = -math.inf

    def skip_completed(self, inputs: Iterable[InputFile]) -> Iterable[InputFile]:
        """Return the inputs whose predictions are not in the output yet. Call before `write`."""
        return inputs

    def write(self, predictions: Sequence[Prediction], flush: bool = False) -> None:
        """Write all predictions of one image. With `flush`, readers see them immediately."""
        text = "".join(map(self._formatter.format_line, predictions))
        if not self.image_count:
            text = self._formatter.header + text
        self.image_count += 1
        for prediction in predictions:
            self.status_counts[prediction.status] += 1
        try:
            self._append_lines(predictions[0].path, encode_utf8(text))
            if time.monotonic() - self._last_commit_time >= self._commit_interval_seconds:
                self._commit_lines()
                self._last_commit_time = time.monotonic()
            elif flush or self.is_terminal:
                self._stream.flush()
        except OSError as error:
            raise replace_filename(error, self._name) from error

    def _append_lines(self, image_path: str, lines: bytes) -> None:
        self._stream.write(lines)

    def _commit_lines(self) -> None:
        self._stream.flush()


def replace_filename(error: OSError, filename: str) -> OSError:
    """Return a copy of `error` that reports `filename` instead of a temporary path."""
    return OSError(error.errno, error.strerror or str(error), filename)


def is_file_output(output: Path | None) -> bool:
    """Return whether `output` is a regular file or an S3 object, not stdout, a pipe or a device."""
    if output is None or str(output) == "-" or output.parent in _STREAM_DIRECTORIES:
        return False
    return os.path.isfile(output) or not os.path.exists(output)  # noqa: PTH110, PTH113 (they never raise)


@contextmanager
def open_stream_writer(output: Path | None, formatter: LineFormatter) -> Iterator[PredictionWriter]:
    """Open a pipe or a device. None and `-` select stdout."""
    # A separate buffer for stdout, so that Python does not retry a failed write at exit.
    if output and str(output) != "-":
        name, stream = str(output), output.open("ab")
    else:
        name, stream = "stdout", open(_STDOUT_DESCRIPTOR, "wb", closefd=False)  # noqa: SIM115
    try:
        yield PredictionWriter(name, stream, formatter, _FLUSH_INTERVAL_SECONDS)
        try:
            stream.flush()
        except OSError as error:
            raise replace_filename(error, name) from error
    finally:
        with suppress(OSError):
            stream.close()
