"""The `search` command."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import BIN
from tests.support.people import compose_image, write_image

MODEL = Path("models/model.onnx")


@pytest.fixture
def search(facecli):
    Path("dvc.yaml").touch()
    return lambda *options, **code: facecli("search", "images", *options, **code).stdout.split()


@pytest.fixture
def colors():
    """Thirty random colors, including dark ones that the model rejects."""
    values = np.random.default_rng(0).integers(1, 150, (30, 3))
    write_color_model(MODEL)
    paths = [f"images/{index:02}.png" for index in range(len(values))]
    for path, color in zip(paths, values.tolist(), strict=True):
        write_image(Path(path), encode_solid_image(tuple(color), format="PNG"))
    return dict(zip(paths, values, strict=True))


@pytest.mark.parametrize(
    ("card_fields", "labels", "options"),
    [
        ({}, ["red"], []),
        ({}, ["blue"], ["--min-confidence=0.7"]),
        ({"label_thresholds": [0.2, 0.2, 0.2]}, ["red", "green"], []),
    ],
)
def test_label_search_agrees_with_predict(search, facecli, colors, card_fields, labels, options):
    write_color_model(MODEL, **card_fields)
    rows = facecli("predict", "images", "--format=jsonl", *options).rows
    pairs = {(row["path"], row["label"]) for row in rows}
    expected = [path for path in colors if all((path, label) in pairs for label in labels)]

    assert 0 < len(expected) < 15
    for _ in range(2):
        assert search(*(f"--label={label}" for label in labels), *options) == expected


def test_example_ranks_images_by_cosine_similarity(search, colors):
    write_image(Path("example.png"), encode_solid_image((200, 100, 0), format="PNG"))
    cosines = {p: c @ (200, 100, 0) / np.linalg.norm(c) / 50_000**0.5 for p, c in colors.items()}
    ranking = sorted(cosines, key=cosines.get, reverse=True)

    assert search("--like=example.png") == ranking[:20]
    assert search("--like=example.png", "--limit=3") == ranking[:3]
    assert search("--like=example.png", "--threshold=0.9") == [
        path for path in ranking if cosines[path] >= 0.9
    ]
    red_paths = search("--label=red")
    assert search("--like=example.png", "--label=red") == [p for p in ranking if p in red_paths]


def test_face_search_by_names_and_by_an_unenrolled_example(search, face_model, people):
    shutil.copytree(face_model.parent, "models")
    write_image(Path("images/ada.jpg"), people.compose_row((20, 2), (0, 5)))
    write_image(Path("images/both.jpg"), people.compose_row((1, 5), (0, 4)))
    wall = write_image(Path("images/wall.jpg"), compose_image((64, 64), []))

    assert search("--label=ada") == ["images/ada.jpg", "images/both.jpg"]
    assert search("--label=ada", "--label=bo") == ["images/both.jpg"]
    assert search("--label=cy") == []
    assert search("--like", people.get_path(20, 0)) == ["images/ada.jpg"]
    assert search("--like", wall, expect=2) == []


def test_unreadable_and_generated_files_are_skipped(search, facecli, colors):
    expected = search("--label=red")
    facecli("predict", "images", "--sort-into=images/sorted", "--copy")
    Path("images/link.png").symlink_to(Path(expected[0]).resolve())
    Path("images/text.jpg").write_text("text")

    assert search("--label=red", expect=1) == expected


def test_each_path_is_one_line_of_file_system_bytes():
    for name in (b"caf\xe9.jpg", b"two\nlines.jpg"):
        Path(os.fsdecode(name)).write_bytes(encode_solid_image("red"))
    command = [BIN / "facecli", "search", ".", "--label=red", "--model", write_color_model(MODEL)]

    assert subprocess.check_output(command) == b"caf\xe9.jpg\ntwo\\nlines.jpg\n"
    assert not Path(".facecli").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass --label NAME, --like IMAGE or both"),
        (["--label=gren"], "no label 'gren': the closest are 'green'"),
        (["--like=missing.jpg"], "missing.jpg: No such file"),
        (["--label=red", "--threshold=0.5"], "--threshold requires --like"),
    ],
)
def test_invalid_query_is_rejected(facecli, colors, options, message):
    assert message in facecli("search", "images", *options, expect=2).stderr
