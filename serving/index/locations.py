"""The identity of image files in the index, and detection of deleted ones."""

import os
import stat
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

# A newer file can change again without its coarse timestamps showing it.
_MIN_FILE_AGE_NS = 2_000_000_000


class FileLocation(NamedTuple):
    path: bytes  # absolute, without symbolic links; bytes, because it need not be UTF-8
    mount_point: bytes
    signature: str | None  # None if it cannot identify the content yet


class FileLocator:
    """Resolves paths, with one `lstat` per file. It assumes that directories do not move."""

    def __init__(self) -> None:
        self._locate_directory = cache(_locate_directory)
        self._now_ns = int(time.time() * 1e9)

    def locate(self, path: str) -> FileLocation:
        """`path` is the text of a `Path`. Raise OSError if the file is inaccessible."""
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            path = os.path.realpath(path, strict=True)
            status = os.lstat(path)
        name_start = path.rfind(os.sep) + 1
        prefix, mount_point = self._locate_directory(path[:name_start])
        mtime_ns, ctime_ns = status.st_mtime_ns, status.st_ctime_ns
        signature = None
        # A camera with a wrong clock can date a file in the future.
        if min(abs(self._now_ns - mtime_ns), self._now_ns - ctime_ns) > _MIN_FILE_AGE_NS:
            signature = f"{status.st_ino} {status.st_size} {mtime_ns} {ctime_ns}"
        return FileLocation(prefix + os.fsencode(path[name_start:]), mount_point, signature)


def is_mounted(mount_point: bytes) -> bool:
    # On Windows, `ismount` accepts the root of any drive letter.
    return os.path.ismount(mount_point) and os.path.lexists(mount_point)


def is_deleted(path: bytes) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _locate_directory(directory: str) -> tuple[bytes, bytes]:
    """Return the resolved directory with a trailing separator, and its mount point."""
    resolved = Path(directory).resolve()
    mount_point = next(filter(os.path.ismount, (resolved, *resolved.parents)))
    return os.fsencode(resolved / "_")[:-1], os.fsencode(mount_point)
