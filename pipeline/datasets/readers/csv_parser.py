"""Parsing of CSV and TSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from serving.errors import UserError
from serving.limits import MAX_FILE_BYTES

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# In order of preference.
LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "category", "person", "species", "breed", "target"),
    "name",
)
BOX_HEADERS = ("box", "bbox")

_MAX_TITLE_ROWS = 20


class NotATableError(UserError):
    """The file lacks the required header."""


class NotTextError(NotATableError):
    """The file cannot be parsed as text."""


class TableRow(NamedTuple):
    line_number: int
    values: dict[str, str]  # by requested column; empty if the table lacks the column
    header: Sequence[str]
    cells: Sequence[str]

    def get_cell(self, index: int | None) -> str:
        return self.cells[index] if index is not None and index < len(self.cells) else ""


def read_text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise NotTextError(
            f"{path}: file size {size:,} bytes exceeds the limit of {MAX_FILE_BYTES >> 20} MiB"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError as error:
        raise NotTextError(
            f"{path}: not UTF-8 text: save it as 'CSV UTF-8', or as plain UTF-8"
        ) from error
    return text


def read_rows(
    table: Path,
    column_spellings: Mapping[str, Sequence[str]],
    hint: str = "add one",
    infer_header: Callable[[list[str]], Sequence[str] | None] = lambda _cells: None,
) -> Iterator[TableRow]:
    """Yield the nonempty rows. The first two columns of `column_spellings` are required.

    `infer_header` returns the header for a first row that holds data. `hint` ends the error
    message for a missing header.
    """
    text = read_text(table)
    for delimiter in ",;\t|":
        lines = _parse_lines(table, text, delimiter)
        for line_number, cells in islice(lines, _MAX_TITLE_ROWS + 1):
            header = infer_header(cells) or cells
            indices = {name: find_column(header, s) for name, s in column_spellings.items()}
            if None not in list(indices.values())[:2]:
                rows = chain([(line_number, cells)], lines)
                yield from filter(None, (_build_row(table, *r, header, indices) for r in rows))
                return
    required = " and a ".join(repr(s[0]) for s in islice(column_spellings.values(), 2))
    raise NotATableError(f"{table}: found no header with a {required} column: {hint}")


def find_column(header: Sequence[str], spellings: Sequence[str]) -> int | None:
    """Return the index of the first spelling in `header`, ignoring case and punctuation."""
    names = [_normalize_header(cell) for cell in header]
    return next((names.index(s) for s in map(_normalize_header, spellings) if s in names), None)


def _normalize_header(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _parse_lines(table: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise NotTextError(f"{table}, line {reader.line_num}: {error}: close its quotes") from error


def _build_row(
    table: Path,
    line_number: int,
    cells: list[str],
    header: Sequence[str],
    indices: dict[str, int | None],
) -> TableRow | None:
    if any(cells[len(header) :]):
        raise UserError(
            f"{table}, line {line_number}: {len(cells)} cells, but the header has {len(header)}: "
            "quote text that contains the delimiter"
        )
    values = {
        name: cells[i] if i is not None and i < len(cells) else "" for name, i in indices.items()
    }
    if "\n" in "".join(values.values()):
        raise UserError(
            f"{table}, line {line_number}: a cell spans several lines: close its quotes"
        )
    # Concatenated files repeat their header.
    is_header = [cell.lstrip("\ufeff") for cell in cells] == list(header)
    if is_header or not any(values.values()):
        return None
    return TableRow(line_number, values, header, cells)
