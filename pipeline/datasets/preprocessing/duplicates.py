"""Grouping of near-duplicate images, so that each group can be assigned to one split."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn
from scipy.spatial import KDTree

from pipeline.datasets.preprocessing.edited_copies import find_edited_pairs, label_components
from pipeline.datasets.preprocessing.thumbnails import COLOR_THUMBNAIL_SHAPE, unpack_thumbnails
from serving.common.parallel import get_cpu_count
from serving.media.decoding import Pixels

# Bounds on the difference between the thumbnails of resized copies, in gray levels. The bound
# relative to contrast separates faint images, and the per-pixel bound separates local changes.
_MAX_RMS_DIFFERENCE = 5.0
_MAX_RMS_TO_CONTRAST_RATIO = 0.12
_MAX_PIXEL_DIFFERENCE = 24
_NEIGHBOR_COUNT = 6
_FREQUENCY_COUNT = 4
_BATCH_SIZE = 4096
# A group above this size that is also most of its class is attributed to a fixed camera.
_MAX_DOMINANT_GROUP_SIZE = 8


def group_duplicates(
    hashes: Sequence[str],
    labels: Sequence[str],
    thumbnails: bytes | bytearray,
    *,
    include_edited: bool = True,
) -> list[str]:
    """Return, for each image, the smallest hash in its group.

    Resized and recompressed copies are always grouped. `include_edited` adds mirrored, cropped,
    recolored and burst copies that have the same label.
    """
    unique_hashes, first_indices, inverse = np.unique(
        hashes, return_index=True, return_inverse=True
    )
    file_labels = [labels[index] for index in first_indices]
    color, gray = unpack_thumbnails(thumbnails)
    # Each file is represented by the index of the smallest hash in its group.
    groups = np.arange(len(unique_hashes))
    groups = _merge_groups(groups, _find_resized_pairs(color[first_indices]), file_labels)
    if include_edited:
        edited_pairs = find_edited_pairs(gray[first_indices], file_labels)
        groups = _merge_groups(groups, edited_pairs, file_labels)
    return unique_hashes[groups[inverse]].tolist()


def _merge_groups(
    groups: NDArray[np.int64], pairs: NDArray[np.int64], labels: Sequence[str]
) -> NDArray[np.int64]:
    """Merge the groups that `pairs` connect, except where the result suggests a fixed camera."""
    edges = np.concatenate([pairs, np.column_stack([np.arange(len(groups)), groups])])
    components = label_components(edges, len(groups))
    class_sizes = Counter(labels)
    fixed_camera_components = [
        component
        for (component, label), size in Counter(
            zip(components.tolist(), labels, strict=True)
        ).items()
        if size > max(_MAX_DOMINANT_GROUP_SIZE, class_sizes[label] / 2)
    ]
    merged = np.unique(components, return_index=True)[1][components]
    return np.where(np.isin(components, fixed_camera_components), groups, merged)


def _find_resized_pairs(thumbnails: Pixels) -> NDArray[np.int64]:
    # Low frequencies of an orthonormal transform give a lower bound on the distance, so a search
    # among them misses no copy, and has few enough dimensions for a k-d tree.
    batches = np.array_split(thumbnails, -(-len(thumbnails) // _BATCH_SIZE))
    descriptors = np.concatenate([_compute_low_frequencies(batch) for batch in batches])
    distances, neighbors = KDTree(descriptors).query(
        descriptors,
        _NEIGHBOR_COUNT,
        distance_upper_bound=_MAX_RMS_DIFFERENCE * COLOR_THUMBNAIL_SHAPE[0],
        workers=get_cpu_count(),
    )
    indices, ranks = np.nonzero(np.isfinite(distances))
    pairs = np.column_stack([indices, neighbors[indices, ranks]])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.concatenate(
        [
            batch[_is_resized_copy(thumbnails[batch[:, 0]], thumbnails[batch[:, 1]])]
            for batch in np.array_split(pairs, len(pairs) // _BATCH_SIZE + 1)
        ]
    )


def _compute_low_frequencies(thumbnails: Pixels) -> NDArray[np.float32]:
    spectrum = dctn(thumbnails.mean(axis=3, dtype=np.float32), axes=(1, 2), norm="ortho")
    return spectrum[:, :_FREQUENCY_COUNT, :_FREQUENCY_COUNT].reshape(len(thumbnails), -1)


def _is_resized_copy(first: Pixels, second: Pixels) -> NDArray[np.bool_]:
    difference = first.astype(np.float32) - second
    contrast = np.sqrt(first.var(axis=(1, 2), dtype=np.float32).mean(axis=1))
    rms_difference = np.sqrt(np.square(difference).mean(axis=(1, 2, 3)))
    max_rms = np.minimum(_MAX_RMS_DIFFERENCE, _MAX_RMS_TO_CONTRAST_RATIO * contrast)
    max_difference = np.abs(difference).max(axis=(1, 2, 3))
    return (rms_difference <= max_rms) & (max_difference <= _MAX_PIXEL_DIFFERENCE)
