"""Label cells that list several labels, such as `cat; dog`."""

import ast
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

from pipeline.artifacts.labels import IGNORED_PREFIX, LABEL_SEPARATOR, NO_LABELS
from serving.errors import UserError

type CellSplitter = Callable[[str], list[str]]

# Bounds on the fraction of the parts that recur in other cells. The parts of a list recur, and
# those of one label, such as `Lovelace, Ada`, mostly do not. Between the bounds it is ambiguous.
_MAX_SINGLE_LABEL_RECURRENCE = 0.5
_MIN_LIST_RECURRENCE = 0.75


def detect_cell_splitter(
    table: Path, cells: Collection[str], *, is_multi_label: bool, allow_spaces: bool
) -> CellSplitter | None:
    """Return the function that splits the distinct, nonempty `cells`, or None if none is a list."""
    if cells and all(_parse_list_literal(cell) is not None for cell in cells):
        return lambda cell: _parse_list_literal(cell) or []
    for separator in (LABEL_SEPARATOR, "|"):
        if any(separator in cell for cell in cells):
            _reject_mixed_separators(table, cells, separator)
            lists = [cell for cell in cells if len(_split_cell(cell, separator)) > 1]
            if lists and not (is_multi_label or _measure_recurrence(cells, separator)):
                raise _build_ambiguity_error(table, min(lists))
            return partial(_split_cell, separator=separator)
    if lists := sorted(cell for cell in cells if "," in cell):
        recurrence = _measure_recurrence(cells, ",")
        if is_multi_label or recurrence >= _MIN_LIST_RECURRENCE:
            return partial(_split_cell, separator=",")
        for cell in lists:
            joins_labels = all(part in cells for part in _split_cell(cell, ","))
            if joins_labels or recurrence > _MAX_SINGLE_LABEL_RECURRENCE:
                raise _build_ambiguity_error(table, cell)
    elif allow_spaces and _measure_recurrence(cells, " ") >= _MIN_LIST_RECURRENCE:
        # In `red shirt`, `red dress` and `blue shirt`, the words recur but are never alone.
        words = {word for cell in cells if " " in cell for word in cell.split()}
        if is_multi_label or not words.isdisjoint(cells):
            return partial(_split_cell, separator=" ")
    return None


def parse_label_list(parts: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the present labels and the ignored labels among the parts of a cell."""
    names = [name for name in parts if name and name.casefold() != NO_LABELS]
    return (
        [name for name in names if not name.startswith(IGNORED_PREFIX)],
        [name[1:].strip() for name in names if name.startswith(IGNORED_PREFIX)],
    )


def _build_ambiguity_error(table: Path, cell: str) -> UserError:
    return UserError(
        f"{table}: {cell!r} may be one label or several: "
        "set preprocess.multi_label to false or true"
    )


def _split_cell(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _parse_list_literal(cell: str) -> list[str] | None:
    """Parse `['cat', 'dog']`, which is how pandas and JSON write a list."""
    if not cell.startswith("["):
        return None
    try:
        value = ast.literal_eval(cell)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None
    return [str(item) for item in value] if isinstance(value, list) else None


def _measure_recurrence(cells: Collection[str], separator: str) -> float:
    """Return the fraction of the parts of split cells that also occur in another cell."""
    part_sets = [
        {part.removeprefix(IGNORED_PREFIX).casefold() for part in _split_cell(cell, separator)}
        for cell in cells
    ]
    cell_counts = Counter(part for parts in part_sets for part in parts)
    recurs = [cell_counts[part] > 1 for parts in part_sets if len(parts) > 1 for part in parts]
    return sum(recurs) / max(1, len(recurs))


def _reject_mixed_separators(table: Path, cells: Collection[str], separator: str) -> None:
    """Raise UserError if a part such as `cat, dog` is itself a list of the table's labels."""
    labels = {part for cell in cells for part in _split_cell(cell, separator)}
    for label in sorted(labels):
        for other_separator in ",|":
            parts = _split_cell(label, other_separator)
            if len(parts) > 1 and labels.issuperset(parts):
                raise UserError(
                    f"{table}: {label!r} separates labels with {other_separator!r}, but other "
                    f"cells use {separator!r}: use one separator"
                )
