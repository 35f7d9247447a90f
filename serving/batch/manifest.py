"""The record of the files that facecli generated in an output directory."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from serving.common.files import get_file_signature, write_atomically

MANIFEST_FILE = ".facecli-made.jsonl"


class GeneratedFile(NamedTuple):
    """One generated file. It is stored as a JSON array, so the field order is fixed."""

    path: str  # relative to the output directory
    kind: str
    source: str
    source_signature: str | None
    version: str  # identifies everything but the source that the content depends on
    signature: str | None  # None records a deletion
    inode: int
    is_moved: bool = False  # moved or renamed by the user, so never removed


_ENTRY_ADAPTER = TypeAdapter(GeneratedFile)


class OutputManifest:
    """The generated files of one directory. A file modified since then counts as the user's."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.entries: dict[str, GeneratedFile] = {}
        self._file_ids: set[tuple[int, str | None]] = set()
        self._path = self.directory / MANIFEST_FILE
        self.load_entries()

    def load_entries(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # A killed process can leave a truncated line.
                    self._index_entry(_ENTRY_ADAPTER.validate_python(json.loads(line)))

    def add_entry(self, entry: GeneratedFile) -> None:
        """Append `entry` to the file immediately, so that it survives an interruption."""
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self._index_entry(entry)

    def remove_entry(self, entry: GeneratedFile) -> None:
        self.add_entry(entry._replace(signature=None))

    def compact_file(self) -> None:
        """Rewrite the file with only the current entries."""
        with write_atomically(self._path) as temporary_path, temporary_path.open("w") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in self.entries.values())

    def find_missing_entries(self) -> list[GeneratedFile]:
        return [
            entry
            for entry in self.entries.values()
            if not read_signature(self.directory / entry.path)
        ]

    def detect_moves(self) -> None:
        """Update the entries of files moved within the directory; drop those of deleted files."""
        missing_entries = {
            (entry.inode, entry.signature): self.entries.pop(entry.path)
            for entry in self.find_missing_entries()
        }
        if not missing_entries:
            return
        for parent, _, names in os.walk(self.directory):
            for path in (Path(parent, name) for name in names):
                if entry := missing_entries.get((path.lstat().st_ino, read_signature(path))):
                    name = path.relative_to(self.directory).as_posix()
                    self.entries.setdefault(name, entry._replace(path=name, is_moved=True))

    def is_unmodified(self, entry: GeneratedFile) -> bool:
        path = self.directory / entry.path
        # If the parent was replaced by a symlink, the file is outside the output directory.
        return read_signature(path) == entry.signature and path.parent.resolve() == path.parent

    def is_generated(self, path: Path) -> bool:
        """Return whether `path` is a generated file of this directory, even if it was renamed."""
        path = Path(os.path.realpath(path.parent), path.name)
        if not path.is_relative_to(self.directory) or (signature := read_signature(path)) is None:
            return False
        entry = self.entries.get(path.relative_to(self.directory).as_posix())
        if entry is not None and entry.signature == signature:
            return True
        return (path.lstat().st_ino, signature) in self._file_ids

    def _index_entry(self, entry: GeneratedFile) -> None:
        path = Path(entry.path)
        if not entry.signature:
            self.entries.pop(entry.path, None)
        elif not path.anchor and ".." not in path.parts:
            self.entries[entry.path] = entry
            self._file_ids.add((entry.inode, entry.signature))


def read_signature(path: Path) -> str | None:
    """Return the signature of a file or symlink as manifests store it, or None if it is missing."""
    try:
        if path.is_symlink():
            return f"link to {path.readlink()}"
        signature = get_file_signature(path)
    except OSError:
        return None
    return f"{signature.size} bytes at {signature.mtime_ns}"
