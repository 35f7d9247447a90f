"""Tables with one binary column per label."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from pipeline.artifacts.labels import ABSENT, IGNORED, IGNORED_PREFIX, LABEL_SEPARATOR, PRESENT
from pipeline.datasets.readers.csv_parser import TableRow
from pipeline.datasets.samples import normalize_label
from serving.errors import UserError

_FLAGS_BY_WORD = {
    **dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), PRESENT),
    **dict.fromkeys(("false", "no", "n", "-", ""), ABSENT),
    **dict.fromkeys((IGNORED_PREFIX, "na", "n/a", "#n/a", "nan", "null"), IGNORED),
}
_FLAGS_BY_NUMBER = {1.0: PRESENT, 0.0: ABSENT, -1.0: ABSENT}
# Row numbers start with 0 and 1, and pandas writes them under these headers.
_INDEX_HEADERS = ("", "unnamed: 0", "index", "id", "#")


def find_binary_columns(rows: Sequence[TableRow], path_index: int | None) -> list[int]:
    """Return the columns in which most nonempty cells are flags, so that a typo hides none."""
    indices = []
    for index, name in enumerate(rows[0].header if rows else ()):
        if index != path_index and name.casefold() not in _INDEX_HEADERS:
            cells = [cell for row in rows if (cell := row.get_cell(index))]
            flags = [_parse_flag(cell) for cell in cells]
            if flags.count(PRESENT) + flags.count(ABSENT) > flags.count(None):
                indices.append(index)
    return indices


def read_flags(
    table: Path,
    rows: Sequence[TableRow],
    columns: Sequence[int],
    has_image: Callable[[TableRow], bool],
    *,
    include_ignored: bool,
) -> list[list[str] | None]:
    """Return each row as the parts of a label list, or None if it is unlabelled.

    A row without an image, such as a row of totals, may have any values.
    """
    labels = [normalize_label(rows[0].header[index]) for index in columns]
    for label in labels:
        if LABEL_SEPARATOR in label or labels.count(label) > 1:
            raise UserError(
                f"{table}: invalid column {label!r}: "
                f"expected a unique label without {LABEL_SEPARATOR!r}"
            )
    distinct_cells = {row.get_cell(index) for row in rows for index in columns}
    _reject_three_valued_flags(table, distinct_cells)
    flag_by_cell = {cell: _parse_flag(cell) for cell in distinct_cells}
    # If absent labels are written as 0, a row without any value has not been labelled yet.
    has_explicit_absence = any(cell and flag == ABSENT for cell, flag in flag_by_cell.items())

    results: list[list[str] | None] = []
    for row in rows:
        cells = {label: row.get_cell(i) for label, i in zip(labels, columns, strict=True)}
        flags = {label: flag_by_cell[cell] for label, cell in cells.items()}
        invalid_label = next((label for label in labels if flags[label] is None), None)
        if invalid_label and has_image(row):
            raise UserError(
                f"{table}, line {row.line_number}: the column {invalid_label!r} has "
                f"{cells[invalid_label]!r}: expected 1, 0 or {IGNORED_PREFIX}, "
                "or set preprocess.label_column to use one column"
            )
        parts = [label for label in labels if flags[label] == PRESENT]
        if include_ignored:
            parts += [IGNORED_PREFIX + label for label in labels if flags[label] == IGNORED]
        is_unlabelled = has_explicit_absence and not any(cells.values())
        results.append(None if is_unlabelled or invalid_label else parts)
    return results


def _parse_flag(cell: str) -> int | None:
    if (word := cell.casefold()) in _FLAGS_BY_WORD:
        return _FLAGS_BY_WORD[word]
    return next((_FLAGS_BY_NUMBER.get(number) for number in _parse_numbers([cell])), None)


def _parse_numbers(cells: Iterable[str]) -> set[float]:
    numbers = set()
    for cell in cells:
        try:
            numbers.add(float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")))
        except ValueError:
            continue
    return numbers


def _reject_three_valued_flags(table: Path, cells: Collection[str]) -> None:
    """In Pascal VOC, 0 is undecided and -1 is absent. In CheXpert it is the reverse."""
    if _parse_numbers(cells) >= {0.0, -1.0}:
        raise UserError(
            f"{table}: has both 0 and -1, and either may mean absent: "
            f"write 0 for absent and {IGNORED_PREFIX} for undecided"
        )
