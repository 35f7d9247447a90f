import json
from pathlib import Path

import mlflow
import pytest

from pipeline.stages import export, report, select, train
from tests.support.checkpoints import write_transformer_checkpoint
from tests.support.images import make_params, preprocess_dataset, write_color_dataset


@pytest.mark.parametrize(("weight_scale", "is_chance_level"), [(0, True), (0.3, False)])
def test_model_at_chance_level_is_reported_and_gets_no_alias(weight_scale, is_chance_level, caplog):
    write_color_dataset(Path("data"), red=20, blue=20)
    backbone = write_transformer_checkpoint(Path("vit"), "vit", weight_scale=weight_scale)
    params = make_params({"backbone": backbone, "classifier": "logistic", "refit": True})
    preprocess_dataset(params)

    train.main(params, "net")
    export.main(params, "net")
    select.main(params)
    report.main(params)

    metrics = json.loads(Path("metrics.json").read_text())
    assert metrics["cross_validation"]["images"] + metrics["test"]["images"] == 40
    for text in (caplog.text, json.dumps(metrics), Path("reports/index.html").read_text()):
        assert ("no better than chance" in text) == is_chance_level
    uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    aliases = mlflow.MlflowClient(uri, uri).get_registered_model(params.name).aliases
    assert list(aliases) == ([] if is_chance_level else ["champion"])
