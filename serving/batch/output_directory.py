"""An output directory in which facecli replaces and removes only the files that it generated."""

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from serving.batch.manifest import GeneratedFile, OutputManifest, read_signature
from serving.common.file_names import truncate_name
from serving.common.files import compute_cache_key, lock_exclusively, write_atomically
from serving.errors import UserError

logger = logging.getLogger(__name__)

# The version of a byte-identical copy. Such a file is kept if its source is deleted or modified.
EXACT_COPY_VERSION = "copy"

_LOCK_FILE = ".facecli-made.lock"


class OutputDirectory:
    """The generated files of one `kind`, each derived from a source image."""

    def __init__(self, manifest: OutputManifest, kind: str, input_paths: Iterable[Path]) -> None:
        self.path = manifest.directory
        self._manifest, self._kind = manifest, kind
        self._input_paths = [path.resolve() for path in input_paths]
        self._processed_sources: set[str] = set()
        self._current_names: set[str] = set()
        self._orphan_names: set[str] = set()
        self._previous_entries: defaultdict[str, list[GeneratedFile]] = defaultdict(list)
        for entry in self.list_entries():
            self._previous_entries[entry.source].append(entry)

    def mark_processed(self, source: Path) -> None:
        """Make the previous files of `source` stale, unless this run writes or reuses them."""
        self._processed_sources.add(str(source.resolve()))

    def reuse_file(self, name: str, source: Path, version: str) -> bool:
        """Mark the file as current and return True if a previous run generated the same one."""
        self.mark_processed(source)
        source = source.resolve()
        name = self._select_name(name, source)
        if is_up_to_date := self._is_up_to_date(name, source, version):
            self._current_names.add(name)
        return is_up_to_date

    def write_file(
        self, name: str, source: Path, version: str, write: Callable[[Path], object]
    ) -> str:
        """Call `write` with a temporary path unless the file is up to date, and return its name.

        If `name` is in use by another file, a hash is appended to its stem.
        """
        self.mark_processed(source)
        source = source.resolve()
        name = self._select_name(name, source)
        if not self._is_up_to_date(name, source, version):
            path = self.path / name
            if (target := path.parent.resolve()) != path.parent:
                raise UserError(
                    f"{path.parent}: expected a directory, got a symlink to {target}: "
                    "move or delete the symlink"
                )
            with write_atomically(path) as temporary_path:
                write(temporary_path)
            entry = GeneratedFile(
                path=name,
                kind=self._kind,
                source=str(source),
                source_signature=read_signature(source),
                version=version,
                signature=read_signature(path),
                inode=path.lstat().st_ino,
            )
            self._manifest.add_entry(entry)
        self._current_names.add(name)
        return name

    def list_entries(self) -> list[GeneratedFile]:
        return [entry for entry in self._manifest.entries.values() if entry.kind == self._kind]

    def remove_stale_files(self, source: Path | None = None) -> None:
        """Remove the stale files of `source` or, by default, of all processed or deleted sources.

        A resumed job skips completed images, so each one's stale files are removed as it completes.
        """
        if source is None:
            entries = self.list_entries()
        else:
            entries = self._previous_entries.pop(str(source.resolve()), [])
        parent_directories = set()
        for entry in filter(self._is_stale, entries):
            if self._is_orphaned_copy(entry):
                self._orphan_names.add(entry.path)
                continue
            path = self.path / entry.path
            path.unlink()
            self._manifest.remove_entry(entry)
            parent_directories.add(path.parent)
        for directory in parent_directories - {self.path}:
            with suppress(OSError):  # The directory is not empty.
                directory.rmdir()

    def log_orphans(self) -> None:
        if self._orphan_names:
            logger.info(
                "Kept %d copies in %s whose source was deleted or modified, such as %s.",
                len(self._orphan_names),
                self.path,
                min(self._orphan_names),
            )

    def _select_name(self, requested_name: str, source: Path) -> str:
        """Return the name of the existing file of `source`, or else the first unused name."""
        path = PurePosixPath(requested_name)
        stem, suffix = truncate_name(path.stem), truncate_name(path.suffix, 40)
        unused_name = None
        for attempt in count():
            hash_suffix = f"-{compute_cache_key(str(source), attempt)[:6]}" if attempt else ""
            name = str(path.with_name(f"{stem}{hash_suffix}{suffix}"))
            if self._is_replaceable(name, source):
                return name
            if not os.path.lexists(self.path / name):
                unused_name = unused_name or name
                if attempt:
                    break
        return unused_name or name

    def _is_replaceable(self, name: str, source: Path) -> bool:
        entry = self._manifest.entries.get(name)
        return (
            entry is not None
            and (entry.kind, entry.source) == (self._kind, str(source))
            and self._manifest.is_unmodified(entry)
            and not self._is_orphaned_copy(entry)
        )

    def _is_up_to_date(self, name: str, source: Path, version: str) -> bool:
        entry = self._manifest.entries.get(name)
        return (
            entry is not None
            and (entry.version, entry.source_signature) == (version, read_signature(source))
            and self._manifest.is_unmodified(entry)
        )

    def _is_stale(self, entry: GeneratedFile) -> bool:
        if entry.is_moved or entry.path in self._current_names:
            return False
        source = Path(entry.source)
        is_source_deleted = not read_signature(source) and any(
            map(source.is_relative_to, self._input_paths)
        )
        is_obsolete = is_source_deleted or entry.source in self._processed_sources
        return is_obsolete and self._manifest.is_unmodified(entry)

    def _is_orphaned_copy(self, entry: GeneratedFile) -> bool:
        """Return whether the file may be the only remaining copy of its source's content."""
        source = Path(entry.source)
        if entry.version != EXACT_COPY_VERSION or read_signature(source) == entry.source_signature:
            return False
        return not (source.is_file() and filecmp.cmp(source, self.path / entry.path, shallow=False))


@contextmanager
def open_output_directory(
    manifest: OutputManifest, kind: str, input_paths: Iterable[Path]
) -> Iterator[OutputDirectory]:
    """Lock the directory, and remove its stale files if the block succeeds.

    `kind` is stored in the manifest and prefixes error messages. The CLI passes its option's name.
    """
    directory = manifest.directory
    if directory.is_file():
        raise UserError(f"{kind} {directory}: expected a directory, got a file")
    directory.mkdir(parents=True, exist_ok=True)
    lock_error = f"{kind} {directory}: locked by another running job"
    with lock_exclusively(directory / _LOCK_FILE, lock_error):
        manifest.load_entries()  # Another job may have appended entries before the lock was held.
        manifest.detect_moves()
        manifest.compact_file()
        output_directory = OutputDirectory(manifest, kind, input_paths)
        yield output_directory
        output_directory.remove_stale_files()
        manifest.compact_file()
        output_directory.log_orphans()
