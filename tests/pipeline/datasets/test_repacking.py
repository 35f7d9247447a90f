"""The output of preprocess does not depend on what the previous run left."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.shards import PreviousShards, compute_tensor_id, open_shard_writer
from serving.common.project import Project
from serving.errors import UserError
from tests.support.environment import run_command
from tests.support.images import (
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
    write_color_dataset,
)

DATA, DATASET = Path("data"), Path("build/dataset")
# Large enough that the pixels are stored only in the shards, not in the cache.
PARAMS = make_params(preprocess={"size": 96})
KILLED_RUN_SCRIPT = """
import os, sys
from pipeline.datasets.preprocessing import packing
from pipeline.params.loading import validate_params
setattr(packing, sys.argv[1], lambda *_: os._exit(9))
params = validate_params({"preprocess": {"size": 96}, "models": {"net": {}}}, "")
paths = map(packing.Path, ("data", "build/dataset", "splits.json"))
packing.pack_dataset(packing.Project.find(), *paths, params, "")
"""


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def pack_from_scratch():
    for directory in ("build", ".facecli"):
        shutil.rmtree(directory)
    return read_files(preprocess_dataset(PARAMS).directory)


@given(st.lists(st.integers(0, 80), max_size=60), st.lists(st.integers(0, 80), max_size=60))
def test_shards_are_independent_of_previous_shards(old, new):
    def write_shards(numbers, directory, previous_directory):
        previous_shards = PreviousShards(previous_directory, (1, 1, 3), 1)
        with open_shard_writer(directory, (1, 1, 3), previous_shards) as shards:
            for pixels in (bytes([number] * 3) for number in numbers):
                shards.add(
                    compute_tensor_id(pixels),
                    b"" if compute_tensor_id(pixels) in previous_shards else pixels,
                )
        return directory

    with tempfile.TemporaryDirectory() as name:
        first, second, direct, missing = (Path(name, part) for part in "abcd")
        write_shards(new, second, write_shards(old, first, missing))

        assert read_files(second) == read_files(write_shards(new, direct, missing))


def test_removing_image_rewrites_only_its_shard():
    def get_shard_signatures():
        statuses = (path.stat() for path in DATASET.glob("shards/*.uint8"))
        return {(status.st_ino, status.st_mtime_ns) for status in statuses if status.st_size}

    write_color_dataset(DATA, red=20, blue=20)
    preprocess_dataset(PARAMS)
    before = get_shard_signatures()
    (DATA / "red/3.png").unlink()

    preprocess_dataset(PARAMS)

    assert len(before - get_shard_signatures()) == 1
    assert read_files(DATASET) == pack_from_scratch()


def test_corrupt_shards_are_rebuilt():
    write_color_dataset(DATA, red=6, blue=6)
    expected = read_files(preprocess_dataset(PARAMS).directory)
    flipped, truncated, deleted, *_ = (
        p for p in DATASET.glob("shards/*.uint8") if p.stat().st_size
    )
    flipped.write_bytes(flipped.read_bytes()[::-1])
    truncated.write_bytes(truncated.read_bytes()[:-1])
    deleted.unlink()

    assert read_files(preprocess_dataset(PARAMS).directory) == expected


@pytest.mark.parametrize("function_name", ["_group_and_split", "write_split_assignments"])
def test_killed_run_is_marked_incomplete_and_next_run_recovers(function_name):
    write_color_dataset(DATA, red=6, blue=6)
    preprocess_dataset(PARAMS)
    assignments = Path("splits.json").read_bytes()
    save_image(generate_image("new"), DATA / "red/new.png")

    run_command(sys.executable, "-c", KILLED_RUN_SCRIPT, function_name, expect=9)

    with pytest.raises(UserError, match="run `dvc repro preprocess`"):
        Dataset(Project.find())
    assert Path("splits.json").read_bytes() == assignments
    recovered = read_files(preprocess_dataset(PARAMS).directory)
    assert list(Path("build").iterdir()) == [DATASET]
    assert recovered == pack_from_scratch()
