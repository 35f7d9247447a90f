"""Faces of every size, in images of every shape."""

from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image

from serving.engine.inputs import DETECTOR
from serving.errors import ImageError, ImageTooLargeError, UserError
from serving.faces.boxes import get_face_size
from serving.faces.detection import FaceDetector
from serving.faces.detector_graph import build_detector_graph
from serving.faces.tiles import TILE_SHAPES
from serving.media.decoding import convert_to_srgb, decode_image
from tests.support.people import compose_image, encode_jpeg, get_center


def assert_one_face_per_placement(found, placements):
    assert len(found.faces) == len(placements)
    for (x, y), portrait in placements:
        center = complex(x + portrait.width / 2, y + portrait.height / 2)
        assert sum(abs(get_center(f.box) - center) < portrait.width / 4 for f in found.faces) == 1


def measure_detail(crop):
    return np.abs(np.diff(crop.astype(float), n=2, axis=1)).mean()


def test_every_annotated_face_in_group_images_is_detected(shared, detect_faces):
    directory = shared / "data/group_photos"
    for image in ElementTree.parse(directory / "boxes.xml").iter("image"):
        found = [get_center(face.box) for face in detect_faces(directory / image.get("file")).faces]
        boxes = list(image.iter("box"))
        for box in boxes:
            x, y, side = (int(box.get(key)) for key in ("left", "top", "width"))
            assert min(abs(c - complex(x + side / 2, y + side / 2)) for c in found) < side / 3
        assert len(found) <= len(boxes) + 2


@pytest.mark.parametrize("height", [64, 400, 420, 1100, 2500])
def test_frame_filling_face_yields_one_detection(people, detect_faces, embed_crops, height):
    original = detect_faces(encode_jpeg(people.crop_portrait(1, 0))).faces[0]
    close_up = people.crop_portrait(1, 0).resize((height * 3 // 4, height), box=original.box)

    (face,) = detect_faces(encode_jpeg(close_up)).faces

    assert get_face_size(face.box) > 0.85 * height
    before, after = embed_crops([original.crop, face.crop])
    assert before @ after > 0.7


def test_small_faces_in_24_megapixels_are_detected_and_cropped_at_full_resolution(
    people, detect_faces, embed_crops
):
    corners = product(range(130, 5900, 790), range(90, 3900, 830))
    placements = [
        (at, people.crop_portrait(person, 2, height=90)) for person, at in enumerate(corners)
    ]

    found = detect_faces(encode_jpeg(compose_image((6000, 4000), placements)))

    assert_one_face_per_placement(found, placements)
    for (x, y), portrait in placements[::8]:
        in_crowd = min(found.faces, key=lambda face: abs(get_center(face.box) - complex(x, y)))
        (alone,) = detect_faces(encode_jpeg(portrait)).faces
        first, second = embed_crops([in_crowd.crop, alone.crop])
        assert first @ second > 0.85


def test_small_face_in_a_jpeg_has_the_detail_of_a_full_decode(people, detect_faces):
    portrait = people.crop_portrait(1, 0, height=160)
    content = encode_jpeg(compose_image((4032, 3024), [((1500, 1100), portrait)]))

    (face,) = detect_faces(content).faces

    (expected,) = detect_faces(np.asarray(decode_image(content).image)).faces
    assert measure_detail(face.crop) == pytest.approx(measure_detail(expected.crop), rel=0.05)
    assert face.crop.mean((0, 1)) == pytest.approx(expected.crop.mean((0, 1)), abs=2)


@pytest.mark.parametrize("upright", [False, True])
def test_panorama_faces_are_detected_once_across_tile_seams(people, detect_faces, upright):
    placements, offset = [], 20
    for person, height in enumerate([120, 700, 200, 450, 90, 300] * 3):
        placements.append(
            ((20, offset) if upright else (offset, 20), people.crop_portrait(person, 2, height))
        )
        offset += height + 137
    size = (760, offset) if upright else (offset, 760)

    assert_one_face_per_placement(
        detect_faces(encode_jpeg(compose_image(size, placements))), placements
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (5000, 2), (257, 257), (1025, 769)])
def test_detector_receives_only_fixed_tile_shapes(reader, size):
    shapes = []

    def run_detector(rows):
        shapes.extend(row.shape[1::-1] for row in rows)
        return reader.engine.run(DETECTOR, rows)

    (found,) = FaceDetector().detect([encode_jpeg(Image.new("RGB", size, "gray"))], run_detector)

    assert (found.image_size, found.faces) == (size, [])
    assert shapes
    assert set(shapes) <= set(TILE_SHAPES)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_boxes_are_upright_for_every_exif_orientation(people, detect_faces, orientation, stored):
    upright = compose_image((480, 320), [((300, 20), people.crop_portrait(1, 0))])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation

    found = detect_faces(encode_jpeg(upright.transpose(Image.Transpose[stored]), exif=exif))

    (face,), (expected,) = found.faces, detect_faces(encode_jpeg(upright)).faces
    assert found.image_size == upright.size
    assert face.box == pytest.approx(expected.box, abs=1)
    assert np.abs(face.crop.astype(int) - expected.crop).mean() < 3


def test_crop_is_converted_to_srgb(people, detect_faces, shared):
    with Image.open(shared / "data/formats/heif/arrow.heic") as phone_image:
        profile = phone_image.info["icc_profile"]

    (plain,) = detect_faces(encode_jpeg(people.crop_portrait(1, 0))).faces
    (wide,) = detect_faces(encode_jpeg(people.crop_portrait(1, 0), icc_profile=profile)).faces

    assert (wide.crop != plain.crop).any()
    assert (wide.crop == np.asarray(convert_to_srgb(Image.fromarray(plain.crop), profile))).all()


def test_reduced_decode_yields_full_size_boxes(people, detect_faces):
    upright = compose_image((3001, 4003), [((2001, 503), people.crop_portrait(1, 0, height=900))])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6

    (face,) = detect_faces(
        encode_jpeg(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    ).faces

    (small,) = detect_faces(encode_jpeg(people.crop_portrait(1, 0))).faces
    assert face.box == pytest.approx(5 * np.array(small.box) + [2001, 503] * 2, abs=30)


def test_image_above_max_pixels_yields_error(people, detect_faces):
    assert isinstance(detect_faces(people.get_path(0, 0), max_pixels=10_000), ImageTooLargeError)


def test_non_yunet_file_is_rejected_as_detector(weights, people):
    with pytest.raises(UserError, match="not a YuNet face detector"):
        build_detector_graph(weights.embedder)
    with pytest.raises(UserError, match="not an ONNX file"):
        build_detector_graph(people.get_path(0, 0))


def test_batched_detection_equals_detection_of_each_image(people, reader, detect_faces, shared):
    group_images = sorted((shared / "data/group_photos").glob("*.jpg"))
    sources = [people.get_path(0, 0), *group_images, b"not an image", people.get_path(1, 0)]

    results = list(FaceDetector().detect(sources, lambda rows: reader.engine.run(DETECTOR, rows)))

    assert isinstance(results.pop(-2), ImageError)
    for source, result in zip(sources[:-2] + sources[-1:], results, strict=True):
        for actual, expected in zip(result.faces, detect_faces(source).faces, strict=True):
            assert actual.box == expected.box
            np.testing.assert_array_equal(actual.crop, expected.crop)
