"""Round trips of each output format through an independent parser."""

import csv
import io
import json
from pathlib import Path

import pyarrow.parquet
from hypothesis import given
from hypothesis import strategies as st

from serving.batch.formats import create_formatter, encode_utf8
from serving.batch.parquet import write_parquet
from serving.common.predictions import LabelScore, Prediction

SPECIAL_TEXT = st.sampled_from([*"=+-@'\",;\\ \t\r\n\x1b\x85\u2028é한", "007", "-1", "cmd()"])
TEXT = st.lists(SPECIAL_TEXT | st.characters(codec="utf-8"), min_size=1, max_size=5).map("".join)
PROBABILITY = st.floats(0, 1).map(lambda value: round(value, 4))


def generate_predictions(paths):
    top = st.lists(st.builds(LabelScore, TEXT, PROBABILITY), min_size=1, max_size=3).map(tuple)
    box = st.none() | st.tuples(*[st.integers(0, 500_000)] * 4)
    prediction = (
        st.builds(Prediction, paths, st.just("ok"), TEXT, PROBABILITY, box, top)
        | st.builds(Prediction, paths, st.just("unknown"), st.none(), PROBABILITY, box, top)
        | st.builds(Prediction, paths, st.just("no_face"))
        | st.builds(Prediction, paths, st.just("error"), error=TEXT)
    )
    return st.lists(prediction, min_size=1, max_size=4)


ANY_PREDICTIONS = generate_predictions(
    TEXT | st.binary(min_size=1).map(lambda b: b.decode(errors="surrogateescape"))
)


def serialize_predictions(output_format, predictions):
    formatter = create_formatter(output_format, ["a"])
    return encode_utf8(formatter.header + "".join(map(formatter.format_line, predictions)))


@given(ANY_PREDICTIONS)
def test_jsonl_round_trips_any_path(predictions):
    lines = serialize_predictions("jsonl", predictions).splitlines()

    assert list(map(json.loads, lines)) == [prediction.as_dict() for prediction in predictions]


@given(generate_predictions(TEXT))
def test_parquet_round_trips_every_prediction(tmp_path_factory, predictions):
    lines, file = tmp_path_factory.getbasetemp() / "predictions.jsonl", io.BytesIO()
    lines.write_bytes(serialize_predictions("parquet", predictions))

    write_parquet(lines, file)

    assert pyarrow.parquet.ParquetFile(file).read().to_pylist() == [
        prediction.as_dict() for prediction in predictions
    ]


@given(generate_predictions(TEXT))
def test_csv_round_trips_cells_and_escapes_formulas(predictions):
    records = csv.DictReader(
        io.StringIO(serialize_predictions("csv", predictions).decode(), newline="")
    )

    for prediction, record in zip(predictions, records, strict=True):
        values = prediction.as_dict() | dict(
            zip(["x1", "y1", "x2", "y2"], prediction.box or (), strict=False)
        )
        for rank, score in enumerate(prediction.top, 1):
            values[f"top{rank}_label"], values[f"top{rank}_confidence"] = score
        for column, cell in record.items():
            text = "" if values.get(column) is None else str(values[column])
            assert cell in (text, f"'{text}")
            if cell.lstrip().startswith(("=", "+", "-", "@")):
                assert cell[1:].replace(".", "", 1).isdecimal()


@given(ANY_PREDICTIONS)
def test_table_has_one_line_per_prediction_and_no_escape_sequence(predictions):
    table = serialize_predictions("table", predictions)

    assert len(table.splitlines()) == 1 + len(predictions)
    assert b"\x1b" not in table


def test_derived_csv_and_parquet_schemas_match_documented_fields():
    Path("empty.jsonl").touch()
    file = io.BytesIO()

    write_parquet(Path("empty.jsonl"), file)

    assert create_formatter("csv", ["a"]).header == (
        "path,status,label,confidence,x1,y1,x2,y2,top1_label,top1_confidence,"
        "top2_label,top2_confidence,top3_label,top3_confidence,error\r\n"
    )
    schema = pyarrow.parquet.ParquetFile(file).schema_arrow
    assert [f"{field.name}: {field.type}" for field in schema] == [
        "path: string",
        "status: string",
        "label: string",
        "confidence: double",
        "box: list<element: int32>",
        "top: list<element: struct<label: string, confidence: double>>",
        "error: string",
    ]
