"""Decisions in each layout, checked with the reader that `preprocess` uses."""

import csv
from pathlib import Path

import pytest

from pipeline.datasets.readers.dispatch import read_samples
from pipeline.params.loading import load_params
from pipeline.review.decisions import Decision, plan_changes
from pipeline.review.file_names import format_stem, parse_crop_stem
from pipeline.review.loading import load_review_data
from pipeline.review.storage import ChangeStore
from pipeline.review.views import group_items
from serving.common.items import ItemKey, ItemMap
from serving.errors import UserError
from tests.support.images import generate_image, save_image

# Each has the files, and the text of any table. The first file is a cat.
LAYOUTS = {
    "directories": (["cat/1.png", "dog/1.png"], None),
    "wrapper": (["cat/cat/1.png", "cat/dog/1.png"], None),
    "splits": (["train/cat/1.png", "train/dog/2.png", "test/cat/3.png", "test/dog/4.png"], None),
    "names": (["cat.1.png", "dog.1.png"], None),
    "table": (["a.png", "b.png"], "File;Species;Note\na;cat;kept\nb.png;dog;\n"),
    "both": (["cat/1.png", "dog/1.png"], "path,label,note\ncat/1.png,cat,kept\ndog/1.png,dog,\n"),
}


def write_data(paths, table=None):
    for path in paths:
        save_image(generate_image(path), Path("data", path))
    if table:
        Path("data/labels.csv").write_text(table)
    return save_image(generate_image("new"), Path("library/new.png"))


def read_labels():
    """Return each usable image's labels and split, by content."""
    samples = read_samples(Path("data"), load_params().preprocess)
    return {s.source.read_bytes(): (s.label_names, s.split) for s in samples if not s.problem}


def label_first_item(project, data, view, labels):
    groups = group_items(data.items, range(len(data.items)), view)
    group, ids = next(iter(groups.items()))
    ids = [i for i in ids if not (s := data.items[i].state.sample) or s.split != "test"][:1]
    decision = Decision(
        revision="", action="label", view=view, group=group, item_ids=ids, labels=labels
    )
    changes, _ = plan_changes(data, groups, decision, {"cat", "dog"})
    write_changes(project, data, changes)
    return changes


def write_changes(project, data, changes):
    for change in changes:
        change.item.state = change.after
    ChangeStore(project).write_changes(changes, data.layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_added_and_corrected_labels_are_read_back_and_undone(create_project, layout):
    paths, table = LAYOUTS[layout]
    new_image, project = write_data(paths, table), create_project()
    cat_content, original = Path("data", paths[0]).read_bytes(), read_labels()
    split = original[cat_content][1]
    data = load_review_data(project, [new_image])

    changes = label_first_item(project, data, "labelled", ["DOG"])
    changes += label_first_item(project, data, "clusters", ["Zoë Ray"])

    expected = {cat_content: (("dog",), split), new_image.read_bytes(): (("Zoë Ray",), split)}
    assert read_labels() == original | expected
    assert not any(item.is_pending for item in load_review_data(project, [new_image]).items)
    write_changes(project, data, [change.invert() for change in changes])
    assert read_labels() == original
    assert sorted(Path("data").rglob("*.png")) == sorted(Path("data", path) for path in paths)
    if table:
        assert Path("data/labels.csv").read_text().count("cat,kept") == 1


@pytest.mark.parametrize(
    "table",
    [
        'path,label\na.png,"cat; dog"\nb.png,"dog;fox"\n',
        "path,label\na.png,cat\na.png,dog\nb.png,dog\nb.png,fox\n",
        "path,cat,dog,fox\na.png,1,1,0\nb.png,0,1,1\n",
    ],
)
def test_multi_label_table_keeps_other_rows(create_project, table):
    new_image, project = write_data(["a.png", "b.png"], table), create_project()
    data = load_review_data(project, [new_image])

    label_first_item(project, data, "labelled", [])
    label_first_item(project, data, "clusters", ["owl", "Cat"])

    assert [labels for labels, _ in read_labels().values()] == [(), ("dog", "fox"), ("cat", "owl")]
    with Path("data/labels.csv").open() as file:
        assert next(csv.reader(file)) == ["path", "label"]


def test_multi_label_directories_gain_a_table(create_project):
    new_image, project = write_data(["cat/1.png", "dog/1.png"]), create_project(multi_label=True)

    label_first_item(project, load_review_data(project, [new_image]), "clusters", ["dog", "cat"])

    assert sorted(x for x, _ in read_labels().values()) == [("cat",), ("cat", "dog"), ("dog",)]


@pytest.mark.parametrize("label", ["../up", "a/b", "CON", ".hidden", "_unknown", "<b>x</b>", "50%"])
def test_label_is_never_a_path(create_project, label):
    new_image, project = write_data(["cat/1.png", "dog/1.png"]), create_project()

    label_first_item(project, load_review_data(project, [new_image]), "clusters", [label])

    assert read_labels()[new_image.read_bytes()][0] == (label,)


@pytest.mark.parametrize(
    ("layout", "label"),
    [
        ("directories", " "),
        ("directories", "x" * 101),
        ("directories", "a\0b"),
        ("directories", "#recycle"),
        ("names", "a/b"),
        ("table", "=1+1"),
        ("table", "a;b"),
    ],
)
def test_unrepresentable_label_is_rejected(create_project, layout, label):
    new_image, project = write_data(*LAYOUTS[layout]), create_project()

    with pytest.raises(UserError, match="invalid label"):
        label_first_item(project, load_review_data(project, [new_image]), "clusters", [label])


def test_directory_link_is_rejected_because_it_leads_to_originals(create_project):
    new_image, project = write_data(["cat/1.png"]), create_project()
    Path("data/dog").symlink_to(new_image.parent.resolve())

    with pytest.raises(UserError, match="dog: is a symbolic link to a directory"):
        load_review_data(project, [])


def test_source_that_changed_since_indexing_is_not_added(create_project):
    new_image, project = write_data(["cat/1.png", "dog/1.png"]), create_project()
    data = load_review_data(project, [new_image])
    save_image(generate_image("other"), new_image)

    with pytest.raises(UserError, match=r"new\.png: the file has changed"):
        label_first_item(project, data, "clusters", ["cat"])
    assert len(read_labels()) == 2


def test_crop_name_identifies_its_face_after_the_box_shifts():
    sha256 = "0f" * 32
    crops = ItemMap([(parse_crop_stem(f"Ada.7{format_stem(ItemKey(sha256, (5, 9, 85, 99)))}"), 1)])

    assert ItemKey(sha256, (8, 4, 90, 103)) in crops
    assert ItemKey(sha256, (80, 9, 160, 99)) not in crops
    assert ItemKey("1f" * 32, (5, 9, 85, 99)) not in crops
