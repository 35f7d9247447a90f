"""What the index stores, reuses and drops."""

import hashlib
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from serving.batch.library import erase_label, load_library
from serving.common.project import Project
from serving.index.store import INDEX_FILE, MAX_ENCODERS
from serving.media.discovery import ImageScanner
from serving.predictor import Predictor
from tests.support.color_model import COLORS, encode_solid_image, write_color_model
from tests.support.environment import BIN
from tests.support.people import compose_image, write_image

IMAGES, CACHE = Path("images"), Path(".facecli/cache")


@pytest.fixture
def project():
    Path("dvc.yaml").touch()
    for index, color in enumerate(COLORS):
        write_image(IMAGES / f"{index}.jpg", encode_solid_image(color))
    return Project(Path.cwd())


@pytest.fixture
def predictor(project):
    return Predictor(write_color_model(Path("models/model.onnx")), "cpu")


@pytest.fixture
def old_files(monkeypatch):
    """Make every file old enough for its signature to stand for its content."""
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 1000)


def count_rows(table):
    with closing(sqlite3.connect(CACHE / INDEX_FILE)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def read_stored_bytes():
    return b"".join(path.read_bytes() for path in CACHE.iterdir())


def load_labels(predictor, project):
    library = load_library(predictor, [IMAGES], project)
    return [prediction.label for (prediction,) in library.predict_images(predictor)]


@pytest.mark.parametrize("are_files_old", [False, True])
def test_only_new_content_is_embedded(predictor, project, embedded_crops, request, are_files_old):
    if are_files_old:
        request.getfixturevalue("old_files")
    assert load_labels(predictor, project) == ["red", "green", "blue"]
    shutil.copy(IMAGES / "0.jpg", IMAGES / "3.jpg")
    (IMAGES / "2.jpg").rename(IMAGES / "4.jpg")
    (IMAGES / "1.jpg").write_bytes(encode_solid_image((200, 0, 0)))

    assert load_labels(predictor, project) == ["red", "red", "red", "blue"]
    assert len(embedded_crops) == 4
    assert [count_rows(table) for table in ("files", "images", "items")] == [4, 3, 3]


def test_unchanged_files_are_not_read(predictor, project, old_files, monkeypatch):
    os.utime(IMAGES / "0.jpg", (0, time.time() + 10**6))
    expected = load_labels(predictor, project)
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail(f"read {path}"))

    assert load_labels(predictor, project) == expected


def test_worker_processes_write_to_the_index(predictor, project):
    staged_predictor = Predictor(predictor.path, "cpu", mode="staged", cpu_count=2)

    assert load_labels(staged_predictor, project) == ["red", "green", "blue"]
    assert count_rows("items") == 3


@pytest.mark.parametrize("max_look_up_count", [2, 2000])
def test_stored_faces_equal_computed_ones(
    project, face_model, people, old_files, monkeypatch, embedded_crops, max_look_up_count
):
    monkeypatch.setattr("serving.index.store._MAX_QUERY_PARAMETERS", max_look_up_count)
    write_image(IMAGES / "0.jpg", people.compose_row((0, 5), (20, 2), (1, 5)))
    write_image(IMAGES / "1.jpg", compose_image((64, 64), []))
    write_image(IMAGES / "2.jpg", people.crop_portrait(2, 5))
    predictor = Predictor(face_model, "cpu")

    computed, stored = (load_library(predictor, [IMAGES], project) for _ in range(2))

    assert len(embedded_crops) == 4
    assert stored.image_indices.tolist() == [0, 0, 0, 2]
    for name in ("paths", "sha256s", "image_sizes", "boxes", "qualities", "rolls", "embeddings"):
        assert np.array_equal(getattr(stored, name), getattr(computed, name)), name
    assert stored.sha256s[3] == hashlib.sha256((IMAGES / "2.jpg").read_bytes()).hexdigest()
    expected = predictor.predict_files(ImageScanner().find([IMAGES]))
    assert stored.predict_images(predictor) == list(expected)


def test_deleted_files_leave_no_trace_but_unmounted_ones_stay(predictor, project, monkeypatch):
    drive = project.root.resolve() / "drive"
    write_image(drive / "remote.jpg", encode_solid_image((1, 2, 3)))
    is_mount = os.path.ismount
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda p: os.fsdecode(p) == str(drive) or is_mount(p))
        deleted_embedding = load_library(predictor, [IMAGES, drive], project).embeddings[0]
    assert deleted_embedding.tobytes() in read_stored_bytes()
    (drive / "remote.jpg").unlink()
    (IMAGES / "0.jpg").unlink()

    load_library(predictor, [IMAGES / "1.jpg"], project)

    assert count_rows("files") == count_rows("items") == 3
    assert b"remote.jpg" in read_stored_bytes()
    assert deleted_embedding.tobytes() not in read_stored_bytes()


