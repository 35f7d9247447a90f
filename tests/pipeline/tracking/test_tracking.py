"""Runs, `facecli compare` and the registry, in real MLflow stores."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score
from werkzeug.serving import make_server

from pipeline.artifacts.training_record import TrainingRecord
from pipeline.evaluation.label_metrics import compute_jackknife
from pipeline.evaluation.metrics import compute_accuracy_interval
from pipeline.evaluation.paired_tests import SplitScore
from pipeline.params.writing import render_params
from pipeline.tracking.tracker import Tracker
from serving.common.project import Project
from serving.errors import UserError
from serving.registry.download import download_model
from serving.registry.store import open_store, paginate_results, translate_store_errors
from serving.runtime.model_card import read_model_card
from tests.support.color_model import write_color_model
from tests.support.environment import build_environment
from tests.support.images import make_params, preprocess_dataset, write_color_dataset

PARAMS = make_params(name="pets")
HISTORY = [{"train_loss": loss} for loss in (3.0, 2.0, 1.0)]


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """A store in a directory whose name needs URL escapes. Each test relocates a copy."""
    directory = tmp_path_factory.mktemp("store") / "50% off? #1"
    directory.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        Tracker(PARAMS, Project.find())
    return directory / "mlflow.db"


@pytest.fixture
def dataset(empty_store):
    shutil.copyfile(empty_store, "mlflow.db")
    Path("params.yaml").write_text(render_params(PARAMS))
    write_color_dataset(Path("data"), red=5, blue=5)
    return preprocess_dataset(PARAMS)


def log_training_run(dataset, params=PARAMS, between_epochs=lambda _epoch: None):
    candidate = params.models["net"]
    with Tracker(params, Project.find()).start_run("net", candidate, dataset, "c0ffee") as run:
        for epoch, metrics in enumerate(HISTORY, start=1):
            run.log_epoch(epoch, metrics)
            run.log_metrics({"epochs_done": epoch})
            between_epochs(epoch)
    fields = {"name": "net", "candidate": candidate, "git_commit": "c0ffee", "history": HISTORY}
    return TrainingRecord(run_id=run.id, **fields)


def publish_model(dataset, correct_count=20, params=PARAMS, register=True, jackknife=None):
    """Log a model as `select` does, with `correct_count` of 40 predictions correct."""
    trained, tracker = log_training_run(dataset, params), Tracker(params, Project.find())
    run = tracker.get_run(trained, dataset)
    low, high = compute_accuracy_interval(correct_count, 40)
    scores = {"accuracy": correct_count / 40, "accuracy_low": low, "accuracy_high": high}
    run.log_metrics({"validation": scores, "latency_ms": 12.34, "size_mb": 1.5})
    run.log_validation_score(SplitScore(np.arange(40) < correct_count, jackknife))
    model_id = run.log_model(write_color_model(Path("m.onnx"), run_id=run.id), None)
    run.mark_selected()
    if register:
        tracker.register_model(model_id, run)
    return run.id


def get_logged_model(run_id):
    store = open_store(Project.find())
    return store.get_logged_model(store.get_run(run_id).data.tags["model_id"])


def get_champion_run_id():
    return read_model_card(download_model("models:/pets@champion", Project.find())).run_id


def test_rollback_reverts_promotions_in_reverse_order(dataset, facecli):
    runs = [publish_model(dataset) for _ in range(3)]
    assert get_champion_run_id() == runs[0]
    assert (
        download_model("models:/pets/3", Project.find()).read_bytes() == Path("m.onnx").read_bytes()
    )

    facecli("models", "promote", "3")
    open_store(Project.find()).set_registered_model_alias(
        "pets", "champion", "2"
    )  # As MLflow's UI does.
    assert facecli("models", "list").stdout.splitlines()[2].split()[:3] == [
        "2",
        "champion",
        "net-2",
    ]
    assert "now version 3; it was version 2" in facecli("models", "rollback").stderr
    facecli("models", "rollback")
    assert get_champion_run_id() == runs[0]
    assert re.search(
        "no other version has been champion", facecli("models", "rollback", expect=2).stderr
    )


def test_experiment_becomes_champion_only_after_promote(dataset, facecli, monkeypatch):
    first = publish_model(dataset)
    monkeypatch.setenv("DVC_EXP_NAME", "bold")
    experiment_run_id = publish_model(dataset, register=False)
    assert get_champion_run_id() == first

    assert "now version 2" in facecli("models", "promote", "bold").stderr

    assert get_champion_run_id() == experiment_run_id
    assert "version 2 already" in facecli("models", "promote", "net-2-bold").stderr


def test_invalid_reference_or_corrupt_model_is_rejected(dataset, facecli):
    first, _ = publish_model(dataset), publish_model(dataset)
    for arguments, message in [
        (["models", "promote", "7"], r"@champion \(version 1\), versions 2, 1.*net-2, net-1"),
        (["models", "promote", "' or name != '"], "no such version or run"),
        (["models", "promote", "2", "--alias", "latest"], "MLflow reserves latest"),
        (["models", "rollback", "--alias", "canary"], "no such alias.*@champion"),
        (["models", "list", "--name", "it's"], "which has: pets"),
        (["models", "show", "models:/pets@chump"], "@champion"),
        (["compare", "net-9"], "net-2, net-1"),
    ]:
        assert re.search(message, facecli(*arguments, expect=2).stderr)

    model_id = (
        open_store(Project.find()).get_model_version("pets", "2").source.removeprefix("models:/")
    )
    next(Path("mlruns").rglob(f"{model_id}/artifacts/model.onnx")).write_text("corrupt")
    assert re.search("not an ONNX file", facecli("models", "promote", "2", expect=2).stderr)
    assert get_champion_run_id() == first


def test_compare_reports_paired_test_and_data_mismatch(dataset, facecli):
    publish_model(dataset, correct_count=30)
    faster = make_params(PARAMS.models["net"].model_dump() | {"epochs": 99}, name="pets")
    publish_model(dataset, correct_count=28, params=faster)
    weak = publish_model(dataset, correct_count=20)

    text = facecli("compare", "models:/pets@champion", "net-2", weak[:8]).stdout

    exact = binomtest(30, 40).proportion_ci(method="wilson")
    assert f"75.0% ({100 * exact.low:.1f}-{100 * exact.high:.1f})  -     12.3 ms  1.5 MB" in text
    assert ["epochs", "8", "99", "8"] in [line.split() for line in text.splitlines()]
    assert "net-1 ties with net-2" in text
    assert "net-1 beats net-3" in text
    assert f"p = {binomtest(10, 10, alternative='greater').pvalue:.2g}" in text
    assert "not comparable" not in text
    publish_model(dataset, correct_count=27)  # Beyond the tie margin, but not significant.
    assert "net-1 leads net-4" in facecli("compare", "net-1", "net-4").stdout

    write_color_dataset(Path("data"), green=5)
    other = preprocess_dataset(PARAMS)
    other.summary.data_hash = "other-data"
    publish_model(other)
    text = "".join(facecli("compare", "net-1", "m.onnx"))
    assert "different data" in text
    assert "p = " not in text
    lines = facecli("compare", "--json", "--last=2").stdout.splitlines()
    assert [json.loads(line)["run"] for line in lines] == ["net-5", "net-4"]


def test_concurrent_experiments_share_new_store(tmp_path):
    write_color_dataset(Path("data"), red=2, blue=2)
    preprocess_dataset(PARAMS)
    Path("params.yaml").write_text(render_params(PARAMS))
    script = """
