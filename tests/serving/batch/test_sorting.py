"""`predict --sort-into`, with a model that classifies colors."""

import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.people import write_image


@pytest.fixture(params=[(), ("--copy",)], ids=["links", "copies"])
def mode_options(request):
    return request.param


@pytest.fixture
def sort_images(facecli):
    def run_sort(*arguments, labels=("red", "green", "blue"), output_directory="sorted", expect=0):
        model = write_color_model(Path("model.onnx"), labels)
        return facecli(
            "predict", *arguments, "--model", model, "--sort-into", output_directory, expect=expect
        )

    return run_sort


def create_image(name, color, width=40):
    return write_image(Path("images", name), encode_solid_image(color, (width, 30)))


def read_visible_files(directory="sorted"):
    """Return the content of each non-hidden file, keyed by its relative path."""
    files = (path for path in Path(directory).rglob("[!.]*") if not path.is_dir())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_images_are_sorted_by_label_and_originals_are_unchanged(sort_images, mode_options):
    (
        create_image("a.jpg", "red"),
        create_image("deep/b.jpg", "blue"),
        create_image("dark.jpg", (5, 5, 5)),
    )
    write_image(Path("images/text.jpg"), b"text")
    before = read_visible_files("images")

    sort_images("images", *mode_options, expect=1)

    assert read_visible_files("images") == before
    assert read_visible_files() == {
        "red/a.jpg": before["a.jpg"],
        "blue/b.jpg": before["deep/b.jpg"],
        "_unknown/dark.jpg": before["dark.jpg"],
    }
    assert Path("sorted/red/a.jpg").is_symlink() == (not mode_options)


def test_image_is_sorted_under_every_identified_person(facecli, face_model, people):
    write_image(Path("images/three.jpg"), people.compose_row((0, 5), (20, 2), (1, 5)))
    write_image(Path("images/impostor.jpg"), people.crop_portrait(20, 2))
    create_image("wall.jpg", "green")

    facecli("predict", "images", "--model", face_model, "--sort-into", "sorted")

    expected = {"ada/three.jpg", "bo/three.jpg", "_unknown/impostor.jpg", "_no_face/wall.jpg"}
    assert set(read_visible_files()) == expected


def test_duplicate_file_names_get_stable_distinct_names(sort_images, mode_options):
    for number in (1, 2):
        create_image(f"{number}/IMG_0001.JPG", "red", width=40 + number)
    sort_images("images", *mode_options)
    first = read_visible_files()

    create_image("0/IMG_0001.JPG", "red")
    sort_images("images", *mode_options)

    assert first.items() < read_visible_files().items()
    assert sorted(read_visible_files().values()) == sorted(read_visible_files("images").values())
    assert all(name.endswith(".JPG") for name in read_visible_files())


def test_unchanged_rerun_modifies_no_file(sort_images, mode_options):
    create_image("a.jpg", "red")
    sort_images("images", *mode_options)
    before = Path("sorted/red/a.jpg").lstat()

    sort_images("images", *mode_options)

    after = Path("sorted/red/a.jpg").lstat()
    assert (after.st_ino, after.st_ctime_ns) == (before.st_ino, before.st_ctime_ns)
    assert list(read_visible_files()) == ["red/a.jpg"]


def test_rerun_removes_only_stale_generated_files(sort_images, mode_options):
    create_image("a.jpg", "red"), create_image("b.jpg", "green"), create_image("c.jpg", "blue")
    write_image(Path("sorted/rose/a.jpg"), b"preexisting")
    sort_images("images", *mode_options)
    write_image(Path("sorted/red/notes.txt"), b"user data")
    Path("sorted/red/link.jpg").symlink_to(Path("images/a.jpg").resolve())
    Path("sorted/blue/c.jpg").unlink()
    write_image(Path("sorted/blue/c.jpg"), b"edited")

    sort_images("images", *mode_options, labels=("rose", "lime", "navy"))

    after = read_visible_files()
    user_files = {
        "rose/a.jpg": b"preexisting",
        "red/notes.txt": b"user data",
        "blue/c.jpg": b"edited",
    }
    assert user_files.items() < after.items()
    (renamed_file,) = after.keys() - {*user_files, "red/link.jpg", "lime/b.jpg", "navy/c.jpg"}
    assert renamed_file.startswith("rose/a-")
    assert len(after) == 7
    assert not Path("sorted/green").exists()


