"""A failed run preserves the images and the previous model, and the next run recovers."""

import json
import resource
import signal
import socket
import subprocess
from itertools import count
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from serving.predictor import Predictor
from tests.support.environment import build_environment, run_command
from tests.support.images import TINY_NETWORK, write_color_dataset

STAGES = ("preprocess", "train@net", "export@net", "select", "report")
IMAGE_NUMBERS = count(100)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    write_color_dataset(directory / "images", red=20, blue=20)
    YAML().dump({"preprocess": {"size": 16}, "models": {"net": TINY_NETWORK}}, directory / "r.yaml")
    run_command("facecli", "init", "pets", "--data=images", "--recipe=r.yaml", cwd=directory)
    run_command("dvc", "repro", cwd=directory / "pets")
    return directory / "pets"


@pytest.fixture(autouse=True)
def stale_project(trained_project, monkeypatch):
    """Add an image to invalidate every stage. After the test, assert that one run recovers."""
    monkeypatch.chdir(trained_project)
    write_color_dataset(Path("data"), start=next(IMAGE_NUMBERS), red=1)
    images = {path: path.read_bytes() for path in Path("data").rglob("*.png")}
    yield
    assert_model_is_valid()
    run_command("dvc", "repro")
    assert json.loads(run_command("dvc", "status", "--json").stdout) == {}
    assert {path: path.read_bytes() for path in Path("data").rglob("*.png")} == images
    assert Predictor.load().card.data_hash in Path("data.dvc").read_text()
    assert not [*Path("models").glob(".*"), *Path("reports").glob(".*")]
    assert ".partial" not in run_command("git", "status", "--short").stdout


def assert_model_is_valid():
    assert Predictor.load(unknown=False).predict_image(Path("data/blue/0.png"))[0].label == "blue"
    assert json.loads(Path("metrics.json").read_text())["model"] == "net"


def start_repro(**env):
    return subprocess.Popen(
        ["dvc", "repro"],
        env=build_environment(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def signal_run_at_event(stage, event, argument_suffix, signal_number):
    """Signal `dvc repro` when `stage` raises the audit `event`, and return its output."""
    trigger = json.dumps([stage, event, argument_suffix, signal_number])
    with start_repro(
        PYTHONPATH=str(Path(__file__).with_name("signal_injection")), SIGNAL_INJECTION=trigger
    ) as process:
        output = process.stdout.read()
    assert "Signal injected" in output, output
    assert process.returncode
    return output


def test_sigkill_during_stage_output_preserves_model():
    for trigger in (
        ("preprocess", "open", "manifest.jsonl"),
        ("preprocess", "os.rename", "build/dataset"),
        ("train@net", "open", "body.npz"),
        ("export@net", "os.rename", "model.onnx"),
        ("select", "os.rename", "models/model.onnx"),
        ("select", "os.rename", "metrics.json"),
        ("report", "os.rename", "index.html"),
    ):
        signal_run_at_event(*trigger, signal.SIGKILL)
        assert_model_is_valid()


def test_sigint_exits_without_traceback():
    for trigger in (("import", "mlflow"), ("import", "tensorflow"), ("open", "body.npz")):
        assert "Traceback" not in signal_run_at_event("train@net", *trigger, signal.SIGINT)


def test_write_failure_in_each_stage_exits_2_and_preserves_model():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    for stage in STAGES:
        command = ["facecli", "stage", *stage.split("@")]
        result = subprocess.run(
            command,
            env=build_environment(),
            capture_output=True,
            text=True,
            preexec_fn=limit_file_size,
        )

        assert result.returncode == 2, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        assert_model_is_valid()
        run_command("dvc", "repro", stage)


def test_concurrent_runs_exit_without_traceback():
    with start_repro() as first, start_repro() as second:
        output = first.stdout.read() + second.stdout.read()

    assert "Traceback" not in output


def test_unreachable_hub_reports_download_error(tmp_path):
    original_params = Path("params.yaml").read_text()
    params = YAML().load(original_params)
    params["models"]["net"] = {"backbone": "resnet18"}
    YAML().dump(params, Path("params.yaml"))

    with socket.create_server(("127.0.0.1", 0)) as closed_server:
        hub_url = f"http://127.0.0.1:{closed_server.getsockname()[1]}"
    try:
        hub_environment = {"HF_ENDPOINT": hub_url, "HF_HUB_CACHE": str(tmp_path)}
        assert (
            "failed to download"
            in run_command("dvc", "repro", env=hub_environment, expect=255).stderr
        )
    finally:
        Path("params.yaml").write_text(original_params)
