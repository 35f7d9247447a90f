"""`facecli cluster` and `facecli verify`."""

import csv
import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from serving.common.dismissals import DISMISSALS_FILE, Dismissal
from serving.common.files import compute_file_sha256
from serving.common.items import write_records
from serving.faces.boxes import get_face_size
from tests.support.people import (
    blur_image,
    compose_image,
    embed_primary_face,
    get_center,
    write_image,
)


@pytest.fixture
def run_cluster(facecli, weights):
    return lambda *arguments, **options: facecli(
        "cluster",
        "--threshold=0.45",
        *arguments,
        "--into",
        "my groups",
        *weights.options,
        **options,
    )


@pytest.fixture
def run_verify(facecli, weights):
    return lambda *arguments, **options: facecli(
        "verify", "--threshold=0.27", *arguments, *weights.options, **options
    )


@pytest.fixture
def input_images(people):
    """Person 0 four times, person 1 three times and an impostor once, with repeated file names."""
    for person, count in ((0, 3), (1, 2)):
        for number in range(count):
            write_image(
                Path(f"images/{person}/IMG_{number}.JPG"), people.crop_portrait(person, number)
            )
    write_image(Path("images/all.jpg"), people.compose_row((0, 5), (20, 2), (1, 5)))


def count_crops_by_directory():
    return {
        path.name: len(list(path.iterdir()))
        for path in Path("my groups").iterdir()
        if path.is_dir()
    }


