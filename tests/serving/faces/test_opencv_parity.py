"""Boxes, alignment and embeddings, against OpenCV on the same two model files."""

import cv2
import numpy as np
import pytest
from PIL import Image

from serving.common.vectors import l2_normalize
from serving.engine.inputs import DETECTOR
from serving.faces.alignment import estimate_alignment, extract_crop
from serving.faces.yunet import decode_detections
from serving.media.decoding import decode_image
from tests.support.people import embed_primary_face, get_center


@pytest.fixture(scope="module")
def detect_with_opencv(weights):
    """Rows of x, y, width, height, five points and the score."""

    def detect(pixels):
        detector = cv2.FaceDetectorYN.create(str(weights.detector), "", pixels.shape[1::-1], 0.7)
        return detector.detect(to_bgr(pixels))[1]

    return detect


@pytest.fixture(scope="module")
def recognizer(weights):
    return cv2.FaceRecognizerSF.create(str(weights.embedder), "")


def to_bgr(pixels):
    return np.ascontiguousarray(pixels[..., ::-1])


def detect_like_opencv(reader, pixels, size):
    """OpenCV keeps the best anchor, whereas facecli by default averages the overlapping ones."""
    padded = np.asarray(Image.fromarray(pixels).crop((0, 0, *size)))
    outputs = [output[0] for output in reader.engine.run(DETECTOR, [padded])]
    return decode_detections(outputs, size, 0.7, voting_iou=1)


def get_landmarks(row):
    return row[4:14:2].astype(float) + 1j * row[5:14:2]


@pytest.mark.parametrize("name", ["2007_007763.jpg", "2008_001322.jpg", "2008_002079.jpg"])
def test_single_pass_matches_opencv_boxes_landmarks_and_scores(
    shared, reader, detect_with_opencv, name
):
    pixels = np.asarray(Image.open(shared / "data/group_photos" / name))
    expected = detect_with_opencv(pixels)

    detections = detect_like_opencv(reader, pixels, (512, 384))

    assert len(detections) == len(expected) >= 3
    for face, row in zip(detections, expected, strict=True):
        assert face.score == pytest.approx(row[14], abs=1e-4)
        assert face.corners == pytest.approx([*row[:2], *(row[:2] + row[2:4])], abs=0.01)
        assert face.landmarks == pytest.approx(get_landmarks(row), abs=0.01)


@pytest.mark.parametrize("degrees", [0, 25, -25])
def test_alignment_matches_opencv_crop(people, detect_with_opencv, recognizer, degrees):
    pixels = np.asarray(Image.open(people.get_path(1, 0)).rotate(degrees, Image.Resampling.BICUBIC))
    row = detect_with_opencv(pixels)[0]

    crop = extract_crop(decode_image(pixels), estimate_alignment(get_landmarks(row)))

    difference = np.abs(to_bgr(crop).astype(int) - recognizer.alignCrop(to_bgr(pixels), row))
    assert difference.mean() < 0.75
    assert np.quantile(difference, 0.99) <= 2


def test_embeddings_match_opencv_for_equal_crops(people, detect_faces, embed_crops, recognizer):
    crops = [detect_faces(people.get_path(person, 0)).faces[0].crop for person in range(3)]

    expected = l2_normalize(
        np.concatenate([recognizer.feature(to_bgr(crop)).copy() for crop in crops])
    )

    np.testing.assert_allclose(embed_crops(crops), expected, atol=1e-4)


@pytest.mark.parametrize(("averaging", "min_cosine"), [(False, 0.998), (True, 0.9)])
def test_end_to_end_embedding_matches_opencv(
    people, reader, detect_with_opencv, recognizer, embed_crops, averaging, min_cosine
):
    for person in range(5):
        pixels = np.asarray(Image.open(people.get_path(person, 1)))
        rows = detect_with_opencv(pixels)
        row = min(rows, key=lambda r: abs(get_center([*r[:2], *(r[:2] + r[2:4])]) - (125 + 125j)))

        expected = l2_normalize(recognizer.feature(recognizer.alignCrop(to_bgr(pixels), row)))[0]

        if averaging:
            actual = embed_primary_face(reader, people.get_path(person, 1))
        else:
            detections = detect_like_opencv(reader, pixels, (256, 256))
            face = min(detections, key=lambda face: abs(face.center - (125 + 125j)))
            crop = extract_crop(decode_image(pixels), estimate_alignment(face.landmarks))
            (actual,) = embed_crops([crop])
        assert actual @ expected > min_cosine
