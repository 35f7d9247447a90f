"""Atomic writes, exclusive locks, file signatures and hashes."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from serving.errors import UserError


class FileSignature(NamedTuple):
    """The status fields that change when a file is rewritten or replaced."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_signature(path: Path) -> FileSignature:
    status = path.stat()
    return FileSignature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling path, and rename it to `path` if the block succeeds.

    The block creates a file or a directory there. A directory can replace only an empty one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_temporary_files(directory: Path) -> None:
    """Remove what a killed `write_atomically` left in `directory`. Needs exclusive access."""
    for temporary_path in directory.glob(".????????.partial*"):
        remove_path(temporary_path)


@contextmanager
def lock_exclusively(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold a file lock, or raise `UserError(error_message)` if another process holds it."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise UserError(error_message) from None
    with lock:
        yield


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_cache_key(*parts: object) -> str:
    """Hash `repr(parts)`. Stored ids depend on it, and so on the class names of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
