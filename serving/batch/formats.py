"""Serialization of predictions as lines of a table, CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Literal, NamedTuple

from serving.common.console import escape_control_characters
from serving.common.predictions import BOX_COORDINATES, FIELD_NAMES, TOP_K, LabelScore, Prediction

OutputFormat = Literal["table", "csv", "jsonl", "parquet"]

_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_MAX_LABEL_COLUMN_WIDTH = 32
# The CSV columns of the nested fields. Every other field is one column.
_FLATTENED_COLUMNS = {
    "box": BOX_COORDINATES,
    "top": [f"top{rank}_{name}" for rank in range(1, TOP_K + 1) for name in LabelScore._fields],
}


class LineFormatter(NamedTuple):
    header: str
    format_line: Callable[[Prediction], str]


def create_formatter(output_format: OutputFormat, labels: Sequence[str]) -> LineFormatter:
    """Return the formatter. Parquet is not appendable, so it is staged as JSON Lines."""
    if output_format == "table":
        return _create_table_formatter(labels)
    if output_format == "csv":
        return _create_csv_formatter()
    encode_json = json.JSONEncoder(ensure_ascii=False).encode
    return LineFormatter("", lambda prediction: encode_json(prediction.as_dict()) + "\n")


def encode_utf8(text: str) -> bytes:
    """Encode `text`. Undecodable file name bytes become escapes, which JSON parsers restore."""
    return text.encode(errors="backslashreplace")


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) and not _NUMBER.fullmatch(text) else text


def _create_csv_formatter() -> LineFormatter:
    # `writerow` returns the result of `write`, which here is the formatted line.
    format_cells = csv.writer(SimpleNamespace(write=str)).writerow

    def format_line(prediction: Prediction) -> str:
        cells: list[object] = []
        for name in FIELD_NAMES:
            value = getattr(prediction, name)
            if columns := _FLATTENED_COLUMNS.get(name):
                values = list(chain.from_iterable(value) if name == "top" else value or ())
                cells += values + [None] * (len(columns) - len(values))
            else:
                cells.append(value)
        return format_cells(
            [escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        )

    header = [column for name in FIELD_NAMES for column in _FLATTENED_COLUMNS.get(name, [name])]
    return LineFormatter(format_cells(header), format_line)


def _create_table_formatter(labels: Sequence[str]) -> LineFormatter:
    # The path is the last column, so that streamed lines align without a pass over all paths.
    label_width = min(_MAX_LABEL_COLUMN_WIDTH, max(map(_get_display_width, [*labels, "(unknown)"])))

    def format_cells(label: str, confidence: str, details: str) -> str:
        padding = " " * (label_width - _get_display_width(label))
        return escape_control_characters(f"{label}{padding}  {confidence:>10}  {details}") + "\n"

    def format_line(prediction: Prediction) -> str:
        details = prediction.path
        if prediction.box:
            details += f"  {list(prediction.box)}"
        if prediction.label is not None:
            return format_cells(prediction.label, f"{prediction.confidence:.1%}", details)
        if note := f"nearest: {prediction.top[0].label}" if prediction.top else prediction.error:
            details += f"  {note}"
        return format_cells(f"({prediction.status.replace('_', ' ')})", "", details)

    return LineFormatter(format_cells("LABEL", "CONFIDENCE", "PATH"), format_line)


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
