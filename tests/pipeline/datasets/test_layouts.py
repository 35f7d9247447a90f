import unicodedata
from pathlib import Path

import pytest

from pipeline.datasets.readers.dispatch import read_samples
from pipeline.params.preprocess import Preprocess
from serving.errors import UserError
from tests.support.dataset_formats import write_file

DATA = Path("data")


def write_and_read_samples(*names, table=None, **config):
    for name in names:
        (DATA / name).parent.mkdir(parents=True, exist_ok=True)
        (DATA / name).write_bytes(b"image")
    if table is not None:
        (DATA / "labels.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
    return {s.path: s for s in read_samples(DATA, Preprocess(**config))}


def get_labels(samples):
    return {path: sample.label for path, sample in samples.items() if not sample.problem}


@pytest.mark.parametrize(
    "expected",
    [
        {"1/a.jpg": "1", "10/a.jpg": "10", "no/a.jpg": "no", "007/2019/a.jpg": "007"},
        {"train/a.jpg": "train", "car/a.jpg": "car"},
        {"AC%2FDC/a.jpg": "AC/DC", "100%/a.jpg": "100%", "5%41/a.jpg": "5%41"},
        {"Pets/cat/a.jpg": "cat", "Pets/dog/a.jpg": "dog"},
        {"cat.12.jpg": "cat", "big_dog_3.jpg": "big_dog", "ant7.png": "ant", "cat (2).jpg": "cat"},
        {"train/cat.1.jpg": "cat", "train/dog.1.jpg": "dog"},
        {"train/cat.1.jpg": "cat", "train/dog.1.jpg": "dog", "test1/1.jpg": None},
        {"training_set/training_set/cats/a.jpg": "cats", "test_set/test_set/dogs/a.jpg": "dogs"},
        {"train/train/a.jpg": "train", "train/car/a.jpg": "car", "test/car/a.jpg": "car"},
        {"train/train/2019/a.jpg": "train", "train/car/a.jpg": "car", "val/train/a.jpg": "train"},
        {"train/train/cat/a.jpg": "cat", "train/ant/a.jpg": "ant", "test/test/cat/a.jpg": "cat"},
        {"train/train/cat.1.jpg": "cat", "train/train/dog.1.jpg": "dog", "test/test/1.jpg": None},
        {"cat/a.jpg": "cat", "dog/a.jpg": "dog", "#recycle/a.jpg": None, "@Recycle/a.jpg": None},
        {"cat/a.jpg": "cat", "dog/a.jpg": "dog", "_unknown/a.jpg": None, "_no_face/a.jpg": None},
        {"sorted/cat/a.jpg": "cat", "sorted/_unknown/a.jpg": None, "sorted/_x/a.jpg": "_x"},
        {"A/a.jpg": "A", "a/b.jpg": "a"},
        {"test/a.jpg": "test", "test/2019/a.jpg": "test", "control/a.jpg": "control"},
        {"cat/cat.1.jpg": "cat", "cat/cat.2.jpg": "cat"},
        {"cat/a.jpg": "cat", "dog/a.jpg": "dog", "stray.jpg": None},
        {"IMG_0001.JPG": None, "DSC_0002.JPG": None, "20270102_101500.jpg": None, "12.jpg": None},
    ],
)
def test_labels_are_derived_from_paths(expected):
    assert get_labels(write_and_read_samples(*expected)) == {
        path: label for path, label in expected.items() if label
    }


def test_split_directories_define_splits():
    samples = write_and_read_samples(
        "Train/cat/a.jpg", "valid/dog/a.jpg", "test/cat/a.jpg", "other/cat/a.jpg"
    )

    assert [(s.label, s.split) for s in samples.values() if not s.problem] == [
        ("cat", "train"),
        ("cat", "test"),
        ("dog", "validation"),
    ]
    assert "outside" in samples["other/cat/a.jpg"].problem


def test_unicode_normalization_forms_are_one_class():
    names = [f"{unicodedata.normalize(form, 'Zoë')}/{form}.jpg" for form in ("NFC", "NFD")]

    assert set(get_labels(write_and_read_samples(*names, "Bo/a.jpg")).values()) == {"Zoë", "Bo"}


@pytest.mark.parametrize(
    "table",
    [
        "path,label\npics/a.jpg,007\npics/b.jpg,no\n",
        "\ufeffFile Name;Class\r\npics\\a.jpg;007\r\n;\r\n\r\npics\\b.jpg;no\r\n",
        "My photos, 2027\n\nlabel\timage\n007\tpics/a.jpg\nno\t./pics/b.jpg",
        'sep=,\n"id", "label", "note"\n"a", "007", "x, y"\n"b", "no"\n',
        "path,label\nC:\\Users\\x\\pics\\A.JPG, 007 \npath,label\nb.jpg,no\nb.jpg,no\n",
    ],
)
def test_table_format_variants_give_same_labels(table):
    samples = write_and_read_samples("pics/a.jpg", "pics/b.jpg", table=table)

    assert get_labels(samples) == {"pics/a.jpg": "007", "pics/b.jpg": "no"}


def test_unusable_table_rows_report_reason():
    table = "path,label\nx/1.jpg,cat\nz/1.jpg,dog\n2.jpg,dog\nx/3.jpg,\n"

    samples = write_and_read_samples("x/1.jpg", "x/2.jpg", "y/2.jpg", "x/3.jpg", table=table)

    assert {path: sample.problem for path, sample in samples.items()} == {
        "x/1.jpg": None,
        "z/1.jpg": "labels.csv, line 3: no such file",
        "2.jpg": "labels.csv, line 4: several files have this name",
        "x/3.jpg": "labels.csv, line 5: the label is empty",
        "x/2.jpg": "not listed in labels.csv",
        "y/2.jpg": "not listed in labels.csv",
    }


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,label\na.jpg,café\n".encode("cp1252"), "save it as 'CSV UTF-8'"),
        ("a.jpg,cat\nb.jpg,dog\n", "found no header"),
        ("path,label\na.jpg,Cat\nb.jpg,cat\n", "'Cat' and 'cat'"),
        ("path,label\na.jpg,cat, black\n", "line 2: 3 cells, but the header has 2"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "close its quotes"),
        ("path,label,split\na.jpg,cat,holdout\n", "line 2: the split is 'holdout'"),
    ],
)
def test_ambiguous_table_is_rejected_with_reason(table, message):
    with pytest.raises(UserError, match=message):
        write_and_read_samples("a.jpg", "b.jpg", table=table)


