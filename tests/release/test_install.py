"""The installation in docs/install.md: outside the checkout, and without constraints.txt."""

import json
import os
import re
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import BIN, REPOSITORY, run_command
from tests.support.images import TINY_NETWORK, write_color_dataset
from tests.support.server import start_server


@pytest.fixture(params=["wheel", "git"])
def source_url(request, clone):
    if request.param == "git":
        return f"git+{clone.as_uri()}"
    run_command("uv", "build", "--quiet", "--out-dir", clone.parent / "dist", cwd=clone)
    return next((clone.parent / "dist").glob("*.whl")).as_uri()


def test_base_install_serves_and_train_extra_trains(
    source_url, user_environment, tmp_path, monkeypatch
):
    page = (REPOSITORY / "docs/install.md").read_text()
    create, activate, install = re.findall(r"```sh\n(uv venv.*?)```", page, re.DOTALL)[
        0
    ].splitlines()
    venv = tmp_path / "facecli-env"
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/uv").symlink_to(BIN / "uv")
    search_path = os.pathsep.join([str(tmp_path / "tools"), user_environment["PATH"]])
    activated = {"PATH": os.pathsep.join([str(venv / "bin"), search_path])}

    def run_shell(*lines):
        environment = user_environment | {"PATH": search_path, "SOURCE": source_url}
        subprocess.run(["bash", "-ec", "\n".join(lines)], env=environment, check=True)

    def predict_label(*arguments, cwd=None):
        command = ("facecli", "predict", "--format=jsonl", "--no-unknown", *arguments)
        return json.loads(run_command(*command, cwd=cwd, env=activated).stdout)["label"]

    run_shell(create, activate, install.replace("[train]", ""))
    assert subprocess.run([venv / "bin/python", "-c", "import tensorflow"]).returncode
    model = write_color_model(tmp_path / "colors.onnx")
    (tmp_path / "blue.jpg").write_bytes(encode_solid_image("blue"))
    assert predict_label("blue.jpg", "--model", model) == "blue"
    monkeypatch.setattr("tests.support.server.BIN", venv / "bin")
    with start_server(tmp_path, "--model", model) as server:
        assert server.predict_label(encode_solid_image("red")) == "red"
        assert server.client.get("/").status_code == server.client.get("/docs").status_code == 200
    result = run_command("facecli", "init", "pets", "--data=.", env=activated, expect=2)
    assert "'train' extra" in result.stderr

    run_shell(activate, install)
    for command in ("facecli", "dvc", "mlflow"):
        assert shutil.which(command, path=activated["PATH"]) == str(venv / "bin" / command)
    write_color_dataset(tmp_path / "images", red=20, blue=20)
    YAML().dump({"preprocess": {"size": 16}, "models": {"net": TINY_NETWORK}}, tmp_path / "r.yaml")
    assert "mnist-2conv" in run_command("facecli", "recipes", env=activated).stdout
    run_command("facecli", "init", "pets", "--data=images", "--recipe=r.yaml", env=activated)
    run_command("dvc", "repro", cwd="pets", env=activated)
    assert predict_label("../images/blue/0.png", cwd="pets") == "blue"
    assert (tmp_path / "pets/reports/index.html").is_file()
    shutil.rmtree(venv)


@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_28", "x86_64-pc-windows-msvc"])
@pytest.mark.parametrize(
    ("extra", "cuda_version"), [("cuda12", "12"), ("cuda12-serve", "12"), ("cuda13", "13")]
)
def test_cuda_extra_resolves_with_constraints_to_one_cudnn(platform, extra, cuda_version):
    options = ("--no-annotate", "--constraint=constraints.txt", f"--python-platform={platform}")

    pins = run_command(
        "uv", "pip", "compile", "pyproject.toml", f"--extra={extra}", *options, cwd=REPOSITORY
    ).stdout

    assert re.findall(r"(?m)^nvidia-cudnn-cu(\d+)==", pins) == [cuda_version]
    assert re.findall(r"(?m)^(onnxruntime\S*)==", pins) == ["onnxruntime-gpu"]
