"""Sidecars that `predict --xmp` writes, as exiftool reads them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from serving.common.predictions import Prediction
from serving.media.decoding import decode_image
from serving.xmp.metadata import MetadataReader
from serving.xmp.tagging import write_sidecar
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import run_command
from tests.support.exiftool import format_regions, read_tags, write_tags
from tests.support.people import write_image

IMAGE, SIDECAR = Path("a.jpg"), Path("a.jpg.xmp")
LEFT, RIGHT = (20, 20, 60, 60), (120, 20, 160, 60)
LEFT_AREA = (0.2, 0.4, 0.2, 0.4)
# Attributes and nested descriptions, as Lightroom writes them, with an unusual prefix.
ADOBE_SIDECAR = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <!-- a comment -->
 <rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
   xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" crs:Exposure2012="+0.35"
   xmlns:r="http://www.metadataworkinggroup.com/schemas/regions/"
   xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#"
   xmlns:dc="http://purl.org/dc/elements/1.1/" dc:subject="Zürich">
  <r:Regions><rdf:Description><r:RegionList><rdf:Bag>
   <rdf:li><rdf:Description r:Type="Face">
    <r:Area stArea:x="0.7" stArea:y="0.4" stArea:w="0.2" stArea:h="0.4"/>
   </rdf:Description></rdf:li>
   <rdf:li><rdf:Description r:Name="Grandma" r:Type="Face" r:Rotation="0.1">
    <r:Area stArea:x="0.2" stArea:y="0.4" stArea:w="0.3" stArea:h="0.6"/>
   </rdf:Description></rdf:li>
  </rdf:Bag></r:RegionList></rdf:Description></r:Regions>
 </rdf:Description>
</rdf:RDF></x:xmpmeta>"""


@pytest.fixture(autouse=True)
def write_default_image(use_temporary_working_directory):
    IMAGE.write_bytes(encode_solid_image("red", (200, 100)))


def tag_faces(path=IMAGE, **boxes):
    predictions = [Prediction(str(path), "ok", name, 1, box) for name, box in boxes.items()]
    metadata = MetadataReader().read(path)
    return write_sidecar(metadata, predictions or [Prediction(str(path), "no_face")])


def get_regions(tags):
    return tags["RegionInfo"]["RegionList"]


def get_names(tags):
    return [region.get("Name") for region in get_regions(tags)]