def test_file_moved_by_user_is_preserved(sort_images, mode_options):
    create_image("a.jpg", "red")
    sort_images("images", *mode_options)
    Path("sorted/red").rename("sorted/best")

    sort_images("images", *mode_options, labels=("rose", "lime", "navy"))

    assert set(read_visible_files()) == {"best/a.jpg", "rose/a.jpg"}


def test_sorting_other_inputs_preserves_previous_outputs(sort_images, mode_options):
    create_image("may/a.jpg", "red"), create_image("june/b.jpg", "red")

    sort_images("images/may", *mode_options)
    sort_images("images/june", *mode_options)

    assert set(read_visible_files()) == {"red/a.jpg", "red/b.jpg"}


def test_symlink_is_removed_when_source_is_deleted(sort_images):
    deleted_path, _ = create_image("a.jpg", "red"), create_image("b.jpg", "blue")
    sort_images("images")
    deleted_path.unlink()

    sort_images("images")

    assert list(read_visible_files()) == ["blue/b.jpg"]


def test_copy_is_kept_when_source_is_deleted_or_overwritten(sort_images):
    deleted_path, _ = create_image("card/a.jpg", "red"), create_image("card/b.jpg", "red", width=41)
    sort_images("images", "--copy")
    first = read_visible_files()
    deleted_path.unlink()
    create_image("card/b.jpg", "red", width=80)

    output = sort_images("images", "--copy")

    assert first.items() < read_visible_files().items()
    assert "Kept 2" in output.stderr


def test_copies_replace_symlinks_without_modifying_sources(sort_images):
    original = create_image("a.jpg", "red").read_bytes()
    sort_images("images")

    sort_images("images", "--copy")

    assert not Path("sorted/red/a.jpg").is_symlink()
    assert read_visible_files() == {"red/a.jpg": original}
    assert read_visible_files("images") == {"a.jpg": original}


def test_output_directory_inside_input_is_excluded(sort_images, facecli, mode_options):
    create_image("a.jpg", "red")
    for _ in range(2):
        sort_images("images", *mode_options, output_directory="images/sorted")

    assert list(read_visible_files("images/sorted")) == ["red/a.jpg"]
    assert len(facecli("predict", "images", "--model=model.onnx", "--format=jsonl").rows) == 1


@pytest.mark.parametrize(
    "labels",
    [
        ("../x", "=cmd()", "<script>"),
        ("..", "/etc", "a\\b"),
        ("_unknown", "CON", ".hidden"),
        ("Zoë O'Neil, Jr", "김연아", "007"),
        ("x" * 300, "x" * 301, "a\nb"),
    ],
)
def test_any_label_maps_to_one_distinct_directory(sort_images, labels):
    for color in ("red", "green", "blue", (5, 5, 5)):
        create_image(f"{color}.jpg", color)

    sort_images("images", labels=labels)

    assert {path.name for path in Path().iterdir()} == {"images", "sorted", "model.onnx"}
    assert [len(list(directory.iterdir())) for directory in Path("sorted").glob("[!.]*")] == [1] * 4


@pytest.mark.parametrize("name", ["x" * 251 + ".jpg", os.fsdecode(b"caf\xe9.jpg"), 'a "b",\n.jpg'])
def test_any_file_name_is_sorted_exactly_once(sort_images, name):
    original = create_image(name, "red").read_bytes()

    for _ in range(2):
        sort_images("images")

    assert list(read_visible_files().values()) == [original]


def test_symlinked_label_directory_is_not_modified(sort_images):
    create_image("a.jpg", "red")
    sort_images("images", "--copy")
    shutil.move("sorted/red", "elsewhere")
    Path("sorted/red").symlink_to(Path("elsewhere").resolve())

    assert "got a symlink" in sort_images("images", "--copy", expect=2).stderr
    sort_images("images", "--copy", labels=("rose", "lime", "navy"))

    assert list(read_visible_files("elsewhere")) == ["a.jpg"]


def test_truncated_manifest_line_is_ignored(sort_images):
    create_image("a.jpg", "red")
    sort_images("images")
    with Path("sorted/.facecli-made.jsonl").open("a") as manifest:
        manifest.write('["red/b.jpg", "--sort-in')

    sort_images("images", labels=("rose", "lime", "navy"))

    assert list(read_visible_files()) == ["rose/a.jpg"]


def test_file_or_locked_output_directory_is_rejected(sort_images):
    assert (
        "got a file"
        in sort_images("images", output_directory=create_image("a.jpg", "red"), expect=2).stderr
    )

    with FileLock(write_image(Path("sorted/.facecli-made.lock"), b"")):
        assert "locked by another running job" in sort_images("images", expect=2).stderr
