"""Detection of mirrored, cropped, recolored and burst copies among grayscale thumbnails.

A nearest-neighbor search over low frequencies proposes a few pairs per image. Each pair is aligned
by scale and translation, and accepted if its fine detail correlates.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pipeline.datasets.preprocessing.thumbnails import GRAY_THUMBNAIL_SIDE
from serving.common.parallel import get_cpu_count, map_in_order
from serving.media.decoding import Pixels

type Floats = NDArray[np.float32]
type Indices = NDArray[np.int64]

_SEARCH_DIMENSIONS = 14
_DESCRIPTOR_DIMENSIONS = 35
# Each image is searched for at these center crops, both mirrored and not.
_QUERY_SCALES = (1.0, 0.85)
_NEIGHBOR_COUNT = 4
_SEARCH_TOLERANCE = 2.0  # KDTree's `eps`: an approximate search keeps large classes near-linear.
_MAX_CANDIDATES_PER_IMAGE = 3
# The blur of each alignment step in pixels, from coarse to fine.
_ALIGNMENT_SIGMAS = (2.0, 2.0, 1.0, 1.0)
_MIN_OVERLAP = 0.55
# An image is flat if most neighboring pixels differ by less than the noise level. Distinct flat
# images, such as handwritten digits, can align closely, so they get the strict threshold.
_NOISE_LEVEL = 2.0
_MIN_DESCRIPTOR_SIMILARITY = 0.7
_MIN_DETAIL_CORRELATION = 0.8
_STRICT_THRESHOLD = 0.98  # for both the descriptor and the detail
# The strict threshold also applies to a class from a studio or a fixed camera, which is recognized
# by the mean similarity of its descriptors.
_MIN_UNIFORM_CLASS_SIZE = 5
_MIN_UNIFORM_CLASS_SIMILARITY = 0.5
_BATCH_SIZE = 256

_POSITIONS = np.arange(GRAY_THUMBNAIL_SIDE, dtype=np.float32) - (GRAY_THUMBNAIL_SIDE - 1) / 2


def find_edited_pairs(thumbnails: Pixels, labels: Sequence[str]) -> Indices:
    """Return index pairs, of shape (n, 2), that connect the images of one label and scene."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_label[label].append(index)
    batches = _split_into_batches(thumbnails)
    views = np.concatenate([_compute_descriptors(batch) for batch in batches])
    is_flat = np.concatenate([_is_flat(batch) for batch in batches])
    classes = map(np.array, indices_by_label.values())
    candidates = np.concatenate(
        [_find_candidates(indices, views[indices], is_flat[indices]) for indices in classes]
    )

    def verify_candidates(batch: Indices) -> Indices:
        thresholds = np.where(batch[:, 3], _STRICT_THRESHOLD, _MIN_DETAIL_CORRELATION)
        return batch[_score_candidates(thumbnails, batch) >= thresholds, :2]

    # Each round skips the candidates that earlier rounds have connected. A mutual pair is proposed
    # in both directions, so each rank has two rounds.
    round_indices = 2 * candidates[:, 4] + (candidates[:, 0] > candidates[:, 1])
    pairs = np.empty((0, 2), np.int64)
    for round_index in np.unique(round_indices):
        pending = candidates[round_indices == round_index, :4]
        components = label_components(pairs, len(thumbnails))
        pending = pending[components[pending[:, 0]] != components[pending[:, 1]]]
        accepted = map_in_order(verify_candidates, _split_into_batches(pending), get_cpu_count())
        pairs = np.concatenate([pairs, *accepted])
    return pairs


