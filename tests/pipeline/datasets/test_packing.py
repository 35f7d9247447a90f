import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from pipeline.datasets.preprocessing import extraction
from serving.common.files import compute_file_sha256
from serving.errors import UserError
from serving.media.resizing import load_resized_image, load_tensor
from tests.support.images import (
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
    write_color_dataset,
)

DATA = Path("data")


@pytest.fixture
def decode_spy(monkeypatch):
    spy = Mock(wraps=load_resized_image)
    monkeypatch.setattr(extraction, "load_resized_image", spy)
    return spy


def index_by_path(dataset):
    return {entry.path: entry for entry in dataset.entries}


def test_shards_equal_prediction_tensors():
    write_color_dataset(DATA, red=6, blue=6)
    stripes = np.tile(np.array([0, 0, 0, 255, 255, 255], np.uint8), (400, 667))
    Image.fromarray(stripes).save(DATA / "red/stripes.jpg", quality=95)

    dataset = preprocess_dataset()

    for entry in dataset.entries:
        expected = load_tensor(DATA / entry.path, (16, 16, 3), "stretch")
        assert (dataset.shards.read([entry.tensor])[0] == expected).all()
        assert entry.sha256 == compute_file_sha256(DATA / entry.path)


def test_unreadable_files_are_skipped_with_reason():
    write_color_dataset(DATA, red=3, blue=3)
    (DATA / "red/empty.jpg").touch()
    (DATA / "red/text.jpg").write_text("hello")
    (DATA / "red/gone.jpg").symlink_to("nowhere")

    skipped = {
        path: entry.skipped
        for path, entry in index_by_path(preprocess_dataset()).items()
        if entry.skipped
    }

    assert skipped == {
        "red/empty.jpg": "the file is empty",
        "red/gone.jpg": "No such file or directory",
        "red/text.jpg": "not an image, or in a format that is not supported",
    }


def test_new_image_keeps_splits_and_rewrites_one_shard(decode_spy):
    def hash_shards():
        return {compute_file_sha256(path) for path in Path("build/dataset/shards").glob("*.uint8")}

    write_color_dataset(DATA, red=20, blue=20)
    params = make_params(preprocess={"size": 96})
    before, old_shards = index_by_path(preprocess_dataset(params)), hash_shards()
    save_image(generate_image("new", "red"), DATA / "red/0a.png")
    decode_spy.reset_mock()

    after = index_by_path(preprocess_dataset(params))

    assert all(after[path].split == entry.split for path, entry in before.items())
    assert len(hash_shards() - old_shards) == 1
    assert decode_spy.call_count == 1


def test_resized_copies_are_grouped_and_distinct_images_are_not(shared):
    originals = sorted((shared / "data/cats_vs_dogs").glob("*.1?.jpg"))
    for path in originals:
        with Image.open(path) as image:
            directory = DATA / path.name[:3]
            save_image(image, directory / f"{path.stem}.png")
            image.save(directory / f"{path.stem}.recompressed.jpg", quality=30)
            image.resize((image.width * 2 // 5, image.height * 2 // 5)).save(
                directory / f"{path.stem}.small.jpg"
            )

    entries = preprocess_dataset(make_params(preprocess={"size": 224})).entries

    assert len({entry.group for entry in entries}) == len(originals) == 20
    assert len({(tuple(e.path.split(".")[:2]), e.group, e.split) for e in entries}) == 20


def test_fixed_camera_images_are_not_grouped():
    rng = np.random.default_rng(0)
    for label in ("good", "faulty"):
        for number in range(20):
            noisy = np.asarray(generate_image(label)) + rng.normal(0, 2, (40, 48, 3))
            save_image(
                Image.fromarray(noisy.clip(0, 255).astype("u1")), DATA / label / f"{number}.png"
            )

    assert len(preprocess_dataset().get_entries("validation")) == 6


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_duplicate_with_two_labels_is_reported_and_not_scored(split):
    write_color_dataset(DATA, red=5, blue=5)
    red = next(
        entry.path for entry in preprocess_dataset().get_entries(split) if entry.label == "red"
    )
    shutil.copy(DATA / red, DATA / "blue/duplicate.png")

    dataset = preprocess_dataset()

    assert f"blue/duplicate.png (blue) = {red} (red)" in " ".join(dataset.summary.notes)
    assert (
        index_by_path(dataset)["blue/duplicate.png"].split
        == index_by_path(dataset)[red].split
        == "train"
    )


def test_predefined_test_split_is_preserved():
    write_color_dataset(DATA / "train", red=10, blue=10)
    write_color_dataset(DATA / "test", start=9, red=3, green=2)

    dataset = preprocess_dataset()

    assert dataset.labels == ["blue", "red"]
    assert [e.path for e in dataset.get_entries("test")] == [
        f"test/red/{n}.png" for n in (10, 11, 9)
    ]
    assert all(entry.path.startswith("train/") for entry in dataset.get_entries("validation"))
    assert (
        index_by_path(dataset)["train/red/9.png"].skipped
        == "duplicate of test/red/9.png (test split)"
    )
    assert dataset.summary.notes == [
        "Classes excluded for lack of a training image: green.",
        "Classes with no test images: blue.",
    ]


def test_fewer_than_two_classes_are_rejected():
    DATA.mkdir()
    with pytest.raises(UserError, match="data: no images found"):
        preprocess_dataset()
    write_color_dataset(DATA, red=3)
    with pytest.raises(UserError, match=r"data: found only one class \(red\)"):
        preprocess_dataset()


def test_decoder_upgrade_invalidates_cached_tensors(decode_spy, monkeypatch):
    write_color_dataset(DATA, red=3, blue=3)
    params = make_params(preprocess={"size": 96})
    preprocess_dataset(params)
    preprocess_dataset(params)
    assert decode_spy.call_count == 6

    monkeypatch.setattr(extraction, "get_decoder_version", lambda: "upgraded")
    preprocess_dataset(params)

    assert decode_spy.call_count == 12
