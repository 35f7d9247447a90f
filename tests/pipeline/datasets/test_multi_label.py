import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pipeline.artifacts.dataset import ManifestEntry
from pipeline.artifacts.labels import format_labels
from pipeline.datasets.preprocessing.splits import assign_splits
from pipeline.datasets.readers.dispatch import read_samples
from pipeline.datasets.subset import select_subset
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import copy_images, inspect_data
from serving.errors import UserError
from tests.support.images import make_params, preprocess_dataset, write_color_dataset

DATA = Path("data")
EXPECTED = {"a.jpg": ("cat", "dog"), "b.jpg": ("cat",), "c.jpg": ("dog",)}


def write_table(table, names=("a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg")):
    for name in names:
        (DATA / name).parent.mkdir(parents=True, exist_ok=True)
        (DATA / name).write_text(name)
    (DATA / "labels.csv").write_text(table)


def read_usable(root=DATA, **settings):
    config = Preprocess(**settings)
    return [s for s in select_subset(read_samples(root, config), config)[0] if not s.problem]


def read_label_sets(**settings):
    return {sample.path: sample.labels for sample in read_usable(**settings)}


@pytest.mark.parametrize(
    "table",
    [
        "path,dog,cat\na.jpg,1,1\nb.jpg,0,1\nc.jpg,1,0\nd.jpg,,\nTotal,2,2\n",
        "image;dog;cat;width\na.jpg;1,0;1,0;30\nb.jpg;0,0;1,0;40\nc.jpg;1,0;0,0;1\n",
        ",path,dog,cat,split\n0,a.jpg,TRUE,x,train\n1,b.jpg,,yes,test\n2,c.jpg,✓,,val\n",
        "path,dog,cat\na.jpg,1,1\nb.jpg,-1,1\nc.jpg,1,-1\n",
        "path,label\na.jpg,dog; cat\nb.jpg,cat\nc.jpg,dog;\nd.jpg,\n",
        "path,label\na.jpg,dog|cat\nb.jpg,cat\nc.jpg,dog\n",
        'path,label\na.jpg,"dog, cat"\nb.jpg,cat\nc.jpg,dog\n',
        "image,labels\na.jpg,dog cat\nb.jpg,cat\nc.jpg,dog\n",
        "path,label\na.jpg,\"['dog', 'cat']\"\nb.jpg,['cat']\nc.jpg,['dog']\n",
        "path,label\na.jpg,dog\nb.jpg,cat\nc.jpg,dog\na.jpg,cat\na.jpg,\n",
    ],
)
def test_table_forms_give_the_same_label_sets(table):
    write_table(table)

    assert read_label_sets() == EXPECTED


@pytest.mark.parametrize(
    "table",
    [
        "path,person,dog\na.jpg,0,0\nb.jpg,1,?\nc.jpg,0,1\n",
        "path,label\na.jpg,(none)\nb.jpg,person; ?dog\nc.jpg,dog\n",
        "path,label\na.jpg,(none)\nb.jpg,person\nb.jpg,?dog\nc.jpg,dog\n",
    ],
)
def test_absent_and_undecided_labels(table):
    write_table(table)

    assert [(sample.labels, sample.ignored_labels) for sample in read_usable()] == [
        ((), ()),
        (("person",), ("dog",)),
        (("dog",), ()),
    ]


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["Lovelace, Ada", "Lovelace, Anne", "Hopper, Grace"], {}),
        (["red shirt", "red dress", "blue shirt", "blue dress"], {}),
        (["a; b", "a", "b"], {"multi_label": False}),
    ],
)
def test_single_labels_with_separators_stay_whole(labels, settings):
    rows = (f'{name}.jpg,"{label}"' for name, label in zip("abcd", labels, strict=False))
    write_table("\n".join(["path,labels", *rows]))

    assert [(s.label, s.labels) for s in read_usable(**settings)] == [(x, None) for x in labels]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "path,person,dog\na.jpg,l,1\nb.jpg,0,1\nc.jpg,1,0\n",
            "line 2: the column 'person' has 'l'",
        ),
        ("path,cat,dog\na.jpg,1,0\nb.jpg,-1,1\n", "both 0 and -1"),
        ("path,Label,label 2\na.jpg,cat,dog\n", "several label columns"),
        ("path,cat,cat\na.jpg,1,0\nb.jpg,0,1\n", "expected a unique label"),
        ("path,label\na.jpg,cat; Dog\nb.jpg,dog\n", "differ only in case"),
        ('path,label\na.jpg,cat; dog\nb.jpg,"cat, dog"\n', "use one separator"),
        ("path,label,split\na.jpg,cat,train\na.jpg,dog,test\n", "one split per image"),
        ('path,label\na.jpg,"A, x"\nb.jpg,"B, x"\nc.jpg,"A, y"\n', "may be one label or several"),
        ("path,label\na.jpg,R&amp;D\nb.jpg,sales\n", "may be one label or several"),
        ('path,label\na.jpg,"a, b"\nb.jpg,a\nc.jpg,b\nd.jpg,"x, y, z"\n', "'a, b' may be one"),
    ],
)
def test_ambiguous_table_is_rejected(table, message):
    write_table(table)

    with pytest.raises(UserError, match=message):
        read_usable()


