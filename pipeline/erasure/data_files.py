"""Removal of a label's images, sidecars and table rows from data/."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import product
from pathlib import Path

from pipeline.datasets.editing import LabelTable, remove_empty_directories
from pipeline.datasets.readers.csv_parser import NotATableError, NotTextError, read_text
from pipeline.datasets.readers.format_detection import find_tables
from pipeline.datasets.readers.names_file import NAMES_FILE
from pipeline.datasets.readers.url_lists import read_url_list
from pipeline.datasets.samples import Sample
from pipeline.erasure.mentions import NameMatcher
from pipeline.params.preprocess import Preprocess
from serving.batch.clusters import SOURCES_FILE
from serving.common.file_names import to_directory_name
from serving.common.files import write_atomically
from serving.media.discovery import ImageScanner


def has_label(sample: Sample, label: str) -> bool:
    """An image for which a label is undecided may show it."""
    return label in sample.label_names or label in sample.ignored_labels


def find_copies(root: Path, paths: Collection[str]) -> set[str]:
    """Return the other images whose content equals that of one of `paths`."""
    files_by_size = defaultdict(list)
    for path in paths:
        files_by_size[(root / path).stat().st_size].append(root / path)
    return {
        file.relative_to(root).as_posix()
        for file in (entry.path for entry in ImageScanner().find([root]) if not entry.error)
        if any(filecmp.cmp(file, other, False) for other in files_by_size[file.stat().st_size])
    }.difference(paths)


def find_companion_files(
    root: Path, paths: Collection[str], label: str, kept_paths: Collection[str]
) -> set[str]:
    """Return the sidecars of `paths`, and the other files in the label's own directories."""
    # A wrapper or split directory can have the label's name.
    shared_directories = {parent for path in kept_paths for parent in Path(path).parents}
    files = set()
    for image, suffix in product((root / path for path in paths), (".xmp", ".XMP")):
        files |= {image.with_suffix(suffix), image.with_name(image.name + suffix)}
    for directory in {
        parent for path in paths for parent in Path(path).parents
    } - shared_directories:
        if directory.name in (label, to_directory_name(label)):
            files.update((root / directory).rglob("*"))
    # `facecli cluster` lists the source of every face in it, under the clusters' former names.
    files.update(table for table in find_tables(root) if table.name == SOURCES_FILE)
    return {file.relative_to(root).as_posix() for file in files if file.is_file()} - set(paths)


def remove_data_files(
    root: Path, paths: Collection[str], matcher: NameMatcher, config: Preprocess
) -> None:
    """Edit the tables first: their rows can refer to a file only while it exists."""
    for path in find_tables(root):
        if table := LabelTable.open(path, root, config):
            table.write_samples(
                [
                    s
                    for s in table.samples
                    if s.path not in paths and not has_label(s, matcher.label)
                ]
            )
        elif path.name == NAMES_FILE or _is_url_list(path):
            _remove_lines(path, matcher)
    for name in paths:
        (root / name).unlink(missing_ok=True)
    remove_empty_directories(root, {(root / path).parent for path in paths})


def _is_url_list(path: Path) -> bool:
    with suppress(NotATableError):
        return bool(read_url_list(path))
    return False


def _remove_lines(path: Path, matcher: NameMatcher) -> None:
    """Remove the lines that name the label from a URL list or names.txt."""
    with suppress(NotTextError):
        lines = re.findall(r".*\n|.+", read_text(path))
        if matcher.is_searchable and any(map(matcher.matches, lines)):
            with write_atomically(path) as temporary_path:
                remaining_lines = (line for line in lines if not matcher.matches(line))
                temporary_path.write_text("".join(remaining_lines), encoding="utf-8")