from serving.common.project import Project
from pipeline.artifacts.dataset import Dataset
from pipeline.params.loading import load_params
from pipeline.tracking.tracker import Tracker
params, dataset = load_params(), Dataset(Project.find())
print(flush=True)
input()
tracker = Tracker(params, dataset.project)
with tracker.start_run("net", params.models["net"], dataset, None) as run:
    run.log_text("", "layers.txt")
"""

    def start_stage(name):
        """As `dvc exp run --temp` starts a stage: in a copy, with the real project in DVC_ROOT."""
        shutil.copytree("build", f"{name}/build")
        shutil.copy("params.yaml", name)
        env = build_environment(DVC_ROOT=str(tmp_path), DVC_EXP_NAME=name)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        return subprocess.Popen([sys.executable, "-c", script], cwd=name, env=env, **pipes)

    with start_stage("a") as first, start_stage("b") as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
        assert (first.wait(), second.wait()) == (0, 0)

    store = open_store(Project.find())
    runs = store.search_runs([store.get_experiment_by_name("pets").experiment_id])
    assert {run.info.run_name for run in runs} in ({"net-1-a", "net-2-b"}, {"net-1-b", "net-2-a"})
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert len(list(Path("mlruns").rglob("layers.txt"))) == 2
    assert not list(Path().glob("[ab]/ml*"))


def test_changed_export_params_create_copy_of_run(dataset):
    trained = log_training_run(dataset)
    strict = make_params(name="pets", export={"unknown_rate": 0.3})

    ids = [
        Tracker(params, Project.find()).get_run(trained, dataset).id
        for params in (PARAMS, strict) * 2
    ]

    assert ids[0] == ids[2] == trained.run_id != ids[1] == ids[3]
    curve = open_store(Project.find()).get_metric_history(ids[1], "epoch/train_loss")
    assert [(point.step, point.value) for point in curve] == [(1, 3), (2, 2), (3, 1)]


def test_logged_model_accepts_experiment_name_with_reserved_characters(dataset, monkeypatch):
    monkeypatch.setenv("DVC_EXP_NAME", "lr0.01%'\"")
    assert get_logged_model(publish_model(dataset)).name == "net-1-lr0_01___"


def test_logged_model_links_to_version_metrics_and_params(dataset):
    run_id = publish_model(dataset, correct_count=30)

    model = get_logged_model(run_id)
    assert json.loads(model.tags["mlflow.modelVersions"]) == [{"name": "pets", "version": 1}]
    assert {metric.key: metric.value for metric in model.metrics}["validation.accuracy"] == 0.75
    assert model.params["epochs"] == "8"
    assert len(open_store(Project.find()).get_metric_history(run_id, "validation.accuracy")) == 1


def test_compare_tests_mean_average_precision_if_every_run_has_one(dataset, facecli):
    rng = np.random.default_rng(0)
    targets, noise = rng.integers(2, size=(40, 3)), rng.normal(size=(40, 3))
    weak, strong = targets + 3 * noise, targets + 0.3 * noise
    publish_model(dataset, correct_count=30, jackknife=compute_jackknife(weak, targets))
    publish_model(dataset, correct_count=20, jackknife=compute_jackknife(strong, targets))
    publish_model(dataset, correct_count=10)

    text = facecli("compare", "1", "2").stdout
    _, exact_match_test, _ = facecli("compare", "--json", "1", "2", "3").rows

    gain = average_precision_score(targets, strong) - average_precision_score(targets, weak)
    assert f"net-2 beats net-1: on 40 validation images, the first has {100 * gain:.1f} " in text
    assert (exact_match_test["best_run"], exact_match_test["metric"]) == ("net-1", "accuracy")


def test_compare_json_tests_versions_from_subdirectory(dataset, facecli, monkeypatch):
    publish_model(dataset, correct_count=30)
    publish_model(dataset, correct_count=20)
    Path("dvc.yaml").touch()
    Path("weights").mkdir()
    Path("params.yaml").write_text("{name: pets, models: {net: {backbone: weights}}}")
    monkeypatch.chdir("data")

    best, other = facecli("compare", "--json", "1", "2").rows

    assert (best["run"], best["verdict"]) == ("net-1", None)
    assert (other["run"], other["best_run"], other["verdict"]) == ("net-2", "net-1", "beats")
    assert other["p_value"] == pytest.approx(0.5**10)


@pytest.mark.parametrize(
    ("is_remote", "upload_images", "expected_count"), [(0, False, 1), (1, False, 0), (1, True, 1)]
)
def test_images_reach_remote_store_only_on_request(
    dataset, monkeypatch, is_remote, upload_images, expected_count
):
    if is_remote:  # Only the plain sqlite:/// scheme counts as a local store.
        open_store(Project.find())
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite+pysqlite:///{Path.cwd()}/mlflow.db")
    params = make_params(name="pets", select={"upload_images": upload_images})

    run = Tracker(params, Project.find()).get_run(log_training_run(dataset, params), dataset)
    run.log_image(Image.new("RGB", (4, 4)), "samples")

    assert len(list(Path("mlruns").rglob("samples.png"))) == expected_count


def test_paginate_results_reads_all_pages(dataset):
    run_ids = {log_training_run(dataset).run_id for _ in range(3)}
    store = open_store(Project.find())
    experiment = store.get_experiment_by_name("pets").experiment_id
    assert {
        run.info.run_id for run in paginate_results(store.search_runs, [experiment], max_results=1)
    } == run_ids


def test_training_continues_during_server_outage(dataset, monkeypatch, caplog):
    from mlflow.server import app, handlers

    # MLflow's own server, in a thread, on this project's store.
    monkeypatch.setattr(
        handlers, "_tracking_store", open_store(Project.find())._tracking_client.store
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:secret@127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    def start_server():
        server = make_server("127.0.0.1", port, app)
        thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
        thread.start()
        return lambda: (server.shutdown(), thread.join())

    stop_server = start_server()
    trained = log_training_run(dataset, between_epochs=lambda epoch: epoch == 1 and stop_server())
    with pytest.raises(UserError, match="is unreachable") as error_info, translate_store_errors():
        Tracker(PARAMS, Project.find())
    (line,) = [line for line in caplog.messages if "MLflow" in line]
    assert "Training continues" in line
    assert "secret" not in line + str(error_info.value)

    stop_server = start_server()
    tracker = Tracker(PARAMS, Project.find())
    assert tracker.client.get_run(trained.run_id).info.status == "KILLED"
    assert tracker.get_run(trained, dataset).id == trained.run_id
    assert tracker.client.get_run(trained.run_id).info.status == "FINISHED"
    curve = tracker.client.get_metric_history(trained.run_id, "epoch/train_loss")
    assert [point.step for point in curve] == [1, 2, 3]
    stop_server()
