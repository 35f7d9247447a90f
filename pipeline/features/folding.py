"""Features of any width in bounded memory. A flattened feature map can have 500,000 values."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from pipeline.artifacts.shards import Shards
from pipeline.features.extractor import Embeddings, FeatureExtractor
from serving.common.vectors import Vectors

MAX_FEATURE_WIDTH = 2048
_MAX_CHUNK_VALUES = 1 << 24


def embed_in_chunks(
    extractor: FeatureExtractor, shards: Shards, tensors: Sequence[str], width: int
) -> Iterator[Embeddings]:
    for chunk in batched(tensors, max(1, _MAX_CHUNK_VALUES // width)):
        yield extractor.embed(shards, chunk)


def get_folding_signs(width: int) -> Vectors:
    """Return the signs of a count sketch, which preserves cosine similarity to about 0.02.

    A vector is padded and reshaped to their shape, multiplied by them, and summed over the rows.
    """
    shape = (-(-width // MAX_FEATURE_WIDTH), MAX_FEATURE_WIDTH)
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape)


def fold_features(features: Vectors) -> Vectors:
    """Reduce `features` to at most `MAX_FEATURE_WIDTH` columns."""
    if features.shape[1] <= MAX_FEATURE_WIDTH:
        return features
    signs = get_folding_signs(features.shape[1])
    padded = np.pad(features, [(0, 0), (0, signs.size - features.shape[1])])
    return (padded.reshape(-1, *signs.shape) * signs).sum(axis=1)
