import json
from pathlib import Path

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.errors import UserError
from serving.runtime.model_card import METADATA_KEY, parse_model_card
from tests.support.color_model import write_color_model

PATH = Path("model.onnx")


def test_card_matches_metadata_that_onnx_reads():
    model = onnx.load(write_color_model(PATH, labels=["é", "猫", "a\nb"]))
    expected = json.loads(model.metadata_props[0].value)
    model.metadata_props.insert(0, onnx.StringStringEntryProto(key="other"))

    assert parse_model_card(model.SerializeToString(), PATH).model_dump() == expected


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not exported by facecli"),
        ({METADATA_KEY: "{"}, "corrupt model metadata"),
        ({METADATA_KEY: '{"format_version": 99}'}, "format version 99 exceeds"),
    ],
)
def test_invalid_metadata_is_rejected(metadata, message):
    model = onnx.load(write_color_model(PATH))
    onnx.helper.set_model_props(model, metadata)

    with pytest.raises(UserError, match=message):
        parse_model_card(model.SerializeToString(), PATH)


def test_every_truncation_is_rejected():
    content = write_color_model(PATH).read_bytes()

    for length in range(len(content)):
        with pytest.raises(UserError):
            parse_model_card(content[:length], PATH)


@given(st.binary(max_size=40))
def test_arbitrary_bytes_are_rejected(content):
    with pytest.raises(UserError):
        parse_model_card(content, PATH)
