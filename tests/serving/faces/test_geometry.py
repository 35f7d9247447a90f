"""Properties of boxes, tiles and crop transforms, which need no model."""

import cmath
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from serving.faces.alignment import TEMPLATE, CropTransform, estimate_alignment, extract_crop
from serving.faces.boxes import select_primary_face
from serving.faces.tiles import TILE_OVERLAP, TILE_SHAPES, plan_tiles
from serving.faces.yunet import Detection, DistinctDetections
from serving.media.decoding import DecodedImage

points = st.builds(complex, st.floats(-500, 5000), st.floats(-500, 5000))
steps = st.builds(cmath.rect, st.floats(0.1, 30), st.floats(-3.14, 3.14))
boxes = st.builds(
    lambda x, y, width, height: (x, y, x + width, y + height),
    *[st.integers(0, 60)] * 2,
    *[st.integers(1, 40)] * 2,
)


def create_detection(box):
    x1, y1, x2, y2 = box
    return Detection(complex(x1 + x2, y1 + y2) / 2, x2 - x1, y2 - y1, TEMPLATE, 1.0)


def list_pixels(box):
    return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}


@given(st.integers(1, 9000), st.integers(1, 9000), st.floats(0, 1), st.floats(0, 1))
def test_object_within_overlap_size_lies_entirely_in_one_tile(width, height, x_values, y_values):
    x, y = x_values * max(0, width - TILE_OVERLAP), y_values * max(0, height - TILE_OVERLAP)
    right, bottom = min(width, x + TILE_OVERLAP), min(height, y + TILE_OVERLAP)

    shape, origins = plan_tiles(width, height)

    assert shape in TILE_SHAPES
    assert any(
        0 <= left <= x and 0 <= top <= y and right <= left + shape[0] and bottom <= top + shape[1]
        for left, top in origins
    )


@given(points, steps)
def test_alignment_recovers_any_similarity_transform(origin, step):
    transform = estimate_alignment(origin + step * TEMPLATE)

    assert (transform.origin, transform.step) == pytest.approx((origin, step), abs=1e-6)


@given(boxes, points, steps)
def test_detection_transform_is_invertible(box, origin, step):
    face = create_detection(box).transform(origin, step).transform(-origin / step, 1 / step)

    assert face.corners == pytest.approx(box, abs=1e-6)
    assert face.landmarks == pytest.approx(TEMPLATE, abs=1e-6)


@given(st.floats(0.5, 14), st.floats(-3.14, 3.14), st.sampled_from([1, 2, 4]))
def test_crop_samples_correct_coordinates_at_any_jpeg_reduction(scale, angle, reduction):
    # A pixel's value is its own x or y, so the two crops give the sampled coordinates.
    y, x = np.mgrid[:256, :256].astype(np.float32)
    step = cmath.rect(scale, angle)
    transform = CropTransform(128 + 128j - step * (4 + 4j), step, 8)

    x_values, y_values = (
        extract_crop(DecodedImage(Image.fromarray(ramp).reduce(reduction), (256, 256)), transform)
        for ramp in (x, y)
    )

    assert x_values + 1j * y_values == pytest.approx(
        transform.origin + step * (x + 1j * y)[:8, :8], abs=0.01
    )


@given(points, steps)
def test_crop_outside_image_has_requested_size_and_is_black(origin, step):
    crop = extract_crop(
        DecodedImage(Image.new("RGB", (40, 30), "white"), (40, 30)), CropTransform(origin, step, 8)
    )

    assert crop.shape == (8, 8, 3)
    if abs(origin) > 100 + 12 * abs(step):
        assert not crop.any()


@given(st.lists(boxes, max_size=8))
def test_detection_is_suppressed_only_when_it_overlaps_a_kept_one(candidates):
    def is_overlapping(a, b):
        return len(list_pixels(a) & list_pixels(b)) > 0.6 * min(
            len(list_pixels(a)), len(list_pixels(b))
        )

    distinct = DistinctDetections()
    for box in candidates:
        distinct.add(create_detection(box))

    kept = [tuple(map(round, face.corners)) for face in distinct.detections]
    assert not any(is_overlapping(a, b) for a, b in combinations(kept, 2))
    assert all(any(is_overlapping(box, other) for other in kept) for box in candidates)


@given(st.lists(boxes, max_size=5), st.integers(0, 5))
def test_largest_central_face_is_primary(others, index):
    faces = [*others[:index], (29, 19, 71, 61), *others[index:]]

    assert faces[select_primary_face(faces, (100, 100))] == (29, 19, 71, 61)


def test_slightly_larger_face_at_edge_is_not_primary():
    assert select_primary_face([(0, 0, 130, 130), (200, 200, 300, 300)], (500, 500)) == 1


def test_face_near_top_outranks_smaller_central_face():
    assert select_primary_face([(210, 40, 290, 140), (220, 215, 280, 285)], (500, 500)) == 0
