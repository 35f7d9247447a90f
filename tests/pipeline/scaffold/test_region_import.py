"""`init --data` on a photo library whose face regions exiftool wrote."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.datasets.boxes import parse_box
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import copy_images, inspect_data
from serving.common.predictions import Prediction
from serving.errors import UserError
from serving.media.decoding import decode_image
from serving.xmp.metadata import MetadataReader
from serving.xmp.tagging import write_sidecar
from tests.support.exiftool import format_regions, write_tags

LIBRARY = Path("library")
ADA, BO = ("Ada Lovelace", (0.2, 0.25, 0.2, 0.3)), ("Bø", (0.7, 0.6, 0.1, 0.4))
COLORS = {ADA[0]: (255, 0, 0), BO[0]: (0, 0, 255)}


def write_photo(name):
    """Write an image with a colored rectangle in the stored position of each region."""
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:40, 20:60], pixels[40:80, 130:150] = COLORS.values()
    (path := LIBRARY / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def read_labels(config=None, has_faces=True):
    samples = inspect_data(LIBRARY, config or Preprocess(), has_faces=has_faces).samples
    return [(sample.path, sample.label) for sample in samples if not sample.problem]


def test_boxes_cover_the_regions_in_all_orientations():
    commands, regions = [], format_regions([ADA, (None, (0.5, 0.5, 0.1, 0.1)), BO])
    for orientation in range(1, 9):
        tag = f"-EXIF:Orientation#={orientation}"
        for suffix in ("jpg", "png", "tiff", "webp"):
            commands.append([tag, regions, write_photo(f"2019/{orientation}.{suffix}")])
        path = write_photo(f"2020/{orientation}.jpg")
        sidecar = f"{path}.xmp" if orientation % 2 else path.with_suffix(".XMP")
        commands += [[tag, path], [regions, sidecar]]
    write_tags(*commands)
    write_photo("2020/untagged.jpg")

    copy_images(inspect_data(LIBRARY, Preprocess(), has_faces=True), Path("data"))

    rows = list(csv.DictReader(Path("data/labels.csv").read_text("utf-8").splitlines()))
    assert len(rows) == 2 * 40
    assert not Path("data/2020/untagged.jpg").exists()
    for row in rows:
        pixels = np.asarray(decode_image(Path("data", row["path"])).image).astype(int)
        ys, xs = np.nonzero(np.abs(pixels - COLORS[row["label"]]).max(axis=2) < 128)
        expected = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        assert parse_box(row["box"], "") == pytest.approx(expected, abs=1), row


def test_sidecar_overrides_embedded_regions_and_stale_regions_are_skipped(capsys):
    first, second, cropped = map(write_photo, ("a.jpg", "b.jpg", "c.jpg"))
    microsoft_region = "{Regions=[{PersonDisplayName=Cy,Rectangle=0.1|, 0.1|, 0.2|, 0.3}]}"
    write_tags(
        [format_regions([ADA]), first],
        [format_regions([BO]), f"{first}.xmp"],
        [f"-RegionInfoMP={microsoft_region}", second],
        [format_regions([ADA], size=(300, 200)), cropped],
    )

    assert read_labels() == [("a.jpg", "Bø"), ("b.jpg", "Cy")]
    assert "c.jpg (the region of 'Ada Lovelace' is for a 300x200 image" in capsys.readouterr().err


def test_class_directories_and_label_tables_take_precedence():
    write_tags([format_regions([ADA, BO]), write_photo("ada/1.jpg"), write_photo("bø/1.jpg")])
    assert read_labels() == [("ada/1.jpg", "ada"), ("bø/1.jpg", "bø")]

    (LIBRARY / "ada").rename(LIBRARY / "x")
    assert len(read_labels()) == 4
    assert read_labels(Preprocess(layout="folders")) == [("bø/1.jpg", "bø"), ("x/1.jpg", "x")]

    (LIBRARY / "labels.csv").write_text("path,label\nbø/1.jpg,p\nx/1.jpg,q\n", "utf-8")
    assert read_labels() == [("bø/1.jpg", "p"), ("x/1.jpg", "q")]


def test_directories_that_are_nicknames_take_precedence():
    paths = [write_photo(f"{name}/{index}.jpg") for name in ("dad", "mum") for index in (1, 2)]
    write_tags([format_regions([BO]), paths[0]], [format_regions([ADA]), paths[2]])

    assert [label for _, label in read_labels()] == ["dad", "dad", "mum", "mum"]


def write_predictions(path, **boxes):
    predictions = [Prediction("", "ok", name, 1, box) for name, box in boxes.items()]
    write_sidecar(MetadataReader().read(path), predictions)


def test_predicted_names_are_never_labels(capsys):
    paths = [write_photo(f"{name}.jpg") for name in ("embedded", "rewritten", "swapped")]
    for path in paths:
        write_predictions(path, cy=(20, 10, 60, 40), di=(130, 40, 150, 80))
    with pytest.raises(UserError, match="no labelled images"):
        inspect_data(LIBRARY, Preprocess(), 1, has_faces=True)
    assert "Skipped 6 names that `predict --xmp` wrote" in capsys.readouterr().err

    # exiftool drops the regions' extensions in each of these.
    write_tags(
        ["-tagsFromFile", f"{paths[0]}.xmp", "-xmp:all", paths[0]],
        [format_regions([("cy", ADA[1]), ("di", BO[1])]), f"{paths[1]}.xmp"],
        [format_regions([("di", ADA[1]), ("cy", BO[1])]), f"{paths[2]}.xmp"],
    )
    for _ in range(2):
        assert read_labels() == [("swapped.jpg", "di"), ("swapped.jpg", "cy")]
        for path in paths:
            write_predictions(path, cy=(20, 10, 60, 40), di=(130, 40, 150, 80))


def test_object_recipe_points_to_the_face_recipe(capsys):
    write_tags([format_regions([ADA, BO]), write_photo("a.jpg")])

    with pytest.raises(UserError, match="no labelled images"):
        read_labels(has_faces=False)

    assert "--recipe faces" in capsys.readouterr().err