def test_regions_refer_to_stored_pixels_in_every_orientation_and_format():
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:40, 20:60] = 255
    paths = []
    for suffix in ("jpg", "png", "webp", "tiff", "heic", "heif", "avif"):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            # Given bytes, pillow-heif also writes the rotation that HEIF decoders apply.
            exif = exif.tobytes() if suffix == "heic" else exif
            Image.fromarray(pixels).save(path := Path(f"{orientation}.{suffix}"), exif=exif)
            rows, columns = np.nonzero(np.asarray(decode_image(path).image)[..., 0] > 128)
            tag_faces(path, ada=(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
            paths.append(f"{path}.xmp")

    for tags in read_tags(*paths):
        ((region,), size) = get_regions(tags), tags["RegionInfo"]["AppliedToDimensions"]
        area = [region["Area"][key] for key in "XYWH"]
        assert area == pytest.approx([0.2, 0.25, 0.2, 0.3], abs=0.011), tags["SourceFile"]
        assert size == {"W": 200, "H": 100, "Unit": "pixel"}, tags["SourceFile"]
        assert (region["Type"], region["Area"]["Unit"]) == ("Face", "normalized")
        assert "Warning" not in tags


def test_metadata_of_a_200_megapixel_image_is_read_before_any_decode():
    content = IMAGE.read_bytes()
    size_start = content.index(b"\xff\xc0") + 5
    size = struct.pack(">HH", 12_240, 16_320)
    IMAGE.write_bytes(content[:size_start] + size + content[size_start + 4 :])
    code = (
        "from serving.xmp.metadata import MetadataReader, Path\n"
        "print(MetadataReader().read(Path('a.jpg')).geometry.stored_size)"
    )

    assert run_command("python", "-c", code).stdout == "(16320, 12240)\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_existing_sidecar_keeps_its_content_and_confirmed_name(encoding):
    (sidecar := Path("a.xmp")).write_text(ADOBE_SIDECAR, encoding)
    sidecar.chmod(0o640)

    tag_faces(ada=LEFT, bo=RIGHT)

    (tags,) = read_tags(sidecar)
    assert get_names(tags) == ["bo", None, "Grandma"]
    assert get_regions(tags)[2]["Rotation"] == 0.1
    assert (tags["Rating"], float(tags["Exposure2012"])) == (4, 0.35)
    assert tags["Subject"] == ["Zürich", "bo"]
    assert tags["HierarchicalSubject"] == ["Zürich", "People|bo"]
    assert tags["RegionInfo"]["AppliedToDimensions"]["W"] == 200
    assert "<!-- a comment -->" in sidecar.read_text("utf-8")
    assert (sidecar.stat().st_mode & 0o777, SIDECAR.exists()) == (0o640, False)


def test_rerun_replaces_only_its_own_names_and_keywords():
    write_tags(["-Subject=bo", "-TagsList=Trips/Rome", SIDECAR])
    assert tag_faces(ada=LEFT, bo=RIGHT)
    assert not tag_faces(ada=LEFT, bo=RIGHT)

    assert tag_faces(cy=LEFT)

    (tags,) = read_tags(SIDECAR)
    assert get_names(tags) == ["cy"]
    assert (tags["Subject"], tags["TagsList"]) == (["bo", "cy"], ["Trips/Rome", "People/cy"])


def test_renamed_and_deleted_regions_are_not_restored():
    tag_faces(ada=LEFT, bo=RIGHT, cy=(70, 60, 100, 90))
    write_tags(
        ["-RegionName=Ada's twin", "-RegionName=bo", "-RegionName=cy", SIDECAR],
        ["-RegionList-={Name=bo}", SIDECAR],
    )

    for _ in range(2):
        tag_faces(ada=LEFT, bo=RIGHT, cy=(70, 60, 100, 90))

    (tags,) = read_tags(SIDECAR)
    assert (get_names(tags), tags["Subject"]) == (["Ada's twin", "cy"], ["cy"])


def test_deletion_is_kept_after_another_program_rewrote_the_regions():
    tag_faces(ada=LEFT)
    write_tags([format_regions([("ada", LEFT_AREA)]), SIDECAR])
    tag_faces(ada=LEFT)
    write_tags(["-RegionInfo=", "-Subject=", "-HierarchicalSubject=", SIDECAR])

    tag_faces(ada=LEFT, bo=RIGHT)

    (tags,) = read_tags(SIDECAR)
    assert get_names(tags) == tags["Subject"] == ["bo"]


def test_deleted_keyword_is_neither_restored_nor_owned_by_later_models():
    tag_faces(ada=LEFT, bo=RIGHT)
    write_tags(["-Subject-=ada", SIDECAR])
    tag_faces(bo=RIGHT)
    tag_faces(ada=LEFT, bo=RIGHT)
    assert read_tags(SIDECAR)[0]["Subject"] == ["bo"]

    write_tags(["-Subject+=ada", SIDECAR])
    tag_faces(bo=RIGHT)
    assert read_tags(SIDECAR)[0]["Subject"] == ["bo", "ada"]


def test_embedded_name_that_was_deleted_from_the_sidecar_is_not_restored():
    write_tags([format_regions([("Grandma", LEFT_AREA)]), IMAGE])
    tag_faces(bo=RIGHT)
    write_tags(["-RegionList-={Name=Grandma}", SIDECAR])

    tag_faces(cy=RIGHT)

    assert get_names(read_tags(SIDECAR)[0]) == ["cy"]
    assert [region.name for region in MetadataReader().read(IMAGE).select_regions()] == ["cy"]


def test_later_embedded_names_override_the_sidecars_copies():
    write_tags([format_regions([("Grandma", LEFT_AREA)]), IMAGE])
    tag_faces(bo=RIGHT)

    write_tags([format_regions([("Aunt", LEFT_AREA), ("Cy", (0.5, 0.8, 0.1, 0.2))]), IMAGE])

    assert [r.name for r in MetadataReader().read(IMAGE).select_regions()] == ["Aunt", "Cy", "bo"]


def test_embedded_region_of_a_cropped_image_is_not_copied():
    write_tags([format_regions([("Grandma", LEFT_AREA)], size=(300, 200)), IMAGE])

    tag_faces(bo=RIGHT)

    assert get_names(read_tags(SIDECAR)[0]) == ["bo"]


@pytest.mark.parametrize("options", [[], ["-IPTC:CodedCharacterSet=UTF8"]], ids=["cp1252", "utf-8"])
def test_non_ascii_iptc_keyword_is_copied(options):
    write_tags([*options, "-IPTC:Keywords=Zürich", IMAGE])

    tag_faces(**{"Zoë, <Jr> & =": LEFT})

    assert read_tags(SIDECAR)[0]["Subject"] == ["Zürich", "Zoë, <Jr> & ="]
    assert not tag_faces(**{"Zoë, <Jr> & =": LEFT})


def test_new_sidecar_does_not_hide_embedded_names_or_keywords():
    write_tags([format_regions([("Grandma", LEFT_AREA)]), "-IPTC:Keywords=beach", IMAGE])
    original = IMAGE.read_bytes()

    tag_faces(ada=LEFT, bo=RIGHT)
    tag_faces(ada=LEFT, cy=RIGHT)

    (tags,) = read_tags(SIDECAR)
    assert get_names(tags) == ["Grandma", "cy"]
    assert tags["HierarchicalSubject"] == ["beach", "People|cy"]
    assert IMAGE.read_bytes() == original


@pytest.mark.parametrize(("sibling", "expected"), [("a.CR2", 3), ("a.png", None)])
def test_sidecar_shared_with_another_file_is_not_modified(sibling, expected):
    Path(sibling).touch()
    write_tags(["-Rating=3", "a.xmp"])
    original = Path("a.xmp").read_bytes()

    tag_faces(ada=LEFT)

    assert Path("a.xmp").read_bytes() == original
    assert read_tags(SIDECAR)[0].get("Rating") == expected


def test_object_model_writes_keywords_beside_those_of_a_face_model(facecli):
    label = "<a> & b|c"
    tag_faces(ada=LEFT)
    Path("dark.jpg").write_bytes(encode_solid_image((5, 5, 5)))
    facecli("predict", ".", "--xmp", "--model", write_color_model(Path("model.onnx")))
    write_color_model(Path("model.onnx"), labels=(label, "green", "blue"))

    facecli("predict", ".", "--xmp", "--model", "model.onnx")

    (tags,) = read_tags(SIDECAR)
    assert (get_names(tags), tags["Subject"]) == (["ada"], ["ada", label])
    assert tags["HierarchicalSubject"] == ["People|ada", "<a> & b/c"]
    assert not Path("dark.jpg.xmp").exists()


@pytest.mark.parametrize(
    "content",
    [ADOBE_SIDECAR[:300], "<html/>", f'<!DOCTYPE x [<!ENTITY a "b">]>{ADOBE_SIDECAR}'],
    ids=["truncated", "not XMP", "DOCTYPE"],
)
def test_invalid_sidecar_is_reported_and_unchanged(facecli, content):
    SIDECAR.write_text(content, "utf-8")
    Path("b.jpg").write_bytes(encode_solid_image("blue"))

    output = facecli(
        "predict", ".", "--xmp", "--model", write_color_model(Path("m.onnx")), expect=1
    )

    assert "a.jpg: sidecar not written: a.jpg.xmp: " in output.stderr
    assert SIDECAR.read_text("utf-8") == content
    assert Path("b.jpg.xmp").exists()


def test_predict_writes_a_region_for_each_named_face_only(facecli, face_model, people):
    image = people.compose_row((2, 5), (20, 2), (0, 5))
    write_image(IMAGE, image)
    status = IMAGE.stat()

    rows = facecli("predict", IMAGE, "--xmp", "--model", face_model, "--format=jsonl").rows

    (tags,) = read_tags(SIDECAR)
    assert get_names(tags) == tags["Subject"] == ["cy", "ada"]
    left, _, right, _ = rows[2]["box"]
    center = get_regions(tags)[1]["Area"]["X"] * decode_image(IMAGE).full_size[0]
    assert center == pytest.approx((left + right) / 2, abs=0.01)
    assert IMAGE.stat().st_ctime_ns == status.st_ctime_ns
