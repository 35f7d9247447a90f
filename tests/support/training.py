"""Train and export a candidate in this process, without DVC or MLflow."""

import shutil
from pathlib import Path

from pipeline.artifacts.training_record import TrainingRecord
from pipeline.export.exporter import Exporter
from pipeline.training.fitting import fit_candidate
from tests.support.images import make_params, preprocess_dataset

MODEL = Path("exported/model.onnx")


def preprocess_pet_dataset(shared):
    """Preprocess 14 training and 10 validation images each of real cats and dogs."""
    for split, indices in (("train", range(14)), ("val", range(14, 24))):
        Path("data", split).mkdir(parents=True)
        for name in (f"{label}.{index}.jpg" for label in ("cat", "dog") for index in indices):
            shutil.copy(shared / "data/cats_vs_dogs" / name, Path("data", split))
    return preprocess_dataset(make_params(preprocess={"size": 168, "test": 0}))


def fit_model(params, dataset, on_epoch=lambda *_: None, **options):
    return fit_candidate(params.models["net"], dataset, on_epoch, **options)


def export_model(params, dataset, fitted=None):
    fitted = fitted or fit_model(params, dataset)
    fitted.save(Path("trained"))
    record = TrainingRecord(
        name="net",
        candidate=params.models["net"],
        run_id="run",
        git_commit=None,
        body_id=fitted.body_id,
        embedding_width=fitted.head.input_shape[1],
    )
    return Exporter(record, Path("trained"), dataset, params.export).export(MODEL.parent)
