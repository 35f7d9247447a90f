"""`facecli sweep --apply` changes values, and nothing else."""

import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pipeline.params.candidate import Candidate
from pipeline.params.editing import edit_params
from pipeline.params.loading import load_params
from serving.common.yaml_files import parse_yaml
from serving.errors import UserError

PARAMS_TEXT = """\
# Our project
models:
  net:
    backbone: resnet18
    layers:   # the head
    - dense: 64  # first
      batch_norm: true
    # between them
    - {dropout: 0.1}
    - {dense: 32}  # last
    # about the rate
    learning_rate: 1.0e-3       # keeps its column
    patience:
    augment: {}

  other: {backbone: "resnet18", epochs: 3}  # not swept
"""
LAYERS = st.lists(st.sampled_from([{"dense": 8}, {"dense": 32}, {"dropout": 0.5}]), max_size=5)


def apply_changes(text, **changes):
    path = Path("params.yaml")
    path.write_bytes(text.encode())
    params = load_params(path)
    net = Candidate.model_validate(params.models["net"].model_dump() | changes)
    expected = params.model_copy(update={"models": params.models | {"net": net}})
    edit_params(path, expected)
    assert load_params(path) == expected
    return path.read_bytes().decode()


def test_edit_params_changes_only_the_edited_value():
    assert apply_changes(PARAMS_TEXT, learning_rate=0.02) == PARAMS_TEXT.replace("1.0e-3", "0.02  ")


@settings(max_examples=25, phases=[Phase.generate])
@given(
    layers=LAYERS,
    patience=st.none() | st.integers(1, 9),
    flip=st.booleans(),
    optimizer=st.sampled_from(["adamw", "sgd"]),
    bom=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_edit_params_preserves_comments_bom_and_newlines(
    layers, patience, flip, optimizer, bom, newline
):
    original = bom + PARAMS_TEXT.replace("\n", newline)
    changes = {"patience": patience, "augment": {"flip": flip}, "optimizer": optimizer}

    edited = apply_changes(original, layers=layers, **changes)

    assert re.findall("#[^\r\n]*", edited) == re.findall("#[^\r\n]*", original)
    assert edited.startswith(f"{bom}# Our project{newline}")
    assert set(re.findall("\r?\n", edited)) == {newline}
    assert len(parse_yaml(edited, "edited")["models"]["net"]["layers"]) == len(layers)


def test_edit_params_overrides_merged_value_in_one_candidate():
    text = "models:\n  other: &base {epochs: 3}\n  net:\n    <<: *base\n"
    models = parse_yaml(apply_changes(text, epochs=7), "edited")["models"]
    assert (models["net"]["epochs"], models["other"]["epochs"]) == (7, 3)


def test_edit_params_rejects_change_to_shared_anchor():
    text = "models:\n  net: &base {epochs: 3}\n  other: *base\n"
    with pytest.raises(UserError, match="anchor"):
        apply_changes(text, epochs=7)
    assert Path("params.yaml").read_text() == text
