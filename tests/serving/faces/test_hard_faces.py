"""The roll and the quality of faces, and what measuring them costs."""

import math

import numpy as np
import pytest
from PIL import Image

from serving.engine.inputs import DETECTOR
from serving.faces.detection import INPUT_SIZES, FaceDetector
from serving.faces.quality import MIN_QUALITY, estimate_quality
from serving.predictor import Predictor
from tests.support.people import blur_image, compose_image, encode_jpeg, get_center


@pytest.fixture(scope="module")
def predictor(face_model):
    return Predictor(face_model, "cpu")


def rotate_clockwise(image, degrees):
    return image.rotate(-degrees, Image.Resampling.BICUBIC, expand=True)


@pytest.mark.parametrize("degrees", [30, -45, 90, -90, 180])
def test_rotated_face_is_named_and_its_roll_is_measured(predictor, detect_faces, people, degrees):
    for person, name in enumerate(["ada", "bo", "cy"]):
        image = encode_jpeg(rotate_clockwise(people.crop_portrait(person, 5), degrees))

        (face,) = detect_faces(image).faces

        assert abs(math.remainder(face.roll - degrees, 360)) < 15
        assert [row.label for row in predictor.predict_image(image)] == [name]


@pytest.mark.parametrize("turn_count", [1, 2, 3])
def test_rotated_group_image_yields_rotated_boxes_of_all_faces(shared, detect_faces, turn_count):
    pixels = np.asarray(Image.open(shared / "data/group_photos/2008_002079.jpg"))
    upright = detect_faces(pixels)

    rotated = detect_faces(np.rot90(pixels, turn_count).copy())

    assert sum(face.quality >= MIN_QUALITY for face in rotated.faces) == len(upright.faces) == 6
    for face in upright.faces:
        offset = (get_center(face.box) - complex(*upright.image_size) / 2) * (-1j) ** turn_count
        expected = complex(*rotated.image_size) / 2 + offset
        assert min(abs(get_center(other.box) - expected) for other in rotated.faces) < 5


def test_upside_down_face_beside_upright_one_is_named(predictor, people):
    portraits = people.crop_portrait(0, 5), people.crop_portrait(1, 5).rotate(180)
    image = compose_image((300, 180), zip([(0, 0), (150, 0)], portraits, strict=True))

    assert [row.label for row in predictor.predict_image(encode_jpeg(image))] == ["ada", "bo"]


def test_only_rotated_images_cost_more_detector_calls_and_those_are_batched(people, reader):
    def record_calls(images):
        calls = []

        def run_detector(rows):
            calls.append((rows[0].shape[1::-1], len(rows)))
            return reader.engine.run(DETECTOR, rows)

        list(FaceDetector().detect(map(encode_jpeg, images), run_detector))
        return calls

    portrait, wall = people.crop_portrait(1, 0), compose_image((250, 250), [])
    assert record_calls([portrait, wall]) == [((256, 256), 2)]
    single = record_calls([portrait.rotate(180)])
    assert {size for size, _ in single} <= set(INPUT_SIZES)
    assert record_calls([portrait.rotate(180)] * 3) == [(size, 3 * n) for size, n in single]


def test_quality_falls_with_blur_and_low_resolution_but_not_with_contrast(people, detect_faces):
    portrait = people.crop_portrait(1, 0)

    def get_quality(image):
        return detect_faces(encode_jpeg(image)).faces[0].quality

    noise = np.random.default_rng(0).normal(0, 4, (180, 150, 1))
    noisy_blur = Image.fromarray((blur_image(portrait) + noise).clip(0, 255).astype(np.uint8))
    for image in (portrait, portrait.point(lambda x: x // 3), portrait.convert("L")):
        assert get_quality(image) >= MIN_QUALITY
    for image in (blur_image(portrait), noisy_blur, portrait.reduce(12).resize(portrait.size)):
        assert get_quality(image) < MIN_QUALITY
    assert estimate_quality(np.zeros((112, 112, 3), np.uint8), 0.95) == 0


def test_blurred_face_of_enrolled_person_is_unknown(predictor, people):
    (row,) = predictor.predict_image(encode_jpeg(blur_image(people.crop_portrait(1, 0))))

    assert (row.status, row.label) == ("unknown", None)
