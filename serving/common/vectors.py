"""Arithmetic on embeddings, one per row."""

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


def l2_normalize(vectors: Vectors) -> Vectors:
    norms: Vectors = np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return np.divide(vectors, norms)


def sum_by_class(embeddings: Vectors, classes: NDArray[np.int64], class_count: int) -> Vectors:
    """Return the sum of each class's L2-normalized embeddings."""
    sums = np.zeros((class_count, embeddings.shape[1]), np.float32)
    np.add.at(sums, classes, l2_normalize(embeddings))
    return sums
