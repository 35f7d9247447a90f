"""Detection of known dataset formats, tables and archives in a directory."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.datasets.readers import casia, cifar, idx, voc
from pipeline.datasets.readers.archives import (
    compute_extraction_limit,
    extract_and_merge_archives,
    is_archive,
)
from pipeline.datasets.readers.csv_parser import TABLE_SUFFIXES
from serving.errors import UserError
from serving.media.discovery import ImageScanner, is_ignored_name

_FILE_PATTERNS = {
    "idx": idx.FILE_NAME,
    "cifar": cifar.FILE_NAME,
    "casia": casia.FILE_NAME,
    "voc": voc.FILE_NAME,
}
_MAX_DIRECTORY_DEPTH = 6
# Kaggle's downloads are archives of archives.
_MAX_ARCHIVE_DEPTH = 2
# Kaggle's submission template has the header of a label table.
_SUBMISSION_TEMPLATE = re.compile(r"sample[ _-]?submission.*", re.IGNORECASE)


def find_format_files(root: Path) -> dict[str, list[Path]]:
    """Return the files of each known format under `root`, by layout."""
    files_by_layout: dict[str, list[Path]] = defaultdict(list)
    for name, subdirectory_names, files in os.walk(root, followlinks=True):
        directory = Path(name)
        is_deepest = len(directory.parts) - len(root.parts) >= _MAX_DIRECTORY_DEPTH
        subdirectory_names[:] = (
            [] if is_deepest else sorted(f for f in subdirectory_names if not is_ignored_name(f))
        )
        for layout, pattern in _FILE_PATTERNS.items():
            if layout == "voc" and directory.relative_to(root).parts[-2:] != voc.LISTS_DIRECTORY:
                continue
            matches = [
                directory / f
                for f in sorted(filter(pattern.fullmatch, files))
                if not is_ignored_name(f)
            ]
            if matches and (layout != "cifar" or cifar.is_cifar(matches)):
                files_by_layout[layout] += matches
    return dict(files_by_layout)


def find_tables(root: Path) -> list[Path]:
    """Return the text files in `root` and in any wrapper directories below it."""
    tables, directory = [], root
    for _ in range(_MAX_DIRECTORY_DEPTH):
        paths = [path for path in sorted(directory.iterdir()) if not is_ignored_name(path.name)]
        tables += [path for path in paths if _is_table(path)]
        subdirectories = [path for path in paths if path.is_dir()]
        if len(subdirectories) != 1 or not os.access(subdirectories[0], os.R_OK):
            break
        directory = subdirectories[0]
    return tables


@contextmanager
def extract_archives(data_path: Path, temporary_directory: Path) -> Iterator[Path]:
    """Yield `data_path` or, if it is an archive or holds only archives, the extracted directory."""
    root, max_bytes = data_path, 0
    archives = _find_archives(data_path)
    display_path = archives[0] if len(archives) == 1 else data_path
    try:
        for level in range(_MAX_ARCHIVE_DEPTH):
            if not archives:
                break
            max_bytes = max_bytes or compute_extraction_limit(archives)
            directory = temporary_directory / f"level{level}"
            extract_and_merge_archives(archives, directory, max_bytes)
            for table in filter(_is_table, archives[0].parent.iterdir() if root.is_dir() else ()):
                shutil.copyfile(table, directory / table.name)
            root, archives = directory, _find_archives(directory)
        yield root
    except UserError as error:
        # Name the archive rather than the temporary path.
        extracted_path_pattern = re.escape(str(temporary_directory / "level")) + r"\d"
        raise UserError(
            re.sub(extracted_path_pattern, lambda _: str(display_path), str(error))
        ) from error


def _find_archives(data_path: Path) -> list[Path]:
    if not data_path.is_dir():
        return [data_path] if is_archive(data_path) else []
    archives = sorted(filter(is_archive, data_path.iterdir()))
    # An archive often remains beside its extracted files.
    if archives and (any(ImageScanner().find([data_path])) or find_format_files(data_path)):
        return []
    return archives


def _is_table(path: Path) -> bool:
    is_ignored = is_ignored_name(path.name) or _SUBMISSION_TEMPLATE.fullmatch(path.name)
    return path.suffix.lower() in TABLE_SUFFIXES and not is_ignored and path.is_file()
