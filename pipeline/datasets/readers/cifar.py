"""CIFAR-10 and CIFAR-100, in their Python and binary versions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.artifacts.dataset import Split
from pipeline.datasets.readers.pickles import PickledArray, load_plain_pickle
from pipeline.datasets.samples import Sample, normalize_label
from serving.errors import UserError
from serving.limits import MAX_FILE_BYTES
from serving.media.decoding import Pixels

_PLANAR_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3072
_TRAIN_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))


@dataclass(frozen=True)
class _CifarVersion:
    names_file: str
    train_files: Sequence[str]
    test_file: str
    label_bytes: int = 0  # before each image in a binary file; the last is the fine label

    @property
    def files(self) -> list[str]:
        return [self.names_file, *self.train_files, self.test_file]


_VERSIONS = (
    _CifarVersion("batches.meta", _TRAIN_BATCHES, "test_batch"),
    _CifarVersion(
        "batches.meta.txt", [f"{name}.bin" for name in _TRAIN_BATCHES], "test_batch.bin", 1
    ),
    _CifarVersion("meta", ["train"], "test"),
    _CifarVersion("fine_label_names.txt", ["train.bin"], "test.bin", 2),
)
FILE_NAME = re.compile("|".join(re.escape(name) for v in _VERSIONS for name in v.files))


def is_cifar(files: Sequence[Path]) -> bool:
    """Return False for a single file named `test` or `meta`, which is ambiguous."""
    return len(files) > 1 or "batch" in files[0].name


def read_cifar(files: Sequence[Path]) -> list[Sample]:
    directory, file_names = files[0].parent, {path.name for path in files}
    version = max(_VERSIONS, key=lambda version: len(file_names.intersection(version.files)))
    if missing := [name for name in version.files if name not in file_names]:
        raise UserError(f"{directory / missing[0]}: missing: expected {', '.join(version.files)}")
    names = _read_class_names(directory / version.names_file, version)
    samples = []
    for name in (*version.train_files, version.test_file):
        path = directory / name
        rows, labels = (
            _read_binary_batch(path, version.label_bytes)
            if version.label_bytes
            else _read_pickled_batch(path)
        )
        if not all(isinstance(label, int) and 0 <= label < len(names) for label in labels):
            raise UserError(
                f"{path}: expected labels from 0 to {len(names) - 1}, as in {version.names_file}"
            )
        images = np.ascontiguousarray(rows.reshape(-1, *_PLANAR_SHAPE).transpose(0, 2, 3, 1))
        split: Split = "test" if name == version.test_file else "train"
        samples += [
            Sample(f"{name}#{index}", image, names[label], split)
            for index, (image, label) in enumerate(zip(images, labels, strict=True))
        ]
    return samples


def _read_class_names(path: Path, version: _CifarVersion) -> list[str]:
    names = (
        _read_limited_bytes(path).split()
        if version.label_bytes
        else _get_field(_load_pickle(path), "label_names")
    )
    if not isinstance(names, list) or not names or {type(name) for name in names} - {str, bytes}:
        raise UserError(f"{path}: expected a list of CIFAR's class names")
    return [normalize_label(n if isinstance(n, str) else n.decode(errors="replace")) for n in names]


def _read_binary_batch(path: Path, label_bytes: int) -> tuple[Pixels, list[int]]:
    content, size = _read_limited_bytes(path), label_bytes + _IMAGE_BYTES
    if not content or len(content) % size:
        raise UserError(
            f"{path}: has {len(content)} bytes: expected a multiple of {size}: download it again"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1].tolist()


def _read_pickled_batch(path: Path) -> tuple[Pixels, list[int]]:
    batch = _load_pickle(path)
    data, labels = _get_field(batch, "data"), _get_field(batch, "labels")
    pixels = data.array if isinstance(data, PickledArray) else None
    if not (isinstance(labels, list) and labels) or (
        pixels is None or pixels.dtype != np.uint8 or pixels.size != len(labels) * _IMAGE_BYTES
    ):
        raise UserError(
            f"{path}: expected `labels`, and `data` with {_IMAGE_BYTES} bytes per label"
        )
    return pixels, labels


def _load_pickle(path: Path) -> Any:
    try:
        return load_plain_pickle(_read_limited_bytes(path))
    except ValueError as error:
        raise UserError(
            f"{path}: expected a valid CIFAR pickle: {error}: download it again"
        ) from error


def _get_field(batch: Any, name: str) -> Any:
    keys = [key for text in (f"fine_{name}", name) for key in (text, text.encode())]
    return next((batch[key] for key in keys if isinstance(batch, dict) and key in batch), None)


def _read_limited_bytes(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(
            f"{path}: file size {size:,} bytes exceeds the limit of {MAX_FILE_BYTES >> 20} MiB"
        )
    return path.read_bytes()
