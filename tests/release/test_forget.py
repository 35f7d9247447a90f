"""After `forget`, no byte in the project holds the person's name or images."""

import hashlib
import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
from dvc.repo import Repo

from pipeline.artifacts.dataset import Dataset
from serving.common.project import Project
from serving.predictor import Predictor
from tests.support.environment import build_environment, run_command
from tests.support.people import write_image

NAMES = ("Quillon_Vasterby", "ada", "bo", "cy")
NAME_PARTS = (b"quillon", b"vasterby")


def read_all_files(*directories):
    paths = (path for directory in directories for path in Path(directory).rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_run_data():
    with closing(sqlite3.connect("mlflow.db")) as connection:
        metrics = connection.execute("SELECT run_uuid, key, value FROM metrics").fetchall()
        params = connection.execute("SELECT run_uuid, key, value FROM params").fetchall()
    return {row for row in (*metrics, *params) if row[1] != "preprocess.classes"}


def get_site_cache():
    with Repo() as repository:
        return Path(repository.site_cache_dir)


def kill_forget_at(message):
    command = ["facecli", "forget", "quillon vasterby", "--yes"]
    with subprocess.Popen(
        command, env=build_environment(), stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert any(message in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGKILL)


def test_forget_erases_name_and_images_despite_kills(monkeypatch, people, weights):
    for person, name in enumerate(NAMES):
        for index in range(5):
            write_image(Path("people", name, f"{index}.jpg"), people.crop_portrait(person, index))
    write_image(Path("people/ada/group.jpg"), people.compose_row((1, 6), (0, 6)))
    write_image(Path("library/new.jpg"), people.crop_portrait(0, 7))
    write_image(Path("library/other.jpg"), people.crop_portrait(2, 7))
    settings = [f"--set=faces.{key}={path}" for key, path in weights._asdict().items()]
    run_command("facecli", "init", "family", "--data=people", "--recipe=faces", *settings)
    monkeypatch.chdir("family")
    run_command("dvc", "repro")
    run_command("git", "add", "--all")
    run_command("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm", "Run")
    run_command("dvc", "exp", "run", "--set-param=export.stranger_rate=0.02")
    run_command("facecli", "search", "../library", "--label", NAMES[0])
    Predictor.load("models:/family@champion")
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    run_id = json.loads(Path("metrics.json").read_text())["run_id"]
    client.set_tag(run_id, "mlflow.note.content", "Added Quillon Vasterby.")
    client.set_tag(run_id, "deleted", f"{NAMES[0]} " * 400)  # long enough for its own page
    client.delete_tag(run_id, "deleted")

    sources = [*Path("data", NAMES[0]).iterdir(), Path("data/ada/group.jpg")]
    dataset = Dataset(Project.find())
    tensors = [entry.tensor for entry in dataset.entries if entry.label == NAMES[0]]
    traces = [
        *(path.read_bytes()[1000:1200] for path in sources),
        *(np.asarray(crop)[56].tobytes() for crop in dataset.shards.read(tensors)),
        find_indexed_embedding(Path("../library/new.jpg")),
    ]
    old_site_cache, run_data = get_site_cache(), read_run_data()
    before = read_all_files(".")
    assert all(any(trace in content for content in before.values()) for trace in traces)
    old_artifacts = {
        content
        for path, content in before.items()
        if path.name in ("model.onnx", "samples.png", "originals_and_crops.png", "index.html")
    }

    refusal = run_command("facecli", "forget", NAMES[0], stdin="n\n", expect=1)
    assert "data/ada/group.jpg" in refusal.stdout
    assert all(path.exists() for path in sources)
    kill_forget_at("Erasing DVC's outputs")
    kill_forget_at("Retraining")
    assert "is incomplete" in run_command("facecli", "forget", "ada", "--yes", expect=2).stderr
    output = run_command("facecli", "forget", NAMES[0], "--yes").stdout

    assert "still occurs" not in output
    files = read_all_files(".", old_site_cache, get_site_cache())
    git_objects = subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"])
    for path, content in (*files.items(), (Path(".git"), git_objects)):
        lowercase = os.fsencode(path).lower() + content.lower()
        assert not any(part in lowercase for part in NAME_PARTS), path
        assert not any(trace in content for trace in traces), path
        assert content not in old_artifacts, path
    assert len(list(Path("data").rglob("*.jpg"))) == 15
    assert find_indexed_embedding(Path("../library/other.jpg"))
    assert run_data <= read_run_data()
    champion = Predictor.load("models:/family@champion")
    assert champion.card.labels == ["ada", "bo", "cy"]
    assert champion.card.run_id == json.loads(Path("metrics.json").read_text())["run_id"]
    assert champion.predict_image("../library/new.jpg")[0].status == "unknown"
    assert json.loads(run_command("dvc", "status", "--json").stdout) == {}
    assert not run_command("git", "status", "--porcelain").stdout
    assert not run_command("git", "for-each-ref", "refs/exps").stdout
    assert "champion" in run_command("facecli", "models", "list").stdout


def find_indexed_embedding(path):
    with closing(sqlite3.connect(".facecli/cache/index.v1.sqlite")) as connection:
        query = "SELECT embedding FROM items JOIN images ON id = image_id WHERE sha256 = ?"
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        return connection.execute(query, [sha256]).fetchone()[0]