def test_least_recently_used_encoder_is_dropped(project):
    for index in range(MAX_ENCODERS + 1):
        model = write_color_model(Path("model.onnx"), body_id=str(index))
        load_library(Predictor(model, "cpu"), [IMAGES], project)

    assert count_rows("items") == 3 * MAX_ENCODERS


@pytest.mark.parametrize("part", ["header", "schema", "hash", "embedding"])
def test_corrupt_index_is_rebuilt(predictor, project, part):
    library = load_library(predictor, [IMAGES], project)
    target = {
        "header": b"SQLite format 3",
        "schema": b"AFTER DELETE",
        "hash": library.sha256s[0].encode(),
        "embedding": library.embeddings[0].tobytes(),
    }[part]
    content = (CACHE / INDEX_FILE).read_bytes()
    assert target in content
    (CACHE / INDEX_FILE).write_bytes(content.replace(target, b"\xff" * len(target)))

    assert load_labels(predictor, project) == ["red", "green", "blue"]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE items SET x1 = x1 + 1",
        "UPDATE items SET quality = 0",
        "UPDATE items SET embedding = 'text'",
        "UPDATE images SET width = width + 1",
        "DELETE FROM items",
        "ALTER TABLE items RENAME roll TO rolm",
        "INSERT INTO files VALUES (0, 0, NULL, '')",
        "INSERT INTO files VALUES (x'2f00', x'2f', NULL, '')",
    ],
)
def test_corrupt_value_does_not_change_the_faces(project, face_model, people, statement):
    predictor, paths = Predictor(face_model, "cpu"), [people.get_path(0, 5)]
    expected = load_library(predictor, paths, project)
    with closing(sqlite3.connect(CACHE / INDEX_FILE)) as connection, connection:
        connection.execute(statement)

    actual = load_library(predictor, paths, project)

    assert (actual.boxes, actual.image_sizes) == (expected.boxes, expected.image_sizes)
    assert actual.qualities.tolist() == expected.qualities.tolist() != []
    assert (count_rows("files"), count_rows("items")) == (1, len(expected.boxes))


def test_only_library_commands_store_embeddings(project, face_model, facecli, people):
    shutil.copytree(face_model.parent, "models")
    write_image(CACHE / "seen-faces.v1.sqlite", b"from version 0.1.0")
    stranger = people.get_path(20, 2)

    facecli("predict", stranger)
    facecli("predict", people.get_path(0, 5), "--sort-into=sorted", "--no-cache")
    facecli("search", stranger, "--label=ada", "--no-cache")
    assert list(CACHE.iterdir()) == []

    facecli("predict", people.get_path(0, 5), "--sort-into=sorted")
    facecli("predict", stranger)
    facecli("search", people.get_path(0, 5), "--like", stranger)
    assert count_rows("files") == count_rows("images") == 1


def test_sorting_with_an_object_model_reuses_the_index(predictor, facecli, embedded_crops):
    for _ in range(2):
        facecli("predict", IMAGES, "--sort-into=sorted")

    assert len(embedded_crops) == 3
    assert [path.name for path in Path("sorted/blue").iterdir()] == ["2.jpg"]


def test_erased_label_leaves_no_bytes_while_another_connection_is_open(predictor, project):
    write_image(IMAGES / "Red team.jpg", encode_solid_image((0, 99, 0)))
    library = load_library(predictor, [IMAGES], project)
    with closing(sqlite3.connect(CACHE / INDEX_FILE)) as connection:
        connection.execute("SELECT count(*) FROM files").fetchall()

        assert erase_label(project, "red", predictor, [library.sha256s[2]]) == 3

        content = read_stored_bytes()
    assert [row.tobytes() in content for row in library.embeddings] == [False, True, False, False]
    assert [sha256.encode() in content for sha256 in library.sha256s] == [False, True, False, False]
    assert b"Red team" not in content
    assert erase_label(project, "red", None) == 1


def test_concurrent_processes_create_and_fill_one_index(predictor):
    for index in range(200):
        write_image(IMAGES / f"more/{index}.png", encode_solid_image((0, 0, index), format="PNG"))
    command = [BIN / "facecli", "search", IMAGES, "--label=blue"]

    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]

    outputs = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(outputs) == 1
    assert count_rows("files") == count_rows("items") == 203
