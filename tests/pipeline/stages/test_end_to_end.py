"""A project's lifecycle, with real DVC, MLflow and onnxruntime."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import mlflow
from ruamel.yaml import YAML

from pipeline.artifacts.data_version import read_data_version
from serving.predictor import Predictor
from tests.support.environment import build_environment, run_command
from tests.support.images import TINY_NETWORK, write_color_dataset

RECIPE = {
    "preprocess": {"size": 16},
    "models": {"conv": TINY_NETWORK, "wide": {"layers": [{"dense": 256}], "epochs": 5}},
}


def run_repro(*arguments):
    """Run `dvc repro`, and return the names of the stages that ran."""
    return re.findall(r"Running stage '(.+)'", run_command("dvc", "repro", *arguments).stdout)


def commit_all(message):
    run_command("git", "add", "--all")
    run_command(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", message
    )


def set_param(model, key, value):
    params = YAML().load(Path("params.yaml"))
    params["models"][model][key] = value
    YAML().dump(params, Path("params.yaml"))


def open_client():
    uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    return mlflow.MlflowClient(uri, uri)


def list_runs():
    return open_client().search_runs([open_client().get_experiment_by_name("pets").experiment_id])


def run_predict(*arguments):
    lines = run_command("facecli", "predict", "--format=jsonl", "--no-unknown", *arguments).stdout
    return [json.loads(line) for line in lines.splitlines()]


def test_project_trains_registers_and_restores_model(tmp_path, monkeypatch):
    write_color_dataset(Path("images"), red=20, blue=20)
    green = write_color_dataset(tmp_path / "new", start=100, green=1)
    YAML().dump(RECIPE, Path("tiny.yaml"))
    run_command("facecli", "init", "pets", "--data", "images", "--recipe", "tiny.yaml")
    monkeypatch.chdir("pets")

    assert_first_run_is_tracked_and_registered()
    commit_all("Two colors")
    first_model = Path("models/model.onnx").read_bytes()
    assert run_repro() == []
    assert len(list_runs()) == 2

    assert_kill_preserves_model_and_data(first_model)
    set_param("wide", "epochs", 5)
    set_param("wide", "learning_rate", 0.002)
    assert run_repro() == ["train@wide", "export@wide", "select", "report"]
    assert sorted(run.info.status for run in list_runs()) == ["FINISHED"] * 3 + ["KILLED"]
    commit_all("A higher rate")

    # A new class, in a project directory that has been renamed.
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "renamed"))
    write_color_dataset(Path("data"), green=20)
    assert "train@conv" in run_repro()
    commit_all("Three colors")
    assert run_predict(green)[0]["label"] == "green"
    assert run_predict(green, "--model", "models:/pets/2")[0]["label"] == "green"
    assert run_predict(green, "--model", "models:/pets@champion")[0]["label"] != "green"
    assert not (tmp_path / "pets").exists()

    assert_experiment_is_logged_but_not_registered()

    run_command("git", "checkout", "HEAD~3")
    run_command("dvc", "checkout")
    assert sorted(path.name for path in Path("data").iterdir()) == ["blue", "red"]
    assert Path("models/model.onnx").read_bytes() == first_model
    assert run_repro() == []


def assert_first_run_is_tracked_and_registered():
    head = run_command("git", "rev-parse", "HEAD").stdout.strip()
    assert len(run_repro()) == 7

    metrics = json.loads(Path("metrics.json").read_text())
    manifest = map(json.loads, Path("build/dataset/manifest.jsonl").read_text().splitlines())
    test = {
        f"data/{entry['path']}": entry["label"] for entry in manifest if entry["split"] == "test"
    }
    assert {row["path"]: row["label"] for row in run_predict(*test)} == test
    assert metrics["model"] == "conv"
    assert (metrics["test"]["accuracy"], metrics["test"]["images"]) == (1, 6)
    assert "conv" in Path("reports/index.html").read_text()

    card = Predictor.load().card
    winner = open_client().get_run(card.run_id)
    assert card.data_hash == winner.data.tags["data_hash"] == read_data_version(Path("data.dvc"))
    assert winner.data.tags["mlflow.source.git.commit"] == head
    assert winner.data.params["learning_rate"] == "0.02"
    assert len(open_client().get_metric_history(card.run_id, "epoch/validation_loss")) == 8
    assert "figures/learning_curves.png" in {
        artifact.path for artifact in open_client().list_artifacts(card.run_id, "figures")
    }
    assert [run.info.run_id for run in list_runs() if "test.accuracy" in run.data.metrics] == [
        card.run_id
    ]
    assert all(run.outputs.model_outputs for run in list_runs())
    assert open_client().get_model_version_by_alias("pets", "champion").run_id == card.run_id


def assert_kill_preserves_model_and_data(last_good_model):
    set_param("wide", "epochs", 1_000_000)
    process = subprocess.Popen(["dvc", "repro"], env=build_environment(), start_new_session=True)
    try:
        while not list(Path(".facecli/checkpoints").glob("[!.]*.npz")):
            assert process.poll() is None
            time.sleep(0.2)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    assert Path("models/model.onnx").read_bytes() == last_good_model
    assert len(list(Path("data").rglob("*.png"))) == 40
    assert "RUNNING" in {run.info.status for run in list_runs()}


def assert_experiment_is_logged_but_not_registered():
    identity = {f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")}
    identity |= {f"GIT_{role}_EMAIL": "test@localhost" for role in ("AUTHOR", "COMMITTER")}
    change = "models.conv.learning_rate=0.03"

    run_command("dvc", "exp", "run", "--temp", "--name", "lr0.03", "-S", change, env=identity)

    (experiment_run,) = [
        run for run in list_runs() if run.data.tags.get("dvc_experiment") == "lr0.03"
    ]
    assert (experiment_run.data.params["learning_rate"], experiment_run.info.status) == (
        "0.03",
        "FINISHED",
    )
    assert list(Path("mlruns").rglob(experiment_run.info.run_id))
    assert len(open_client().search_model_versions("name = 'pets'")) == 2

    # The documented way to add images survives the forced checkout of `dvc exp apply`.
    image_path = Path("data/red/new.png")
    image_path.write_bytes(content := next(Path("data/red").iterdir()).read_bytes() + b"\0")
    run_command("dvc", "add", "data")
    run_command("git", "commit", "--all", "-m", "Add an image", env=identity)
    run_command("dvc", "exp", "apply", "lr0.03", env=identity)
    assert not image_path.exists()
    run_command("git", "reset", "--hard")
    run_command("dvc", "checkout", "--force")
    assert image_path.read_bytes() == content
