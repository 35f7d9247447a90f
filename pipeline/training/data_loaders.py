"""Training batches: from memory for a small data set, otherwise prefetched from disk."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.dataset import Examples, Targets
from pipeline.artifacts.shards import Shards
from serving.common.parallel import map_in_order

type Indices = NDArray[np.int64]
type Batch = tuple[np.ndarray, Targets]


@dataclass(frozen=True)
class DataLoader:
    """Examples and their inputs, as an array or as a function that reads them by index."""

    inputs: np.ndarray | Callable[[Indices], np.ndarray]
    examples: Examples

    def iterate_batches(self, batch_indices: Iterable[Indices]) -> Iterator[Batch]:
        inputs, targets = self.inputs, self.examples.targets
        if isinstance(inputs, np.ndarray):
            return ((inputs[indices], targets[indices]) for indices in batch_indices)
        return map_in_order(
            lambda indices: (inputs(indices), targets[indices]), batch_indices, thread_count=1
        )


def create_image_loader(
    shards: Shards, examples: Examples, max_memory_bytes: int = 1 << 29
) -> DataLoader:
    if len(examples) * math.prod(shards.shape) <= max_memory_bytes:
        return DataLoader(shards.read(examples.tensors), examples)
    return DataLoader(lambda indices: shards.read([examples.tensors[i] for i in indices]), examples)
