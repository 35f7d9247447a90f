"""Extraction of zip and tar files: regular files only, inside one directory, within limits."""

import filecmp
import io
import logging
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from pipeline.datasets.readers.compression import DECOMPRESSION_ERRORS, open_decompressed
from pipeline.datasets.readers.directories import parse_split_name
from serving.common.progress import track_progress
from serving.errors import UserError
from serving.limits import ARCHIVE_ALLOWANCE_BYTES, MAX_ARCHIVE_EXPANSION, MAX_ARCHIVE_FILES
from serving.media.discovery import IMAGE_SUFFIXES, is_ignored_name

logger = logging.getLogger(__name__)

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_CHUNK_BYTES = 1 << 20
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
# The last three come from header fields with invalid values.
_ARCHIVE_ERRORS = (
    *DECOMPRESSION_ERRORS,
    tarfile.TarError,
    zipfile.BadZipFile,
    ValueError,
    OverflowError,
    RuntimeError,
)


class _ArchiveMember(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a link or a device


def is_archive(path: Path) -> bool:
    return (
        bool(_ARCHIVE_SUFFIX.search(path.name))
        and not is_ignored_name(path.name)
        and path.is_file()
    )


def compute_extraction_limit(archives: Sequence[Path]) -> int:
    compressed_bytes = sum(archive.stat().st_size for archive in archives)
    return max(ARCHIVE_ALLOWANCE_BYTES, MAX_ARCHIVE_EXPANSION * compressed_bytes)


def extract_and_merge_archives(archives: Sequence[Path], directory: Path, max_bytes: int) -> None:
    """Merge the parts of one download. cat.zip and train.zip become subdirectories."""
    if len(archives) == 1:
        extract_archive(archives[0], directory, max_bytes)
        return
    for archive in archives:
        staging_directory, name = directory / ".staging", _ARCHIVE_SUFFIX.sub("", archive.name)
        max_bytes -= extract_archive(archive, staging_directory, max_bytes)
        has_top_level_images = any(
            path.suffix.lower() in IMAGE_SUFFIXES for path in staging_directory.iterdir()
        )
        _merge_paths(
            archive,
            staging_directory,
            directory / name if has_top_level_images or parse_split_name(name) else directory,
        )
        shutil.rmtree(staging_directory, ignore_errors=True)


def extract_archive(
    archive: Path, directory: Path, max_bytes: int, max_files: int = MAX_ARCHIVE_FILES
) -> int:
    """Extract `archive` into `directory`, and return the number of bytes extracted."""
    archive_format = "zip" if archive.suffix.lower() == ".zip" else "tar"
    members = (
        _iterate_zip_members(archive, max_files)
        if archive_format == "zip"
        else _iterate_tar_members(archive, max_bytes, max_files)
    )
    directory.mkdir(parents=True, exist_ok=True)
    total_bytes = link_count = 0
    try:
        with track_progress(f"Extracting {archive.name}", None) as advance:
            for name, size, content in members:
                total_bytes += size
                _validate_extracted_size(archive, total_bytes, max_bytes)
                parts = _split_member_name(archive, name)
                link_count += content is None
                if content and not any(map(is_ignored_name, parts)):
                    _write_member(content, directory.joinpath(*parts))
                advance(1)
    except _ARCHIVE_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{archive}: cannot extract the {archive_format} file: {reason}") from error
    if link_count:
        logger.warning("%s: skipped %d links or devices.", archive, link_count)
    return total_bytes


def _iterate_zip_members(archive: Path, max_files: int) -> Iterator[_ArchiveMember]:
    with zipfile.ZipFile(archive) as opened:
        _validate_member_count(archive, len(opened.infolist()), max_files)
        for info in opened.infolist():
            name = info.filename.replace("\\", "/")
            if not info.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):  # macOS writes UTF-8 names without the flag.
                    name = name.encode("cp437").decode()
            if info.flag_bits & _ENCRYPTED_FLAG:
                raise UserError(f"{archive}: {name!r} is encrypted: extract the archive manually")
            # zipfile does not bound the output of one read with the other compression methods.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError(
                    f"{archive}: compression method {info.compress_type} is not supported "
                    "(only stored and deflate): extract the archive manually"
                )
            if stat.S_ISLNK(info.external_attr >> 16):
                yield _ArchiveMember(name, 0, None)
            elif not name.endswith("/"):
                with opened.open(info) as content:
                    yield _ArchiveMember(name, info.file_size, content)


def _iterate_tar_members(archive: Path, max_bytes: int, max_files: int) -> Iterator[_ArchiveMember]:
    with open_decompressed(archive) as file:
        stream = _BoundedTarStream(archive, file, max_bytes)
        with tarfile.open(fileobj=stream, mode="r:") as opened:  # type: ignore[call-overload]
            for count, info in enumerate(opened, 1):
                _validate_member_count(archive, count, max_files)
                if not info.isdir():
                    content = opened.extractfile(info) if info.isfile() else None
                    yield _ArchiveMember(info.name, max(0, info.size), content)
            # tarfile treats a truncated or corrupt header as the end, and skips gzip's checksum.
            if stream.tell() != opened.offset + tarfile.BLOCKSIZE:
                raise EOFError("the file is truncated")
            while trailing_bytes := stream.read(_CHUNK_BYTES):
                if trailing_bytes.strip(b"\0"):
                    raise tarfile.ReadError("a member header is corrupt")


class _BoundedTarStream:
    """Bounds the reads and seeks that tarfile derives from unvalidated header fields."""

    def __init__(self, archive: Path, file: io.BufferedIOBase, max_bytes: int) -> None:
        self._archive, self._file, self._max_bytes = archive, file, max_bytes
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * _CHUNK_BYTES:
            raise tarfile.ReadError("a member header is corrupt")
        _validate_extracted_size(self._archive, self.tell(), self._max_bytes)
        return self._file.read(size)

    def seek(self, position: int) -> int:
        if position < self.tell() - tarfile.BLOCKSIZE:
            raise tarfile.ReadError("a member header is corrupt")
        _validate_extracted_size(self._archive, position, self._max_bytes)
        return self._file.seek(position)

    def seekable(self) -> bool:
        return True


def _split_member_name(archive: Path, name: str) -> tuple[str, ...]:
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if not parts or any(p == ".." or p[0] == "/" or re.match("[A-Za-z]:", p) for p in parts):
        raise UserError(f"{archive}: member {name!r} is outside the extraction directory")
    return parts


def _write_member(content: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _merge_paths(archive: Path, source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
    elif source.is_dir() and target.is_dir():
        for path in source.iterdir():
            _merge_paths(archive, path, target / path.name)
    elif not filecmp.cmp(source, target, shallow=False):
        raise UserError(
            f"{archive}: another archive has a different file named {target.name}: "
            "extract the archives manually"
        )


def _validate_extracted_size(archive: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise UserError(
            f"{archive}: extracted size exceeds the limit of {max_bytes:,} bytes "
            f"({MAX_ARCHIVE_EXPANSION} times the archive size): if trusted, extract it manually"
        )


def _validate_member_count(archive: Path, count: int, max_files: int) -> None:
    if count > max_files:
        raise UserError(f"{archive}: member count {count:,} exceeds the limit of {max_files:,}")
