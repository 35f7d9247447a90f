"""The pickles of the CASIA study's preparation script."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import inspect_data
from serving.errors import UserError

DATA = Path("casia")
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 6, 3)).astype("float32")
LABELS = np.array([2, 0, 1, 0], np.int32)


def write_pickle(part, protocol=4, **fields):
    DATA.mkdir(exist_ok=True)
    content = {"Images": IMAGES, "Labels": LABELS, "NumClasses": 2} | fields
    (path := DATA / f"casia_{part}.pickle").write_bytes(pickle.dumps(content, protocol))
    return path


def read_samples():
    return inspect_data(DATA, Preprocess()).samples


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_images_labels_and_splits_are_read(protocol):
    write_pickle("training", protocol)
    assert [sample.split for sample in read_samples()] == [None] * 4
    write_pickle("testing", protocol, Images=IMAGES[:1], Labels=np.array([1], ">i8"))

    samples = read_samples()

    assert [sample.label for sample in samples] == ["2", "0", "1", "0", "1"]
    assert [sample.split for sample in samples] == ["train"] * 4 + ["test"]
    assert np.array_equal([sample.source for sample in samples[:4]], IMAGES)


class Mkdir:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"NumClasses": Mkdir()}, "mkdir is not allowed"),
        ({"Images": IMAGES.astype(object)}, "the arrays `Images` and `Labels`"),
        ({"Images": IMAGES / 255}, "from 0 to 255, got 0 to 1"),
        ({"Images": IMAGES * np.nan}, "from 0 to 255, got nan"),
        ({"Labels": LABELS[:3]}, r"got \[4, 8, 6, 3\] and int32 \[3\]"),
    ],
)
def test_invalid_content_is_rejected(fields, message):
    write_pickle("training", **fields)

    with pytest.raises(UserError, match=message):
        read_samples()
    assert not Path("executed").exists()


@pytest.mark.parametrize("size", [0, 1000])
def test_truncated_file_is_rejected(size):
    os.truncate(write_pickle("training"), size)

    with pytest.raises(UserError, match="expected a pickle of plain arrays"):
        read_samples()
