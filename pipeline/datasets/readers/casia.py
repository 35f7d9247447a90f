"""The pickles that the CASIA-WebFace study's preparation script writes.

Each is a dictionary: `Images` is float32 [n, height, width, 3] from 0 to 255, and `Labels` holds
each person's position in names.txt. `NumClasses` is the script's last loop index, which is either
the class count or one less, so it is not used.
"""

import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.artifacts.dataset import Split
from pipeline.datasets.readers.pickles import PickledArray, load_plain_pickle
from pipeline.datasets.samples import Sample
from serving.errors import UserError
from serving.limits import MAX_PICKLE_BYTES
from serving.media.decoding import Pixels

_TRAINING_FILE = "casia_training.pickle"
FILE_NAME = re.compile(r"casia_(training|testing)\.pickle")


def read_casia(files: Sequence[Path]) -> list[Sample]:
    """Without a testing file, which the script omits for `test_size = 0`, no split is set."""
    if all(path.name != _TRAINING_FILE for path in files):
        raise UserError(f"{files[0].with_name(_TRAINING_FILE)}: missing beside {files[0].name}")
    samples = []
    for path in sorted(files, reverse=True):
        split: Split = "train" if path.name == _TRAINING_FILE else "test"
        samples += [
            Sample(f"{path.name}#{index}", image, str(label), split if files[1:] else None)
            for index, (image, label) in enumerate(zip(*_read_arrays(path), strict=True))
        ]
    return samples


def _read_arrays(path: Path) -> tuple[Pixels, list[int]]:
    content = _load_pickle(path)
    fields = [
        content.get(key) if isinstance(content, dict) else None for key in ("Images", "Labels")
    ]
    images, labels = (field.array if isinstance(field, PickledArray) else None for field in fields)
    if images is None or labels is None:
        raise UserError(f"{path}: expected a dictionary with the arrays `Images` and `Labels`")
    has_image_shape = images.ndim >= 3 and images.shape[3:] in ((), (1,), (3,)) and images.size
    if not has_image_shape or labels.shape != images.shape[:1] or labels.dtype.kind == "f":
        raise UserError(
            f"{path}: expected `Images` of shape [n, height, width, 3] and n integer `Labels`, "
            f"got {list(images.shape)} and {labels.dtype} {list(labels.shape)}"
        )
    minimum, maximum = images.min(), images.max()
    if not (minimum >= 0 and 1 < maximum <= 255):
        raise UserError(f"{path}: expected `Images` from 0 to 255, got {minimum:g} to {maximum:g}")
    return images.astype(np.uint8), labels.tolist()


def _load_pickle(path: Path) -> Any:
    if (size := path.stat().st_size) > MAX_PICKLE_BYTES:
        raise UserError(
            f"{path}: file size {size:,} bytes exceeds the limit of {MAX_PICKLE_BYTES >> 20} MiB"
        )
    try:
        # Mapped, because the study's training file takes 2 GB.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return load_plain_pickle(data)
    except ValueError as error:
        raise UserError(f"{path}: expected a pickle of plain arrays: {error}") from error
