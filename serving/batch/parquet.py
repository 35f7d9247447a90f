"""Conversion of JSON Lines predictions to Parquet, with the same fields and nesting."""

import json
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO, Literal, Union, get_args, get_origin, get_type_hints

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from serving.batch.formats import encode_utf8
from serving.common.predictions import Prediction

_SCALAR_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int32()}
_ROW_GROUP_SIZE = 8192


def write_parquet(jsonl_path: Path, file: BinaryIO) -> None:
    schema = pa.schema(_to_arrow_type(Prediction))
    with jsonl_path.open("rb") as lines, ParquetWriter(file, schema) as writer:
        for records in batched(map(json.loads, lines), _ROW_GROUP_SIZE):
            for record in records:
                record["path"] = encode_utf8(record["path"])
            writer.write_table(pa.Table.from_pylist(records, schema))


def _to_arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:  # `X | None`: every Arrow field is nullable.
        return _to_arrow_type(arguments[0])
    if origin is Literal:
        return _to_arrow_type(type(arguments[0]))
    if origin is tuple:
        return pa.list_(_to_arrow_type(arguments[0]))
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation]
    field_types = get_type_hints(annotation)
    return pa.struct({name: _to_arrow_type(hint) for name, hint in field_types.items()})
