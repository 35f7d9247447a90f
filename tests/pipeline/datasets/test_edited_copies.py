from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from pipeline.datasets.preprocessing.duplicates import group_duplicates
from pipeline.datasets.preprocessing.edited_copies import find_edited_pairs
from pipeline.datasets.preprocessing.thumbnails import create_thumbnails, unpack_thumbnails
from pipeline.datasets.readers.dispatch import read_samples
from pipeline.params.preprocess import Preprocess
from serving.media.resizing import load_resized_image
from tests.support.images import make_params, preprocess_dataset, save_image

DATA = Path("data")
SHAPE = (128, 128, 3)
EDITS = {
    "original": lambda image: image,
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: ImageOps.crop(image, 5),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "grayscale": ImageOps.grayscale,
    "burst": lambda image: image.rotate(1, Image.Resampling.BILINEAR).crop((6, 2, 128, 124)),
}


@pytest.fixture(scope="module")
def cats(shared):
    paths = sorted((shared / "data/cats_vs_dogs").glob("cat.*.jpg"))[:24]
    return [load_resized_image(path, SHAPE, "stretch") for path in paths]


def write_edited_copies(images, edit_names=EDITS):
    for index, image in enumerate(images):
        for name in edit_names:
            save_image(EDITS[name](image), DATA / "AB"[index % 2] / f"{index}.{name}.jpg")


def test_edited_copies_share_group_and_split(cats):
    write_edited_copies(cats)

    entries = preprocess_dataset(make_params(preprocess={"size": 96})).entries

    assert len({entry.group for entry in entries}) == 24
    assert len({(entry.path.split(".")[0], entry.group, entry.split) for entry in entries}) == 24
    assert {entry.split for entry in entries} == {"train", "validation", "test"}


def test_copies_that_are_already_connected_are_not_aligned_again(cats):
    images = [edit(image) for image in cats for edit in EDITS.values()]
    _, thumbnails = unpack_thumbnails(b"".join(map(create_thumbnails, images)))

    pairs = find_edited_pairs(thumbnails, ["cat"] * len(images))

    spanning_pair_count = len(images) - len(cats)
    assert spanning_pair_count <= len(pairs) < 1.3 * spanning_pair_count


def test_assigned_image_changes_split_only_if_it_leaks(cats):
    def read_splits(**keys):
        entries = preprocess_dataset(make_params(preprocess={"size": 96, **keys})).entries
        return {entry.path: entry.split for entry in entries}

    write_edited_copies(cats, ["original"])
    write_edited_copies(cats[:12], ["mirrored"])
    before = read_splits(near_duplicates="resized")

    after = read_splits()

    assert after != before
    for path, split in after.items():
        previous = {s for other, s in before.items() if other.split(".")[0] == path.split(".")[0]}
        assert split == min(previous, key=["train", "validation", "test"].index)


def test_edited_copies_are_grouped_only_if_enabled_and_equally_labelled(cats):
    thumbnails = create_thumbnails(cats[0]) + create_thumbnails(ImageOps.mirror(cats[0]))

    assert group_duplicates(["a", "b"], "xx", thumbnails) == ["a", "a"]
    assert group_duplicates(["a", "b"], "xy", thumbnails) == ["a", "b"]
    assert group_duplicates(["a", "b"], "xx", thumbnails, include_edited=False) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "max_grouped_fraction"),
    # The first three contain a few real copies and bursts. MNIST has nearly identical digits.
    [("cats_vs_dogs", 0.005), ("cifar10_sample", 0.01), ("lfw", 0.02), ("mnist", 0.005)],
)
def test_distinct_images_are_rarely_grouped(shared, name, max_grouped_fraction):
    samples = read_samples(shared / "data" / name, Preprocess())[:1000]
    images = (load_resized_image(sample.source, (64, 64, 3), "stretch") for sample in samples)
    _, thumbnails = unpack_thumbnails(b"".join(map(create_thumbnails, images)))

    pairs = find_edited_pairs(thumbnails, [sample.label for sample in samples])

    assert len(np.unique(pairs)) <= max_grouped_fraction * len(samples)
