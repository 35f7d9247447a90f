import gzip
import shutil
import zipfile
from pathlib import Path

import pytest

from pipeline.datasets.readers.archives import extract_archive
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import copy_images, inspect_data
from serving.errors import UserError
from tests.support.dataset_formats import encode_tar, encode_zip, write_cifar_directory, write_file
from tests.support.images import preprocess_dataset, write_color_dataset

DATA, OUTPUT_DIRECTORY = Path("data"), Path("deep/out")
MAX_BYTES = 1 << 20


def read_labels(data):
    samples = inspect_data(data, Preprocess()).samples
    return {s.path: (s.label, s.split) for s in samples if not s.problem}


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_yields_same_entries_as_directory(archive_format):
    write_color_dataset(Path("loose/pets"), red=4, blue=4)
    DATA.mkdir()
    shutil.make_archive("data/pets", archive_format, "loose")

    assert preprocess_dataset().entries == preprocess_dataset(data=Path("loose")).entries
    assert list(Path("build").iterdir()) == [Path("build/dataset")]


def test_init_extracts_archive_into_project():
    write_cifar_directory(Path("loose/cifar-10-batches-py"), "10")
    archive = Path(shutil.make_archive("cifar-10-python", "gztar", "loose"))

    copy_images(inspect_data(archive, Preprocess()), DATA)

    assert len(list(DATA.glob("cifar-10-batches-py/*"))) == 7
    assert len(preprocess_dataset().get_entries("test")) == 6


def test_nested_kaggle_archives_are_extracted():
    inner = {
        "train.zip": encode_zip({"train/cat.0.jpg": b"1", "train/dog.0.jpg": b"2"}),
        "test1.zip": encode_zip({"test1/1.jpg": b"3", "test1/2.jpg": b"4"}),
        "sampleSubmission.csv": b"id,label\n1,0\n2,0\n",
    }

    labels_by_path = read_labels(write_file(Path("dogs-vs-cats.zip"), encode_zip(inner)))

    assert sorted(labels_by_path.values()) == [("cat", "train"), ("dog", "train")]


def test_multipart_archives_are_merged_and_conflicts_rejected():
    write_file(
        DATA / "pets-001.zip", encode_zip({"Pets/cat/1.jpg": b"1", "__MACOSX/Pets/1.jpg": b"0"})
    )
    write_file(
        DATA / "pets-002.zip", encode_zip({"Pets\\cat\\2.jpg": b"2", "Pets/dog/3.jpg": b"3"})
    )
    assert [label for label, _ in read_labels(DATA).values()] == ["cat", "cat", "dog"]

    write_file(DATA / "labels.csv", "file,label\n1.jpg,young\n2.jpg,old\n")
    assert [label for label, _ in read_labels(DATA).values()] == ["young", "old"]

    write_file(DATA / "pets-003.zip", encode_zip({"Pets/cat/1.jpg": b"other"}))
    with pytest.raises(UserError, match=r"different file named 1\.jpg"):
        read_labels(DATA)


def test_archive_names_become_classes_unless_already_extracted():
    for label in ("cat", "dog"):
        write_file(DATA / f"{label}.zip", encode_zip({"1.jpg": label}))
    assert list(read_labels(DATA)) == ["cat/1.jpg", "dog/1.jpg"]

    write_color_dataset(DATA, red=1, blue=1)
    assert list(read_labels(DATA)) == ["blue/0.png", "red/0.png"]


def test_table_in_archive_wrapper_directory_is_read():
    files = {"p/labels.csv": "file,label\na.jpg,x\nb.jpg,y\n", "p/a.jpg": "1", "p/b.jpg": "2"}

    assert read_labels(write_file(Path("p.zip"), encode_zip(files))) == {
        "p/a.jpg": ("x", None),
        "p/b.jpg": ("y", None),
    }