def test_undecodable_table_does_not_fall_back_to_directories():
    with pytest.raises(UserError, match="not UTF-8"):
        write_and_read_samples(
            "day1/a.jpg", "day2/b.jpg", table="path,label\na.jpg,café\n".encode("utf-16")
        )


def test_table_with_source_urls_is_read_as_label_table():
    table = "file,label,url,bbox\na.jpg,Bo\xa0B,http://127.0.0.1/a,0.5\nb.jpg,Al,,\n"

    assert get_labels(write_and_read_samples("a.jpg", "b.jpg", table=table)) == {
        "a.jpg": "Bo B",
        "b.jpg": "Al",
    }


def test_configured_column_names_override_defaults():
    table = "foto,tier,label\na.jpg,Katze,1\nb.jpg,Hund,2\n"

    samples = write_and_read_samples(
        "a.jpg", "b.jpg", table=table, path_column="foto", label_column="tier"
    )

    assert get_labels(samples) == {"a.jpg": "Katze", "b.jpg": "Hund"}


def test_table_that_contradicts_directories_is_rejected():
    table = "path,label\ncat/a.jpg,dog\ndog/b.jpg,dog\n"

    with pytest.raises(UserError, match=r"differ for cat/a\.jpg: set preprocess\.layout"):
        write_and_read_samples("cat/a.jpg", "dog/b.jpg", table=table)
    assert get_labels(write_and_read_samples(layout="folders"))["cat/a.jpg"] == "cat"
    assert get_labels(write_and_read_samples(layout="table"))["cat/a.jpg"] == "dog"


def test_directories_beside_labelled_file_names_are_rejected():
    with pytest.raises(UserError, match="both class directories and labels in file names"):
        write_and_read_samples("cat.1.jpg", "cat.2.jpg", "dog.1.jpg", "old/a.jpg", "misc/b.jpg")
    assert set(get_labels(write_and_read_samples(layout="names")).values()) == {"cat", "dog"}
    assert get_labels(
        write_and_read_samples(table="path,label\nold/a.jpg,ant\n", layout="table")
    ) == {"old/a.jpg": "ant"}


@pytest.mark.parametrize(
    "names",
    [
        ("Cat/a.jpg", "cat/b.jpg", "dog/c.jpg"),
        ("train/Cat/a.jpg", "test/cat/b.jpg"),
        ("Cat/a.jpg", "dog/b.jpg", "test/cat/c.jpg"),
        ("Cat.1.jpg", "cat.2.jpg", "dog.1.jpg"),
    ],
)
def test_path_labels_that_differ_in_case_are_rejected(names):
    with pytest.raises(UserError, match="'Cat' and 'cat' differ only in case"):
        write_and_read_samples(*names)


@pytest.mark.parametrize(
    "expected",
    [
        {"cat/a.jpg": ("cat", None), "dog/a.jpg": ("dog", None), "test/cat/a.jpg": ("cat", "test")},
        {
            "cat/a.jpg": ("cat", None),
            "Val/cat/2019/a.jpg": ("cat", "validation"),
            "test/test/cat/a.jpg": ("cat", "test"),
        },
        {
            "car/a.jpg": ("car", None),
            "train/a.jpg": ("train", None),
            "test/car/a.jpg": ("car", "test"),
            "test/train/a.jpg": ("train", "test"),
        },
    ],
)
def test_split_directory_beside_class_directories_is_a_split(expected):
    samples = write_and_read_samples(*expected)

    assert {path: (s.label, s.split) for path, s in samples.items()} == expected


@pytest.mark.parametrize(
    ("header", "config"),
    [("path,label,blurry", {}), ("path,person,dog", {"label_column": "person"})],
)
def test_explicit_binary_label_column_is_accepted(header, config):
    table = f"{header}\na.jpg,1,0\nb.jpg,0,1\n"

    samples = write_and_read_samples("a.jpg", "b.jpg", table=table, **config)

    assert get_labels(samples) == {"a.jpg": "1", "b.jpg": "0"}


@pytest.mark.parametrize(
    "text", ["007 Al B\n012 Bo\n", "\ufeff7\tAl B\r\n\r\n12\tBo", '7,"Al B"\n012;Bo\n12;Bo']
)
def test_names_file_format_variants_give_same_labels(text):
    write_file(DATA / "names.txt", text)

    samples = write_and_read_samples("007/a.jpg", "012/a.jpg")

    assert get_labels(samples) == {"007/a.jpg": "Al B", "012/a.jpg": "Bo"}


def test_names_file_with_two_names_for_one_directory_is_rejected():
    write_file(DATA / "names.txt", "1 Al\n2 Bo\n1 Cy\n")

    with pytest.raises(UserError, match="line 3: directory 1 is named both 'Al' and 'Cy'"):
        write_and_read_samples("1/a.jpg", "2/a.jpg")
