"""A complete sweep, with real training and MLflow."""

from pathlib import Path

import pytest
from ruamel.yaml import YAML

from pipeline.artifacts.dataset import Dataset
from pipeline.params.loading import load_params
from pipeline.sweeps.trainer import TrialTrainer
from pipeline.training.loop import TrialPrunedError
from serving.common.project import Project
from serving.registry.store import open_store
from tests.support.environment import run_command
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.training import export_model

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

NET = {"layers": [{"dense": 3}], "epochs": 3, "batch_size": 16}
SPACE = {"hidden_layers": [0], "hidden_width": [4, 16], "learning_rate": [1e-6, 0.002, 1e30]}


def test_sweep_ranks_logs_and_applies_trials(facecli):
    write_color_dataset(Path("data"), red=20, green=20, blue=20)
    run_command("git", "init")
    run_command("dvc", "init")
    stage = {"cmd": "facecli stage preprocess", "deps": ["data"], "outs": ["build/dataset"]}
    YAML().dump({"stages": {"preprocess": stage}}, Path("dvc.yaml"))
    Path("data.dvc").write_text("outs:\n- {path: data, hash: md5}\n")
    content = {"preprocess": {"size": 8}, "models": {"net": NET}, "sweep": {"space": SPACE}}
    YAML().dump(content, Path("params.yaml"))
    run_command("dvc", "add", "data")

    table = facecli("sweep", "--apply").stdout

    store = open_store(Project.find())
    runs = store.search_runs([store.get_experiment_by_name("facecli").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    trials = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(run.info.run_name for run in trials) == [f"net-sweep-1.{n}" for n in range(1, 7)]
    # With no hidden layer its width changes nothing, so half the trials need no training.
    trained = {
        run.data.params["learning_rate"]: run
        for run in trials
        if run.data.tags["outcome"] != "repeat"
    }
    assert {rate: run.info.status for rate, run in trained.items()} == {
        "1e-06": "FINISHED",
        "0.002": "FINISHED",
        "1e+30": "FAILED",
    }
    assert "learning_rate" in trained["1e+30"].data.tags["error"]
    assert not any(key.startswith("test") for run in runs for key in run.data.metrics)

    params = load_params()
    assert (params.models["net"].learning_rate, params.models["net"].layers) == (0.002, [])
    accuracy = export_model(params, Dataset(Project.find())).validation.is_correct.mean()
    assert trained["0.002"].data.metrics["validation.accuracy"] == pytest.approx(accuracy)
    assert parent.data.metrics["validation.accuracy"] == pytest.approx(accuracy)

    assert facecli("sweep").stdout == table
    assert len(store.search_runs([parent.info.experiment_id])) == len(runs)


def test_pruned_trial_stops_after_one_third_of_epochs():
    write_color_dataset(Path("data"), red=10, blue=10)
    params, epochs = make_params(NET | {"epochs": 9}), []
    with pytest.raises(TrialPrunedError):
        TrialTrainer(preprocess_dataset(params)).train_candidate(
            params.models["net"], lambda epoch, _: epochs.append(epoch), lambda *_: True
        )
    assert epochs == [1, 2, 3]