def test_utf8_member_name_without_flag_is_decoded():
    content = encode_zip({"ZoXX/1.jpg": b"1"}).replace(b"ZoXX", "Zoë".encode())

    extract_archive(write_file(Path("a.zip"), content), OUTPUT_DIRECTORY, MAX_BYTES)

    assert list(OUTPUT_DIRECTORY.iterdir()) == [OUTPUT_DIRECTORY / "Zoë"]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{here}/x", "..\\x", "C:/x"])
@pytest.mark.parametrize(("suffix", "encode_archive"), [("zip", encode_zip), ("tar", encode_tar)])
def test_member_outside_extraction_directory_is_rejected(tmp_path, name, suffix, encode_archive):
    archive = write_file(Path(f"a.{suffix}"), encode_archive({name.format(here=tmp_path): b"1"}))

    with pytest.raises(UserError, match="is outside the extraction directory"):
        extract_archive(archive, OUTPUT_DIRECTORY, MAX_BYTES)
    assert not list(tmp_path.rglob("x"))


def test_symbolic_links_are_not_created(tmp_path):
    extract_archive(
        write_file(Path("a.tar"), encode_tar({"up": str(tmp_path), "up/x": b"1"})),
        OUTPUT_DIRECTORY,
        MAX_BYTES,
    )

    assert list(tmp_path.rglob("x")) == [tmp_path / OUTPUT_DIRECTORY / "up/x"]


def test_size_and_member_count_limits_are_enforced():
    zeros = {"a": bytes(MAX_BYTES // 2), "b": bytes(MAX_BYTES)}
    for name, content in (
        ("a.zip", encode_zip(zeros)),
        ("a.tgz", gzip.compress(encode_tar(zeros))),
    ):
        with pytest.raises(UserError, match="exceeds the limit of 1,048,576 bytes"):
            extract_archive(write_file(Path(name), content), OUTPUT_DIRECTORY, MAX_BYTES)
    assert not (OUTPUT_DIRECTORY / "b").exists()

    for name in ("a.zip", "a.tgz"):
        with pytest.raises(UserError, match="member count 2 exceeds the limit of 1"):
            extract_archive(Path(name), OUTPUT_DIRECTORY, 9 * MAX_BYTES, max_files=1)


def test_unsupported_zip_compression_is_rejected():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", b"1")

    with pytest.raises(UserError, match="compression method 12 is not supported"):
        extract_archive(Path("a.zip"), OUTPUT_DIRECTORY, MAX_BYTES)


MEMBERS = {"a": b"1" * 512, "b": b"2" * 512}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in a file.tar", encode_tar(MEMBERS)[:700]),
        ("between files.tar", encode_tar(MEMBERS)[:1024]),
        ("in a header.tar", encode_tar(MEMBERS)[:1100]),
        ("bad header.tar", encode_tar(MEMBERS)[:1024] + b"?" + encode_tar(MEMBERS)[1025:]),
        ("huge header.tar", encode_tar({"n" * 3 * MAX_BYTES: b"1"})),
        ("checksum.tgz", gzip.compress(encode_tar(MEMBERS), mtime=0)[:-8] + bytes(8)),
        ("page.tar.gz", b"<html>Not labels_by_path</html>"),
        ("truncated.zip", encode_zip(MEMBERS)[:-30]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_archive_is_rejected(name, content):
    with pytest.raises(UserError, match=f"^{name}: cannot extract the"):
        extract_archive(write_file(Path(name), content), OUTPUT_DIRECTORY, 9 * MAX_BYTES)


def test_error_in_extracted_file_names_archive():
    write_cifar_directory(Path("loose/cifar"), "10-binary")
    write_file(Path("loose/cifar/test_batch.bin"), b"short")
    DATA.mkdir()
    shutil.make_archive("data/c", "gztar", "loose")

    with pytest.raises(UserError, match=r"^data/c\.tar\.gz/cifar/test_batch\.bin: has 5 bytes"):
        preprocess_dataset()
