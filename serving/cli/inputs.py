"""Discovery of a command's input images, from its arguments or from stdin."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from queue import Queue

from serving.errors import UserError
from serving.media import s3
from serving.media.discovery import ImageScanner, InputFile

_STDIN = Path("-")
_MAX_QUEUED_INPUTS = 4096


class StreamingInputs:
    """Reads inputs ahead on a thread, so that a consumer can tell when the next one would block."""

    def __init__(self, inputs: Iterator[InputFile]) -> None:
        self._queue: Queue[InputFile | Exception | None] = Queue(_MAX_QUEUED_INPUTS)
        threading.Thread(target=self._read_inputs, args=(inputs,), daemon=True).start()

    def __iter__(self) -> Iterator[InputFile]:
        while item := self._queue.get():
            if isinstance(item, Exception):
                raise item
            yield item

    def is_idle(self) -> bool:
        return self._queue.empty()

    def _read_inputs(self, inputs: Iterator[InputFile]) -> None:
        try:
            for item in inputs:
                self._queue.put(item)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)


def parse_paths(arguments: list[str] | None) -> list[Path]:
    """Parse local paths and S3 URIs. They are taken as text, because `Path` collapses `//`."""
    return [s3.parse_path(argument) for argument in arguments or ()]


def find_inputs(
    paths: list[Path], scanner: ImageScanner, allow_s3: bool = False, *, count: bool = True
) -> tuple[Iterable[InputFile], int | None]:
    """Return a lazy iterable of the images and their count, if requested and known in advance."""
    if not paths and sys.stdin.isatty():
        raise UserError("no input: pass files or directories as arguments, or paths on stdin")
    paths = paths or [_STDIN]
    for path in paths:
        if not (path == _STDIN or s3.is_s3(path) or os.path.lexists(path)):
            raise UserError(f"{path}: no such file or directory")

    def find_images(path: Path) -> Iterator[InputFile]:
        if not s3.is_s3(path):
            return scanner.find([path])
        if not allow_s3:
            raise UserError(
                f"{s3.format_path(path)}: S3 input requires `predict --ray` "
                "without --sort-into, --annotate or --xmp"
            )
        return s3.list_images(path, scanner)

    roots = chain.from_iterable(_read_stdin_paths() if path == _STDIN else [path] for path in paths)
    inputs = chain.from_iterable(map(find_images, roots))
    first_input = next(inputs, None)
    if first_input is None:
        names = ", ".join("stdin" if path == _STDIN else s3.format_path(path) for path in paths[:3])
        message = f"{names}: no images found: expected image files or directories of images."
        raise UserError(" ".join([message, *scanner.format_notes()]))
    if _STDIN in paths:
        return StreamingInputs(chain([first_input], inputs)), None
    if not count or any(map(s3.is_s3, paths)):
        return chain([first_input], inputs), None
    # A second traversal is cheap, and keeps memory constant in the number of files.
    return chain([first_input], inputs), sum(1 for _ in ImageScanner().find(paths))


def _read_stdin_paths() -> Iterator[Path]:
    # A separate buffer: Python aborts at exit if a daemon thread is blocked in `sys.stdin.buffer`.
    with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
        for line in lines:
            text = os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n")
            if text.strip():
                yield s3.parse_path(text)
