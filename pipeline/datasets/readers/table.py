"""Labels from a CSV or TSV file with a path column, and a label column or one per label."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pipeline.artifacts.dataset import Split
from pipeline.datasets.readers.csv_parser import (
    BOX_HEADERS,
    LABEL_HEADERS,
    NotATableError,
    find_column,
    read_rows,
)
from pipeline.datasets.readers.label_lists import detect_cell_splitter, parse_label_list
from pipeline.datasets.readers.one_hot import find_binary_columns, read_flags
from pipeline.datasets.samples import SPLIT_NAMES, Sample, normalize_label, reject_label_variants
from pipeline.params.preprocess import Preprocess
from serving.errors import UserError
from serving.media.discovery import ImageScanner

# In order of preference, without case, spaces or underscores.
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagename", "image", "photo", "img"),
    *("imageid", "id"),
)
SPLIT_HEADERS = ("split", "subset", "set")
# Unlike `person`, these cannot be the name of a class in a one-hot table.
_GENERIC_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
# Under these, as in Kaggle's tables, spaces may separate the labels.
_PLURAL_LABEL_HEADERS = ("labels", "tags")
_MISSING_HEADER_HINT = "add one, or set preprocess.path_column and preprocess.label_column"


class _LabelledRow(NamedTuple):
    line_number: int
    values: Mapping[str, str]  # path, split and box
    # None if the row is unlabelled. In a multi-label table, see `parse_label_list`.
    labels: Sequence[str] | None


def read_table(table: Path, config: Preprocess, root: Path | None = None) -> list[Sample]:
    """Return samples with paths relative to `root` (default: the table's parent).

    A multi-label table gives one sample per image, and any other table one per image and label.
    """
    file_index = FileIndex(table.parent)
    if one_hot_columns := find_one_hot_columns(table, config):
        rows, has_lists = _read_one_hot_rows(table, config, one_hot_columns, file_index), True
    else:
        rows, has_lists = _read_label_column(table, config)
    pairs = [(_create_sample(table, row, file_index, root), row) for row in rows]
    usable = [(sample, row) for sample, row in pairs if not sample.problem]
    reject_label_variants(table, {label for _, row in usable for label in row.labels or ()})
    labelled_paths = {(sample.path, *(row.labels or ())) for sample, row in usable}
    has_repeats = len(labelled_paths) > len({sample.path for sample, _ in usable})
    is_multi_label = has_lists or has_repeats if config.multi_label is None else config.multi_label
    samples = _merge_rows(table, pairs) if is_multi_label else _expand_rows(table, pairs)
    return sorted(samples, key=lambda sample: sample.path)


def find_one_hot_columns(table: Path, config: Preprocess) -> list[int]:
    """Return the index of each label's column, or nothing if one column holds the labels."""
    if config.label_column:
        return []
    columns = get_column_spellings(config)
    label_index = None
    with suppress(NotATableError):
        first_row = next(read_rows(table, columns), None)
        if not first_row or find_column(first_row.header, _GENERIC_LABEL_HEADERS) is not None:
            return []
        label_index = find_column(first_row.header, LABEL_HEADERS)
    try:
        rows = list(read_rows(table, {"path": columns["path"]}))
    except NotATableError:
        return []
    indices = (
        find_binary_columns(rows, find_column(rows[0].header, columns["path"])) if rows else []
    )
    return indices if len(indices) > 1 and label_index in (None, *indices) else []


def get_column_spellings(config: Preprocess) -> dict[str, Sequence[str]]:
    return {
        "path": [config.path_column] if config.path_column else PATH_HEADERS,
        "label": [config.label_column] if config.label_column else LABEL_HEADERS,
        "split": SPLIT_HEADERS,
        "box": BOX_HEADERS,
    }


def _read_one_hot_rows(
    table: Path, config: Preprocess, columns: list[int], file_index: FileIndex
) -> list[_LabelledRow]:
    rows = list(read_rows(table, {"path": get_column_spellings(config)["path"]}))
    other_headers = ["" if i in columns else name for i, name in enumerate(rows[0].header)]
    split_index = find_column(other_headers, SPLIT_HEADERS)
    label_lists = read_flags(
        table,
        rows,
        columns,
        lambda row: bool(file_index.find_matches(_get_path_text(row.values))),
        include_ignored=config.multi_label is not False,
    )
    return [
        _LabelledRow(
            row.line_number,
            {**row.values, "split": row.get_cell(split_index), "box": ""},
            labels,
        )
        for row, labels in zip(rows, label_lists, strict=True)
    ]


def _read_label_column(table: Path, config: Preprocess) -> tuple[list[_LabelledRow], bool]:
    """Return the rows, and whether their cells are lists."""
    rows = list(read_rows(table, get_column_spellings(config), _MISSING_HEADER_HINT))
    cells, split_cell = {row.values["label"] for row in rows} - {""}, None
    if rows and config.multi_label is not False:
        if not config.label_column:
            _reject_numbered_columns(table, rows[0].header)
        headers = [config.label_column] if config.label_column else rows[0].header
        split_cell = detect_cell_splitter(
            table,
            cells,
            is_multi_label=bool(config.multi_label),
            allow_spaces=find_column(headers, _PLURAL_LABEL_HEADERS) is not None,
        )
    parsed = {
        cell: [normalize_label(part) for part in (split_cell(cell) if split_cell else [cell])]
        for cell in cells
    }
    return [
        _LabelledRow(row.line_number, row.values, parsed.get(row.values["label"])) for row in rows
    ], split_cell is not None


def _reject_numbered_columns(table: Path, header: Sequence[str]) -> None:
    """Raise UserError for `label,label2`, rather than drop the labels in the second column."""
    name = header[find_column(header, LABEL_HEADERS) or 0]
    pattern = re.compile(rf"{re.escape(name)}[\W_]*\d*", re.IGNORECASE)
    if len(names := list(filter(pattern.fullmatch, header))) > 1:
        raise UserError(
            f"{table}: has several label columns ({', '.join(names)}): list an image's labels in "
            "one cell, such as 'cat; dog', or set preprocess.label_column to use one column"
        )


def _get_path_text(values: Mapping[str, str]) -> str:
    return values["path"].replace("\\", "/")


def _create_sample(
    table: Path, row: _LabelledRow, file_index: FileIndex, root: Path | None
) -> Sample:
    """Return the row's sample, without its labels."""
    location, path = f"{table.name}, line {row.line_number}", _get_path_text(row.values)
    matches = file_index.find_matches(path)
    source = matches[0] if len(matches) == 1 else table.parent / path
    path = Path(os.path.relpath(source, root or table.parent)).as_posix() if matches else path
    problem = None
    if len(matches) != 1:
        problem = f"{location}: {'several files have this name' if matches else 'no such file'}"
    elif row.labels is None:
        problem = f"{location}: the label is empty"
    split = _parse_split(table, row.line_number, row.values["split"])
    return Sample(path, source, None, split, problem, face_box_text=row.values["box"])


def _expand_rows(table: Path, pairs: Sequence[tuple[Sample, _LabelledRow]]) -> list[Sample]:
    samples: dict[tuple[str, str | None, str], Sample] = {}
    for sample, row in pairs:
        problem = sample.problem
        if not (problem or row.labels):
            problem = f"{table.name}, line {row.line_number}: no label is set"
        labels: Sequence[str | None] = row.labels or ()
        for label in labels or [None]:
            key = sample.path, label, sample.face_box_text
            samples[key] = replace(sample, label=label, problem=problem)
    return list(samples.values())


def _merge_rows(table: Path, pairs: Sequence[tuple[Sample, _LabelledRow]]) -> list[Sample]:
    samples: dict[str, Sample] = {}
    for sample, row in pairs:
        if row.labels is None:
            samples.setdefault(sample.path, sample)
            continue
        previous = samples.get(sample.path, sample)
        if sample.split and previous.split and sample.split != previous.split:
            raise UserError(
                f"{table}, line {row.line_number}: the split of {sample.path} is {sample.split}, "
                f"but {previous.split} above: use one split per image"
            )
        present, ignored = parse_label_list(row.labels)
        samples[sample.path] = replace(sample, split=sample.split or previous.split).with_labels(
            [*previous.label_names, *present], [*previous.ignored_labels, *ignored]
        )
    return list(samples.values())


def _parse_split(table: Path, line_number: int, text: str) -> Split | None:
    if text and text.lower() not in SPLIT_NAMES:
        raise UserError(
            f"{table}, line {line_number}: the split is {text!r}: "
            "expected train, validation or test"
        )
    return SPLIT_NAMES.get(text.lower())


class FileIndex:
    """Resolves a path that lacks its directory or suffix, or comes from another machine."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_matches(self, path_text: str) -> list[Path]:
        if (self._directory / path_text).is_file():
            return [self._directory / path_text]
        requested_parts = _normalize_path(path_text)
        candidates = self._files_by_name.get(requested_parts[-1], []) if requested_parts else []
        # One path must be a suffix of the other: cats/1.jpg never matches dogs/1.jpg.
        overlaps = {
            path: min(len(parts), len(requested_parts))
            for parts, path in candidates
            if all(a == b for a, b in zip(parts[::-1], requested_parts[::-1], strict=False))
        }
        max_overlap = max(overlaps.values(), default=0)
        return [path for path, overlap in overlaps.items() if overlap == max_overlap]

    @cached_property
    def _files_by_name(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        index = defaultdict(list)
        for file in ImageScanner().find([self._directory]):
            relative = file.path.relative_to(self._directory)
            for spelling in {relative, relative.parent / relative.stem} if relative.name else ():
                parts = _normalize_path(spelling.as_posix())
                index[parts[-1]].append((parts, file.path))
        return index


def _normalize_path(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold()).parts