def read_sources():
    with Path("my groups/sources.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_cluster_writes_crops_per_person_and_records_sources(run_cluster, input_images, reader):
    output = run_cluster("images")

    assert count_crops_by_directory() == {"group_001": 4, "group_002": 3}
    assert "7 faces in 2 clusters, 1 unclustered" in output.stderr
    rows = read_sources()
    assert [Path(row["source"]).name for row in rows if not row["crop"]] == ["all.jpg"]
    for row in (row for row in rows if row["crop"]):
        crop, source = Path("my groups", row["crop"]), reader.read(Path(row["source"]))
        box = tuple(int(row[key]) for key in ("x1", "y1", "x2", "y2"))
        # Training detects and aligns the face again, so the crop must reproduce its embedding.
        assert embed_primary_face(reader, crop) @ source.embeddings[source.boxes.index(box)] > 0.9
        assert Image.open(crop).width > 1.5 * get_face_size(box)


def test_face_at_image_border_is_centered_in_crop(run_cluster, people, reader):
    placements = [((-40, 2200), people.crop_portrait(1, 0, height=800))]

    run_cluster(
        write_image(Path("edge.jpg"), compose_image((4000, 3000), placements)), "--min-faces=1"
    )

    (crop,) = Path("my groups").glob("*/*.jpg")
    faces = reader.read(crop)
    assert (
        abs(get_center(faces.boxes[0]) - complex(*faces.image_size) / 2)
        < 0.05 * faces.image_size[0]
    )
    assert get_face_size(faces.boxes[0]) >= 112


def test_suggested_command_includes_weights_and_is_shell_quoted(run_cluster, input_images, weights):
    command = shlex.split(run_cluster("images").stderr.splitlines()[-1])

    assert command[command.index("--data") + 1] == "my groups"
    assert f"faces.embedder={weights.embedder.resolve()}" in command


def test_cluster_rerun_preserves_renamed_directories_and_skips_moved_crops(
    run_cluster, input_images, people
):
    run_cluster("images")
    Path("my groups/group_001").rename("my groups/ada")
    write_image(Path("images/new.jpg"), people.crop_portrait(0, 4))

    run_cluster("images")

    assert count_crops_by_directory() == {"ada": 4, "group_001": 1, "group_002": 3}
    crops = [row["crop"] for row in read_sources() if row["crop"]]
    assert len(crops) == 8
    assert all(Path("my groups", crop).is_file() for crop in crops)


def test_cluster_excludes_generated_crops_and_duplicate_images(run_cluster, input_images):
    run_cluster(".")
    Path("images/link.jpg").symlink_to("all.jpg")
    shutil.copyfile("images/all.jpg", "images/all copy.jpg")

    run_cluster(".", "images")

    assert count_crops_by_directory() == {"group_001": 4, "group_002": 3}


def test_cluster_counts_unreadable_files_and_undersized_faces(run_cluster, input_images, people):
    write_image(Path("images/text.jpg"), b"text")
    write_image(
        Path("images/far.jpg"),
        compose_image((250, 250), [((90, 90), people.crop_portrait(1, 0, 40))]),
    )

    output = run_cluster("images", expect=1)

    assert "text.jpg: not an image" in output.stderr
    assert "1 smaller than 32 pixels" in output.stderr
    assert count_crops_by_directory() == {"group_001": 4, "group_002": 3}


def test_cluster_uses_project_min_size(run_cluster, input_images):
    Path("dvc.yaml").touch()
    Path("params.yaml").write_text("faces: {min_size: 500}")

    assert "8 smaller than 500 pixels" in run_cluster("images").stderr


def test_cluster_and_verify_use_project_confidence(run_cluster, run_verify, input_images):
    Path("dvc.yaml").touch()
    Path("params.yaml").write_text("faces: {confidence: 0.99}")

    assert "0 faces in 0 clusters, 0 unclustered" in run_cluster("images").stderr
    assert "no face found" in run_verify("images/all.jpg", "images/all.jpg", expect=2).stderr


def test_blurred_impostors_and_pets_form_no_cluster(run_cluster, people, shared):
    for path in people.strangers[:20]:
        write_image(Path("blurred", path.name), blur_image(Image.open(path)))
    # Of the half that the animal classifier was not fitted to.
    dogs = sorted((shared / "data/cats_vs_dogs").glob("*.jpg"))[1::2][-50:]

    output = run_cluster("blurred", *dogs, "--threshold=0.5")

    assert count_crops_by_directory() == {}
    assert int(re.search(r"(\d+) of low quality", output.stderr)[1]) > 30


def test_upside_down_people_are_told_apart_and_cropped_upright(run_cluster, people, reader):
    for person, index in [(0, 1), *((person, 0) for person in range(10))]:
        image = people.crop_portrait(person, index).rotate(180)
        write_image(Path(f"images/{person}_{index}.jpg"), image)

    run_cluster("images")

    crops = sorted(Path("my groups").glob("*/*.jpg"))
    assert [crop.name[:3] for crop in crops] == ["0_0", "0_1"]
    assert abs(reader.read(crops[0]).rolls[0]) < 15


@pytest.mark.parametrize("params", ["", "faces: {confidence: 0.75}"])
def test_cluster_offers_only_people_that_model_does_not_know(
    run_cluster, face_model, people, params
):
    Path("dvc.yaml").touch()
    Path("params.yaml").write_text(params)  # With another confidence, no embedding is shared.
    shutil.copytree(face_model.parent, "models")
    for person, index in product((1, 7), (4, 5)):
        write_image(Path(f"images/{person}_{index}.jpg"), people.crop_portrait(person, index))

    output = run_cluster("images")

    assert [Path(row["source"]).stem for row in read_sources()] == ["7_4", "7_5"]
    assert "Skipped 2 faces of known people" in output.stderr


def test_deleted_group_and_deleted_crop_return_only_with_all(run_cluster, input_images, people):
    run_cluster("images")
    shutil.rmtree("my groups/group_002")
    next(Path("my groups/group_001").glob("all-*")).unlink()

    run_cluster("images")
    assert count_crops_by_directory() == {"group_001": 3}

    for person, index in product((0, 1), (6, 7)):
        write_image(Path(f"later/{person}_{index}.jpg"), people.crop_portrait(person, index))
    output = run_cluster("later")
    assert "2 faces in 1 clusters" in output.stderr
    assert not list(Path("my groups").glob("*/1_*"))

    run_cluster("images", "later", "--all")
    assert count_crops_by_directory() == {"group_001": 6, "group_002": 5}


def test_cluster_skips_faces_dismissed_in_review(run_cluster, input_images):
    paths = Path("images/1").iterdir()
    write_records(DISMISSALS_FILE, [Dismissal(sha256=compute_file_sha256(p)) for p in paths])

    output = run_cluster("images")

    assert count_crops_by_directory() == {"group_001": 4}
    assert "3 deleted or dismissed faces" in output.stderr


def test_images_without_faces_produce_no_clusters(run_cluster):
    assert (
        "0 clusters"
        in run_cluster(write_image(Path("wall.jpg"), compose_image((99, 99), []))).stderr
    )
    assert (count_crops_by_directory(), read_sources()) == ({}, [])


def test_cluster_and_predict_share_project_face_cache(
    run_cluster, facecli, input_images, face_model, embedded_crops
):
    Path("dvc.yaml").touch()
    shutil.copytree(face_model.parent, "models")

    run_cluster("images", "--all")
    run_cluster("images", "--threshold=0.99")
    facecli("predict", "images")

    assert (len(embedded_crops), count_crops_by_directory()) == (8, {})


def test_verify_reports_decision_in_text_and_exit_code(run_verify, people):
    same = run_verify(people.get_path(1, 0), people.get_path(1, 1))
    different = run_verify(people.get_path(1, 0), people.get_path(2, 0), expect=1)

    assert same.stdout.startswith("same person")
    assert different.stdout.startswith("different people")
    run_verify(people.get_path(1, 0), people.get_path(1, 1), "--threshold=0.99", expect=1)


def test_verify_reports_selected_face(run_verify, people):
    group_image = write_image(Path("three.jpg"), people.compose_row((0, 5), (1, 5), (2, 5)))

    output = run_verify(group_image, people.get_path(1, 0), "--format=jsonl")

    (row,) = output.rows
    assert row["same"] is True
    assert row["threshold"] < row["similarity"] < 1
    assert 150 < row["boxes"][0][0] < row["boxes"][0][2] < 300
    assert "three.jpg has 3 faces" in output.stderr


def test_verify_exits_2_without_usable_face(run_verify, people):
    small_face_image = compose_image((250, 250), [((90, 90), people.crop_portrait(1, 0, 40))])
    messages = {
        write_image(Path("wall.jpg"), compose_image((99, 99), [])): "no face found",
        write_image(Path("far.jpg"), small_face_image): "below faces.min_size=32",
        write_image(Path("blur.jpg"), blur_image(people.crop_portrait(1, 0))): "face quality 0.",
        write_image(Path("text.jpg"), b"text"): "not an image",
        Path("missing.jpg"): "No such file",
    }
    for path, message in messages.items():
        output = run_verify(people.get_path(1, 0), path, expect=2)

        assert output.stdout == ""
        assert f"{path}: " in output.stderr
        assert message in output.stderr
