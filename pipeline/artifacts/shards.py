"""uint8 tensors in a few flat files, addressed by content hash.

The hash also selects the shard, so adding an image changes only one file in DVC's cache.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from serving.common.parallel import map_in_order
from serving.errors import UserError
from serving.media.decoding import Pixels

SHARD_COUNT = 32
_INDEX_FILE = "index.json"

Shape = tuple[int, int, int]


def compute_tensor_id(pixels: bytes | Pixels) -> str:
    return hashlib.sha256(bytes(pixels)).hexdigest()[:32]


class Shards:
    """Reads tensors from disk on demand, so the data need not fit in memory."""

    def __init__(self, directory: Path) -> None:
        index = json.loads((directory / _INDEX_FILE).read_text())
        self.shape: Shape = tuple(index["shape"])
        self._files = [_get_shard_path(directory, shard) for shard in range(len(index["tensors"]))]
        self._locations = {
            tensor_id: (shard, row)
            for shard, shard_ids in enumerate(index["tensors"])
            for row, tensor_id in enumerate(shard_ids)
        }

    def read(self, tensor_ids: Sequence[str]) -> Pixels:
        batch = np.empty((len(tensor_ids), *self.shape), np.uint8)
        tensor_bytes = math.prod(self.shape)
        for pixels, tensor_id in zip(batch, tensor_ids, strict=True):
            shard, row = self._locations[tensor_id]
            with self._files[shard].open("rb", buffering=0) as file:
                file.seek(row * tensor_bytes)
                if file.readinto(pixels.data) != tensor_bytes:
                    raise UserError(f"{file.name}: truncated: run `dvc repro --force preprocess`")
        return batch


class PreviousShards:
    """The previous run's shards. They are rehashed, because their index may be stale."""

    def __init__(self, directory: Path, shape: Shape, worker_count: int) -> None:
        self.directory, self._tensor_bytes = directory, math.prod(shape)
        self.ids_by_shard = list(map_in_order(self._hash_shard, range(SHARD_COUNT), worker_count))
        self._locations = {
            tensor_id: (shard, row)
            for shard, shard_ids in enumerate(self.ids_by_shard)
            for row, tensor_id in enumerate(shard_ids)
        }

    def __contains__(self, tensor_id: object) -> bool:
        return tensor_id in self._locations

    def read(self, tensor_id: str) -> bytes:
        shard, row = self._locations[tensor_id]
        with _get_shard_path(self.directory, shard).open("rb", buffering=0) as file:
            file.seek(row * self._tensor_bytes)
            return file.read(self._tensor_bytes)

    def _hash_shard(self, shard: int) -> list[str]:
        path = _get_shard_path(self.directory, shard)
        if not path.is_file() or path.stat().st_size % self._tensor_bytes:
            return []
        with path.open("rb") as file:
            return [
                compute_tensor_id(pixels)
                for pixels in iter(partial(file.read, self._tensor_bytes), b"")
            ]


class ShardWriter:
    """Appends tensors. Create one with `open_shard_writer`.

    Nothing is written while a shard matches the previous one, so an unchanged file is reused.
    """

    def __init__(self, files: Sequence[BinaryIO], previous: PreviousShards) -> None:
        self._files, self._previous = files, previous
        self.ids_by_shard: list[dict[str, None]] = [{} for _ in files]
        self.unchanged_shards = {
            shard for shard, shard_ids in enumerate(previous.ids_by_shard) if shard_ids
        }

    def add(self, tensor_id: str, pixels: bytes) -> None:
        """Append a tensor. `pixels` may be empty if the previous shards contain it."""
        shard = int(tensor_id[:4], 16) % SHARD_COUNT
        shard_ids = self.ids_by_shard[shard]
        if tensor_id in shard_ids:
            return
        if self._previous.ids_by_shard[shard][len(shard_ids) : len(shard_ids) + 1] != [tensor_id]:
            self.start_rewrite(shard)
        shard_ids[tensor_id] = None
        if shard not in self.unchanged_shards:
            self._files[shard].write(pixels or self._previous.read(tensor_id))

    def start_rewrite(self, shard: int) -> None:
        if shard in self.unchanged_shards:
            self.unchanged_shards.remove(shard)
            self._files[shard].writelines(map(self._previous.read, self.ids_by_shard[shard]))


@contextmanager
def open_shard_writer(
    directory: Path, shape: Shape, previous: PreviousShards
) -> Iterator[ShardWriter]:
    directory.mkdir(parents=True)
    with ExitStack() as stack:
        files = [
            stack.enter_context(_get_shard_path(directory, n).open("wb"))
            for n in range(SHARD_COUNT)
        ]
        writer = ShardWriter(files, previous)
        yield writer
        for shard, shard_ids in enumerate(writer.ids_by_shard):
            if len(shard_ids) != len(previous.ids_by_shard[shard]):
                writer.start_rewrite(shard)
    for shard in writer.unchanged_shards:
        _get_shard_path(previous.directory, shard).replace(_get_shard_path(directory, shard))
    index = {"shape": shape, "tensors": [list(shard_ids) for shard_ids in writer.ids_by_shard]}
    (directory / _INDEX_FILE).write_text(json.dumps(index))


def _get_shard_path(directory: Path, shard: int) -> Path:
    return directory / f"{shard:02}.uint8"