def label_components(edges: Indices, node_count: int) -> Indices:
    """Return the index of each node's connected component. `edges` has the shape (n, 2)."""
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _find_candidates(indices: Indices, views: Floats, is_flat: NDArray[np.bool_]) -> Indices:
    """Return rows of (source, target, source view, whether the threshold is strict, rank)."""
    if len(indices) < 2:
        return np.empty((0, 5), np.int64)
    targets = views[:, 0]
    tree = KDTree(targets[:, :_SEARCH_DIMENSIONS])
    is_uniform = _is_uniform_class(targets)
    neighbor_count = min(_NEIGHBOR_COUNT, len(indices))

    def search_batch(sources: Indices) -> Indices:
        queries = views[sources]
        _, neighbors = tree.query(
            queries[..., :_SEARCH_DIMENSIONS], neighbor_count, eps=_SEARCH_TOLERANCE
        )
        similarity = np.einsum("svd,svnd->svn", queries, targets[neighbors])
        neighbors, similarity = (a.reshape(len(sources), -1) for a in (neighbors, similarity))
        similarity[neighbors == sources[:, None]] = -1
        is_strict = is_flat[sources] | is_uniform
        thresholds = np.where(is_strict, _STRICT_THRESHOLD, _MIN_DESCRIPTOR_SIMILARITY)
        rows, candidates = np.arange(len(sources)), []
        for rank in range(_MAX_CANDIDATES_PER_IMAGE):
            best = similarity.argmax(axis=1)
            matches = neighbors[rows, best]
            ranks = np.full(len(sources), rank)
            columns = np.column_stack(
                [indices[sources], indices[matches], best // neighbor_count, is_strict, ranks]
            )
            candidates.append(columns[similarity[rows, best] >= thresholds])
            similarity[neighbors == matches[:, None]] = -1
        return np.concatenate(candidates)

    return np.concatenate([search_batch(b) for b in _split_into_batches(np.arange(len(indices)))])


def _is_uniform_class(descriptors: Floats) -> bool:
    count = len(descriptors)
    total_similarity = np.square(descriptors.sum(axis=0)).sum() - np.square(descriptors).sum()
    mean_similarity = float(total_similarity) / (count * (count - 1))
    return count >= _MIN_UNIFORM_CLASS_SIZE and mean_similarity >= _MIN_UNIFORM_CLASS_SIMILARITY


def _is_flat(thumbnails: Pixels) -> NDArray[np.bool_]:
    differences = np.abs(np.diff(thumbnails.astype(np.int16), axis=2))
    return (differences < _NOISE_LEVEL).mean(axis=(1, 2)) > 0.5


def _compute_descriptors(thumbnails: Pixels) -> Floats:
    """Return unit vectors of shape (image, view, dimension).

    View `v` is the center crop `_QUERY_SCALES[v // 2]`, mirrored if `v` is odd.
    """
    # Without centering, rounding errors would give a uniform image a direction.
    centered = thumbnails - thumbnails.mean(axis=(1, 2), dtype=np.float32, keepdims=True)
    views = np.tensordot(centered, _build_descriptor_basis())
    return views / (np.linalg.norm(views, axis=2, keepdims=True) + np.float32(1e-3))


@cache
def _build_descriptor_basis() -> Floats:
    """Return each pixel's weight in the low frequencies: (row, column, view, dimension)."""
    rows, columns = np.indices((GRAY_THUMBNAIL_SIDE,) * 2).reshape(2, -1)
    order = np.argsort(rows + columns, kind="stable")[1 : _DESCRIPTOR_DIMENSIONS + 1]
    rows, columns = rows[order], columns[order]
    views = []
    for scale in _QUERY_SCALES:
        transform = dct(_build_interpolation_weights(scale * _POSITIONS), axis=0, norm="ortho").T
        # The amplitude of natural images falls with frequency. This partly equalizes it.
        basis = transform[:, None, rows] * transform[:, columns] * np.hypot(rows, columns) ** 0.5
        views += [basis, basis * (-1) ** columns]
    return np.stack(views, axis=2).astype(np.float32)


def _score_candidates(thumbnails: Pixels, candidates: Indices) -> Floats:
    """Align each candidate by Lucas-Kanade iteration, and return the correlation of its detail."""
    source_indices, target_indices, views, _ = candidates.T
    sources = thumbnails[source_indices].astype(np.float32)
    sources[views % 2 == 1] = sources[views % 2 == 1, :, ::-1]
    targets = thumbnails[target_indices].astype(np.float32)
    # Of shape (pair, axis, 1), with the vertical axis first.
    scales = np.array(_QUERY_SCALES, np.float32)[views // 2, None, None].repeat(2, axis=1)
    offsets = np.zeros_like(scales)
    target_details = {sigma: _extract_detail(targets, sigma) for sigma in set(_ALIGNMENT_SIGMAS)}
    for sigma in _ALIGNMENT_SIGMAS:
        warped, mask = _warp_images(sources, scales, offsets)
        scale_steps, offset_steps = _solve_alignment_step(
            _extract_detail(warped, sigma), target_details[sigma], mask
        )
        offsets += scales * offset_steps
        scales = (scales * (1 + scale_steps)).clip(0.7, 1.4)
    warped, mask = _warp_images(sources, scales, offsets)
    first, second = (_extract_detail(images, 0.5) * mask for images in (warped, targets))
    norms = np.linalg.norm(first, axis=(1, 2)) * np.linalg.norm(second, axis=(1, 2))
    correlation = (first * second).sum(axis=(1, 2)) / (norms + 1e-3)
    return correlation * (mask.mean(axis=(1, 2)) >= _MIN_OVERLAP)


def _solve_alignment_step(warped: Floats, targets: Floats, mask: Floats) -> tuple[Floats, Floats]:
    """Return the least-squares changes of scale and offset that move `warped` onto `targets`."""
    dy, dx = (gradient * mask for gradient in np.gradient((warped + targets) / 2, axis=(1, 2)))
    jacobian = np.stack([dy * _POSITIONS[:, None], dx * _POSITIONS, dy, dx], axis=1)
    jacobian = jacobian.reshape(len(warped), 4, GRAY_THUMBNAIL_SIDE**2)
    residuals = (targets - warped).reshape(len(warped), GRAY_THUMBNAIL_SIDE**2, 1)
    hessian = jacobian @ jacobian.mT + np.eye(4, dtype=np.float32) / 10
    steps = np.linalg.solve(hessian, jacobian @ residuals).astype(np.float32)
    return steps[:, :2], steps[:, 2:]


def _warp_images(images: Floats, scales: Floats, offsets: Floats) -> tuple[Floats, Floats]:
    """Return the resampled images, and a mask of the pixels that lie inside the originals."""
    positions = scales * _POSITIONS + offsets
    weights = _build_interpolation_weights(positions)
    is_inside = (np.abs(positions) <= GRAY_THUMBNAIL_SIDE / 2).astype(np.float32)
    mask = is_inside[:, 0, :, None] * is_inside[:, 1, None, :]
    return weights[:, 0] @ images @ weights[:, 1].mT, mask


def _build_interpolation_weights(positions: Floats) -> Floats:
    clamped = positions.clip(_POSITIONS[0], _POSITIONS[-1])
    return np.maximum(1 - np.abs(clamped[..., None] - _POSITIONS), 0)


def _extract_detail(images: Floats, sigma: float) -> Floats:
    """Apply a band-pass filter and normalize local contrast, which cancels changes of tone."""
    detail = _blur_images(images, sigma) - _blur_images(images, 2.5 * sigma)
    return detail / np.sqrt(_blur_images(detail**2, 2 + sigma) + _NOISE_LEVEL**2)


def _blur_images(images: Floats, sigma: float) -> Floats:
    kernel = _build_blur_matrix(sigma)
    return kernel @ images @ kernel.T


@cache
def _build_blur_matrix(sigma: float) -> Floats:
    return gaussian_filter1d(np.eye(GRAY_THUMBNAIL_SIDE, dtype=np.float32), sigma, axis=0)


def _split_into_batches[Scalar: np.generic](rows: NDArray[Scalar]) -> list[NDArray[Scalar]]:
    return np.array_split(rows, len(rows) // _BATCH_SIZE + 1)
