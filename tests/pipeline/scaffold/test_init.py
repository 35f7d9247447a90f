import csv
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.params.loading import load_params
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import copy_images, inspect_data
from pipeline.scaffold.project import create_project
from serving.common.yaml_files import read_yaml
from serving.errors import UserError
from tests.support.environment import run_command
from tests.support.images import generate_image, preprocess_dataset, save_image, write_color_dataset

IMAGES = Path("images")
PROJECT = Path("my pets")


def snapshot_files(directory):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in directory.rglob("*") if p.is_file()}


def test_init_commits_complete_project_without_git_identity(tmp_path):
    original_files = snapshot_files(write_color_dataset(IMAGES, red=3, blue=3))
    no_identity = {"GIT_CONFIG_GLOBAL": str(tmp_path / "none"), "GIT_CONFIG_NOSYSTEM": "1"}
    overrides = ["--set", "models.dinov2=null", "--set", "models.efficientnet.epochs=5"]
    overrides += ["--set", "models.combined=null"]

    run_command("facecli", "init", PROJECT, "--data", IMAGES, *overrides, env=no_identity)

    assert snapshot_files(IMAGES) == original_files
    (PROJECT / "image.explained.png").touch()
    assert run_command("git", "status", "--porcelain", cwd=PROJECT).stdout == ""
    params = load_params(PROJECT / "params.yaml")
    assert (params.name, params.preprocess.size) == ("my-pets", (48, 48))
    assert [(name, c.epochs) for name, c in params.models.items()] == [("efficientnet", 5)]
    pointer = read_yaml(PROJECT / "data.dvc")
    assert (list(pointer), pointer["outs"][0]["nfiles"]) == (["outs"], 6)
    stages = read_yaml(PROJECT / "dvc.yaml")["stages"]
    assert "demo" not in stages
    assert stages["preprocess"]["deps"] == ["data"]
    assert "analytics = false" in (PROJECT / ".dvc/config").read_text()


def test_create_project_copies_only_images_listed_in_table(tmp_path, monkeypatch):
    for name in ("lists/a.png", "elsewhere/b.png", "lists/private.png"):
        save_image(generate_image(name), Path(name))
    table = Path("lists/pets.csv")
    table.write_text(f"Image;Class\na.png;=cat\n{tmp_path}/elsewhere/b.png;dog, old\n")

    create_project(PROJECT, table, "objects", [])

    monkeypatch.chdir(PROJECT)
    entries = preprocess_dataset(load_params()).entries
    assert {e.path: e.label for e in entries} == {
        "lists/a.png": "=cat",
        "elsewhere/b.png": "dog, old",
    }


def test_imported_table_keeps_box_column():
    write_color_dataset(IMAGES, red=1, blue=1)
    table = IMAGES / "faces.csv"
    table.write_text('path,label,box\nred/0.png,ann,"1,2,30,40"\nblue/0.png,bob,\n')

    copy_images(inspect_data(table, Preprocess()), Path("data"))

    with Path("data/labels.csv").open(newline="") as file:
        boxes = {row["label"]: row["box"] for row in csv.DictReader(file)}
    assert boxes == {"ann": "1,2,30,40", "bob": ""}


def test_create_project_declares_local_face_weights_as_dependencies(tmp_path):
    write_color_dataset(IMAGES, red=2, blue=2)
    embedder = tmp_path / "embedder.onnx"
    embedder.write_bytes(b"weights")

    create_project(PROJECT, IMAGES, "faces", ["faces.embedder=embedder.onnx"])

    assert read_yaml(PROJECT / "dvc.yaml")["stages"]["preprocess"]["deps"] == [
        "data",
        str(embedder),
    ]


@pytest.mark.parametrize(
    ("changed_arguments", "message"),
    [
        ({"recipe": "object"}, "object: unknown recipe: did you mean objects"),
        ({"overrides": ["preprocess.sise=64"]}, "preprocess.sise: unknown key: did you mean size"),
        ({"overrides": ["models.eficientnet.epochs=3"]}, "did you mean efficientnet"),
        ({"overrides": ["epochs"]}, "expected KEY=VALUE"),
        ({"data": Path("nowhere")}, "no such file or directory"),
        ({"data": IMAGES / "red"}, "no labelled images"),
        ({"directory": IMAGES}, "not empty"),
        ({"directory": IMAGES / "project"}, "is inside"),
        ({"recipe": "faces", "overrides": ["faces.embedder=gone.onnx"]}, "set faces.embedder"),
    ],
)
def test_create_project_rejects_invalid_arguments_before_writing(
    tmp_path, changed_arguments, message
):
    write_color_dataset(IMAGES, red=2, blue=2)
    original_files = snapshot_files(tmp_path)
    arguments = {"directory": PROJECT, "data": IMAGES, "recipe": "objects", "overrides": []}

    with pytest.raises(UserError, match=message):
        create_project(**arguments | changed_arguments)
    assert snapshot_files(tmp_path) == original_files


def test_create_project_rejects_insufficient_disk_space(monkeypatch):
    write_color_dataset(IMAGES, red=2, blue=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))

    with pytest.raises(UserError, match="insufficient disk space"):
        create_project(PROJECT, IMAGES, "objects", [])


def test_inspect_data_logs_and_excludes_unreadable_image(capsys):
    write_color_dataset(IMAGES, red=1, blue=1)
    (IMAGES / "green").mkdir()
    (IMAGES / "green/gone.png").symlink_to("unplugged/gone.png")

    plan = inspect_data(IMAGES, Preprocess())

    assert "Skipped: green/gone.png" in capsys.readouterr().err
    assert [s.path for s in plan.samples if not s.problem] == list(plan.files)
    shutil.rmtree(IMAGES / "red")
    with pytest.raises(UserError, match=r"only one class .* broken symlink"):
        inspect_data(IMAGES, Preprocess())
