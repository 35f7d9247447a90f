"""Files that facecli 0.1.0 wrote, from synthetic color images. Never regenerate them."""

from pathlib import Path

import numpy as np

from pipeline.artifacts.export_record import ExportRecord
from pipeline.datasets.preprocessing.splits import read_split_assignments
from pipeline.params.loading import load_params
from serving.predictor import Predictor
from tests.support.images import generate_image

STORED = Path(__file__).with_name("v1")


def test_version_1_model_predicts_same_labels():
    predictor = Predictor.load(STORED / "model.onnx")

    assert predictor.card.format_version == 1
    for color in ("red", "blue"):
        (prediction,) = predictor.predict_image(np.asarray(generate_image((color, 0), color)))
        assert (prediction.status, prediction.label) == ("ok", color)


def test_version_1_project_files_load():
    params = load_params(STORED / "params.yaml")
    exported = ExportRecord.read(STORED)

    assert exported.trained.candidate == params.models["net"]
    assert len(exported.validation.answers) == 6
    assert len(read_split_assignments(STORED / "splits.json", params.preprocess)) == 40