def test_binary_columns_beside_class_directories_need_a_layout():
    write_table("path,blurry,dark\ncat/a.jpg,1,0\ndog/b.jpg,1,1\n", ["cat/a.jpg", "dog/b.jpg"])

    with pytest.raises(UserError, match=r"set preprocess\.layout"):
        read_usable()
    assert read_label_sets(layout="table")["dog/b.jpg"] == ("blurry", "dark")


def test_face_table_with_several_people_stays_single_label():
    write_table("path,label\na.jpg,Ada\na.jpg,Grace\n")
    config = make_params(preprocess={"size": 112}, faces={"enabled": True}).preprocess

    assert [s.label for s in read_samples(DATA, config) if not s.problem] == ["Ada", "Grace"]
    with pytest.raises(UserError, match="multi_label: must not be true"):
        make_params(preprocess={"size": 112, "multi_label": True}, faces={"enabled": True})


def test_imported_table_keeps_every_label():
    write_table('path,"a, b",potted plant\na.jpg,1,0\nb.jpg,0,0\nc.jpg,0,1\nd.jpg,?,0\n')
    plan = inspect_data(DATA / "labels.csv", Preprocess())

    copy_images(plan, Path("copy"))

    copied = read_usable(Path("copy"), multi_label=True)
    assert [(s.labels, s.ignored_labels) for s in copied] == [
        (s.labels, s.ignored_labels) for s in plan.samples
    ]


def test_class_filters_remove_labels_and_keep_images():
    write_table("path,label\na.jpg,cat; dog\nb.jpg,cat; ant\nc.jpg,dog\nd.jpg,bee\n")
    expected = EXPECTED | {"d.jpg": ()}

    assert read_label_sets(classes=["cat", "dog"]) == read_label_sets(min_per_class=2) == expected
    assert read_label_sets(exclude=["ant", "bee"]) == expected


def test_copy_in_two_directories_is_a_conflict_unless_multi_label_is_set():
    write_color_dataset(DATA, red=6, blue=6)
    shutil.copy(DATA / "red/0.png", DATA / "blue/copy.png")

    single = preprocess_dataset()
    assert any("two labels" in note for note in single.summary.notes)
    assert not single.is_multi_label
    assert "labels" not in Path("build/dataset/manifest.jsonl").read_text()

    multi = preprocess_dataset(make_params(preprocess={"size": 16, "multi_label": True}))
    assert not any("two labels" in note for note in multi.summary.notes)
    assert Counter(entry.label for entry in multi.entries) == {"red": 5, "blue": 6, "blue; red": 1}


def test_voc_keeps_every_image_and_ignores_difficult_objects(shared):
    root = shared / "data/VOC2007"
    lines = (root / "ImageSets/Main/car_trainval.txt").read_text().splitlines()
    flags = dict(map(str.split, lines))

    samples = read_usable(root, multi_label=True)

    assert len(samples) == len(list((root / "JPEGImages").iterdir()))
    for sample in samples:
        flag = flags[Path(sample.path).stem]
        assert ("car" in sample.labels, "car" in sample.ignored_labels) == (
            flag == "1",
            flag == "0",
        )


def create_entries(count):
    rates = {"common": 0.6, "medium": 0.2, "rare": 0.04, "rarest": 0.015}
    entries = []
    for index, draws in enumerate(np.random.default_rng(0).random((count, len(rates)))):
        labels = tuple(name for name, draw in zip(rates, draws, strict=True) if draw < rates[name])
        key = f"{index:016}"
        entries.append(
            ManifestEntry(key, format_labels(labels), key, group=key, tensor=key, labels=labels)
        )
    return entries


def test_splits_are_stratified_over_labels_and_stable():
    entries = create_entries(600)
    assign_splits(entries, Preprocess(), {})

    counts = Counter((label, e.split) for e in entries for label in e.labels or ["none"])
    for label, total in Counter(label for label, _ in counts.elements()).items():
        for split in ("validation", "test"):
            assert counts[label, split] == pytest.approx(0.15 * total, abs=1)

    previous = {entry.sha256: entry.split for entry in entries}
    assign_splits(extended := create_entries(700), Preprocess(), previous)
    assert {entry.sha256: entry.split for entry in extended[:600]} == previous
