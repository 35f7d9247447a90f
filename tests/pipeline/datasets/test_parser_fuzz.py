"""Corrupt files give a result or a UserError. FUZZ_ROUNDS sets the number of mutations."""

import gzip
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from pipeline.artifacts.data_version import read_data_version
from pipeline.datasets.preprocessing.splits import read_split_assignments
from pipeline.datasets.readers.archives import extract_archive
from pipeline.datasets.readers.dispatch import read_samples
from pipeline.datasets.subset import select_subset
from pipeline.params.loading import load_params
from pipeline.params.preprocess import Preprocess
from serving.common.files import compute_file_sha256
from serving.errors import UserError
from tests.support.dataset_formats import (
    encode_tar,
    encode_zip,
    write_cifar_directory,
    write_file,
    write_mnist_directory,
)

DATA = Path("data")
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\xff\n\r\t\"',;:-/\\.[]{}&*!% 09"),
    *(b"../", b"\xef\xbb\xbf", b"\xff\xff\xff\x7f", b"9" * 5000, b"[" * 2000, "²".encode()),
    *(b"null", b"!!int ", b"!!binary ", b"2027-13-45", b"0x", b".nan", b"<<: ", b"? ", b"\\ud800"),
]
PARAMS = """\
name: pets
preprocess: {size: [32, 32], classes: [a, "b"], crop: [0, 0, 1, 1]}
models:
  a: &a
    learning_rate: 1e-3
    layers:
      - {conv: 8}
      - pool: 2
  b: *a
"""
SPLIT_ASSIGNMENTS = (
    '{"version": 1, "settings": {"validation": 0.15, "test": 0.15, "seed": 0},'
    '"train": ["a"], "validation": ["b"], "test": []}'
)


def mutate_content(content, rng):
    for _ in range(rng.randint(1, 3)):
        # Most of a binary file is pixels, and its structure is offset the ends.
        distance = rng.randrange(min(len(content), rng.choice([200, 1200, 10**6])) + 1)
        offset = rng.choice([distance, len(content) - distance])
        fragment = rng.choice([rng.choice(FRAGMENTS), rng.randbytes(1), b""])
        content = (
            content[:offset] + fragment + content[offset + rng.choice([0, 1, len(fragment), 8]) :]
        )
    return content


def read_data(_path):
    select_subset(read_samples(DATA, Preprocess()), Preprocess())


def extract_to_empty_directory(path):
    shutil.rmtree("out", ignore_errors=True)
    extract_archive(path, Path("out"), 1 << 20)


def write_with_images(name, text):
    for image_path in ("1/a.jpg", "2/b.jpg", "JPEGImages/c.jpg")[: 3 if "Main" in name else 2]:
        write_file(DATA / image_path, image_path)
    return write_file(DATA / name, text.replace("HASH", compute_file_sha256(DATA / "1/a.jpg")))


def write_cifar_file(version, name):
    write_cifar_directory(DATA, version, count=1)
    return DATA / name


FILES = {"a/é.jpg": b"1" * 20, "n" * 120: b"2"}
CASES = {
    "idx": (lambda: write_mnist_directory(DATA, 1) / "train-labels-idx1-ubyte", read_data),
    "idx.gz": (lambda: write_mnist_directory(DATA, 1) / "train-images-idx3-ubyte.gz", read_data),
    "pickle": (lambda: write_cifar_file("10", "data_batch_1"), read_data),
    "pickle4": (lambda: write_cifar_file("100", "test"), read_data),
    "meta": (lambda: write_cifar_file("100", "meta"), read_data),
    "binary": (lambda: write_cifar_file("100-binary", "fine_label_names.txt"), read_data),
    "voc": (lambda: write_with_images("ImageSets/Main/cat_test.txt", "c  1\nd -1\n"), read_data),
    "names": (lambda: write_with_images("names.txt", "1 Al\n2 Bo\n"), read_data),
    "table": (
        lambda: write_with_images("t.csv", 'path,label,split\n1/a.jpg,x,test\nb,"y",\n'),
        read_data,
    ),
    "urls": (
        lambda: write_with_images("u.txt", "Al\t1\t1\thttp://a/\t1,2,3,4\tHASH\n" * 2),
        read_data,
    ),
    "zip": (lambda: write_file(Path("a.zip"), encode_zip(FILES)), extract_to_empty_directory),
    "tar": (
        lambda: write_file(Path("a.tar"), encode_tar(FILES)[:4608]),
        extract_to_empty_directory,
    ),
    "tgz": (
        lambda: write_file(Path("a.tgz"), gzip.compress(encode_tar(FILES), mtime=0)),
        extract_to_empty_directory,
    ),
    "params": (lambda: write_file(Path("params.yaml"), PARAMS), load_params),
    "pointer": (
        lambda: write_file(Path("data.dvc"), "outs:\n- path: data\n  md5: a\n"),
        read_data_version,
    ),
    "splits": (
        lambda: write_file(Path("s.json"), SPLIT_ASSIGNMENTS),
        lambda path: read_split_assignments(path, Preprocess()),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_mutated_file_raises_only_user_error(case):
    create_file, read = CASES[case]
    path, rng = create_file(), random.Random(case)
    original = path.read_bytes()
    read(path)

    for _ in range(ROUNDS):
        path.write_bytes(mutate_content(original, rng))
        with suppress(UserError):
            read(path)


@pytest.mark.parametrize(
    ("case", "content", "message"),
    [
        ("voc", "9" * 5000 + " 1", "line 1: expected an image id"),
        ("params", "name: !!int pets", "not valid YAML"),
        ("params", "name: 2027-13-45", "put quotes around text"),
        ("params", "name: " + "[" * 600, "not valid YAML"),
        ("pointer", "out: []", "no valid `outs`"),
        ("pointer", "outs: [data]", "no valid `outs`"),
        ("splits", "[" * 2000, "corrupt"),
        ("pickle", b"\x80\x02]r\xff\xff\xff\x7f.", "not plain data"),
        ("pickle", b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "not plain data"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_fuzz_regressions_raise_user_error(case, content, message):
    create_file, read = CASES[case]

    with pytest.raises(UserError, match=message):
        read(write_file(create_file(), content))
