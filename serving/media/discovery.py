"""Discovery of the images under files and directories, in a deterministic order."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from serving.media.decoding import FORMATS

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif", ".bmp"}
    | {".heic", ".heif", ".hif", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"}
)
# In lowercase: the metadata, trash and snapshots of operating systems and NAS devices.
IGNORED_NAMES = frozenset(
    {"__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"lost+found", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
)


@dataclass(frozen=True, slots=True)
class InputFile:
    """An image to read or, if `error` is set, a path that could not be scanned."""

    path: Path
    error: str | None = None
    # The scanner joins strings, because `str(path)` takes longer than the rest of the scan.
    known_text: str | None = field(default=None, compare=False, repr=False)

    @property
    def path_text(self) -> str:
        return self.known_text or str(self.path)


@dataclass
class ImageScanner:
    """Scans directories recursively, and counts the non-image files by suffix."""

    skipped_suffixes: Counter[str] = field(default_factory=Counter)

    def find(self, paths: Iterable[Path]) -> Iterator[InputFile]:
        """Yield the images under each directory, and each file in `paths` regardless of suffix."""
        for path in paths:
            if path.is_dir():
                yield from self._scan_directory(path, frozenset())
            else:
                yield InputFile(path)

    def count_skipped_file(self, path: Path) -> None:
        self.skipped_suffixes[path.suffix.lower() or "without a suffix"] += 1

    def format_skipped_files(self) -> str:
        counts = ", ".join(f"{n} {suffix}" for suffix, n in self.skipped_suffixes.most_common(5))
        return f"Skipped {self.skipped_suffixes.total()} non-image files ({counts})."

    def format_notes(self) -> list[str]:
        """Return one message for each category of skipped files."""
        return [self.format_skipped_files()] if self.skipped_suffixes else []

    def _scan_directory(
        self, directory: Path, ancestor_ids: frozenset[tuple[int, int]]
    ) -> Iterator[InputFile]:
        try:
            status = directory.stat()
            with os.scandir(directory) as listing:
                entries = sorted((entry.name, _is_directory(entry)) for entry in listing)
        except OSError as error:
            yield InputFile(directory, f"cannot read the directory: {error.strerror}")
            return
        directory_id = (status.st_dev, status.st_ino)
        if directory_id in ancestor_ids:
            yield InputFile(directory, "symbolic link to an ancestor directory")
            return
        prefix = str(directory / "_")[:-1]
        for name, is_directory in entries:
            if is_ignored_name(name):
                continue
            path = Path(text := prefix + name)
            if is_directory:
                yield from self._scan_directory(path, ancestor_ids | {directory_id})
            elif _is_image_file(path, name):
                yield InputFile(path, None, text)
            elif not path.exists():
                yield InputFile(path, "broken symbolic link")
            else:
                self.count_skipped_file(path)


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is hidden or in `IGNORED_NAMES`."""
    return name.startswith(".") or name.lower() in IGNORED_NAMES


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _is_image_file(path: Path, name: str) -> bool:
    # Other suffixes are not sniffed: a RAW file is a TIFF whose first frame is a thumbnail.
    if "." in name:  # `path.suffix` would parse the whole path.
        return name[name.rindex(".") :].lower() in IMAGE_SUFFIXES
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:  # The decoder applies the actual limit.
        return True
    except Exception:  # Pillow's plugins raise many types on other files.
        return False
