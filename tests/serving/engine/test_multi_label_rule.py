from pathlib import Path

import numpy as np
import pytest

from serving.engine.decision import DecisionRule
from serving.runtime.model_card import read_model_card
from tests.support.color_model import encode_solid_image, write_color_model


@pytest.mark.parametrize(
    ("probabilities", "similarity", "options", "expected"),
    [
        ([0.5, 0.9, 0.79], 1, {}, [("green", 0.9), ("red", 0.5)]),
        ([0.1, 0.3, 0.7], 1, {}, [("green", 0.3)]),
        ([0.1, 0.2, 0.7], 1, {}, [(None, 0.7)]),
        ([0.9, 0.9, 0.1], 0, {}, [(None, 0.9)]),
        ([0.9, 0.8, 0.1], 0, {"allow_unknown": False}, [("red", 0.9), ("green", 0.8)]),
        ([0.1, 0.2, 0.7], 1, {"allow_unknown": False}, [("blue", 0.7)]),
        ([0.5, 0.5, 0.7], 1, {"min_confidence": 0.6}, [("blue", 0.7)]),
        ([0.5, 0.5, 0.7], 1, {"min_confidence": 0.8, "allow_unknown": False}, [(None, 0.7)]),
    ],
)
def test_each_label_has_its_own_threshold(probabilities, similarity, options, expected):
    card = read_model_card(write_color_model(Path("model.onnx"), label_thresholds=[0.5, 0.3, 0.8]))
    rule = DecisionRule.from_card(card, **options)

    (predictions,) = rule.apply([("a", [None])], np.float32([probabilities]), [similarity])

    assert [(prediction.label, prediction.confidence) for prediction in predictions] == expected
    assert {prediction.status for prediction in predictions} == {
        "ok" if expected[0][0] else "unknown"
    }


def test_single_label_model_rejects_multi_label_data(facecli):
    write_color_model(Path("models/model.onnx"))
    for name in ("red", "blue"):
        Path(f"{name}.jpg").write_bytes(encode_solid_image(name))
    for table in ("path,label\nred.jpg,red; blue\nblue.jpg,blue", "path,red,blue\nred.jpg,1,1"):
        Path("labels.csv").write_text(table)

        assert "lists several labels" in facecli("evaluate", "labels.csv", expect=2).stderr
