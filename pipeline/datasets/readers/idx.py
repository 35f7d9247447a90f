"""MNIST's IDX files, gzipped or not."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.artifacts.dataset import Split
from pipeline.datasets.readers.compression import DECOMPRESSION_ERRORS, open_decompressed
from pipeline.datasets.samples import Sample
from serving.errors import UserError
from serving.limits import MAX_ARCHIVE_FILES, MAX_FILE_BYTES
from serving.media.decoding import Pixels

FILE_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")

_SPLIT_BY_PREFIX: dict[str, Split] = {"train": "train", "t10k": "test"}
_UINT8_TYPE_CODE = 8


def read_idx(files: Sequence[Path]) -> list[Sample]:
    def find_file(prefix: str) -> Path:
        for path in files:
            if path.name.startswith(prefix):
                return path
        raise UserError(f"{files[0].parent}: {prefix}-idx*-ubyte is missing: expected four files")

    samples = []
    for split_prefix, split in _SPLIT_BY_PREFIX.items():
        images_file, labels_file = (
            find_file(f"{split_prefix}-images"),
            find_file(f"{split_prefix}-labels"),
        )
        images, labels = read_idx_array(images_file, 3), read_idx_array(labels_file, 1)
        if len(images) != len(labels):
            raise UserError(
                f"{labels_file}: has {len(labels)} labels: "
                f"expected {len(images)}, one for each image in {images_file.name}"
            )
        samples += [
            Sample(f"{split_prefix}-images#{index}", image, str(label), split)
            for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True))
        ]
    return samples


def read_idx_array(path: Path, dimension_count: int) -> Pixels:
    header_size = 4 + 4 * dimension_count
    magic = bytes([0, 0, _UINT8_TYPE_CODE, dimension_count])
    try:
        with open_decompressed(path) as file:
            header = file.read(header_size)
            if len(header) < header_size or not header.startswith(magic):
                content_name = "labels" if dimension_count == 1 else "images"
                raise UserError(
                    f"{path}: not an IDX file of {content_name}: "
                    f"expected a header of {header_size} bytes "
                    f"that starts {magic.hex(' ')}, and found {header[:4].hex(' ') or 'nothing'}"
                )
            shape = struct.unpack(f">{dimension_count}I", header[4:])
            size, shape_text = math.prod(shape), " x ".join(map(str, shape))
            if not 0 < size <= MAX_FILE_BYTES or shape[0] > MAX_ARCHIVE_FILES:
                raise UserError(
                    f"{path}: the header declares {shape_text} bytes: "
                    f"expected 1 to {MAX_ARCHIVE_FILES} items, "
                    f"in at most {MAX_FILE_BYTES >> 20} MiB"
                )
            body = file.read(size + 1)
    except DECOMPRESSION_ERRORS as error:
        raise UserError(f"{path}: expected a valid IDX file: {error}: download it again") from error
    if len(body) != size:
        actual = f"only {len(body)}" if len(body) < size else "more"
        raise UserError(
            f"{path}: expected {shape_text} bytes, and found {actual}: download it again"
        )
    return np.frombuffer(body, np.uint8).reshape(shape)
