"""What `forget` selects and removes in data/, and the names that it reports."""

import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from pipeline.datasets.readers.dispatch import read_samples
from pipeline.erasure.mentions import NameMatcher, find_mentions
from pipeline.erasure.plan import create_plan
from pipeline.erasure.steps import erase_data
from pipeline.params.loading import load_params
from serving.common.project import Project
from serving.errors import UserError
from tests.support.environment import run_command
from tests.support.images import TINY_NETWORK, generate_image, save_image
from tests.support.people import write_image


def write_params(faces=None, **preprocess):
    params = {"preprocess": {"size": 112, **preprocess}, "models": {"net": TINY_NETWORK}}
    YAML().dump(params | {"faces": faces or {}}, Path("params.yaml"))


def write_images(*paths):
    for path in paths:
        save_image(generate_image(path), Path("data", path))


def forget_in_data(name):
    """Erase twice, as a rerun after a kill does. Return the remaining paths."""
    project = Project(Path.cwd())
    plan = create_plan(project, load_params(), name)
    erase_data(project, plan)
    erase_data(project, plan)
    return sorted(path.relative_to("data").as_posix() for path in Path("data").rglob("*"))


def test_directories_copies_sidecars_and_params_are_erased():
    write_images("Ada_King/1.png", "Ada/1.png", "Ada/trip/2.png", "bo/1.png", "cy/Ada.png")
    Path("data/bo/copy.png").write_bytes(Path("data/Ada/1.png").read_bytes())
    for path in ("bo/copy.png.xmp", "bo/copy.XMP", "Ada/.DS_Store", "Ada/notes.txt"):
        Path("data", path).write_text("Ada")
    Path("data/sources.csv").write_text("crop,source\ngroup_001/1.png,/photos/1.png\n")
    write_params(classes=["ada", "Ada King", "bo"])

    remaining = forget_in_data("ada")

    assert remaining == ["Ada_King", "Ada_King/1.png", "bo", "bo/1.png", "cy", "cy/Ada.png"]
    assert load_params().preprocess.classes == ("Ada King", "bo")


def test_table_loses_every_row_of_an_image_that_has_the_label():
    write_images("1.png", "2.png", "3.png", "4.png")
    rows = "1.png,1,x\n2.png,2,1\n3.png,3,y\nmissing.png,1,\n4.png,2,\n"
    Path("data/labels.csv").write_text(f"file,class,note\n{rows}")
    write_params()

    assert forget_in_data("1") == ["2.png", "3.png", "4.png", "labels.csv"]
    assert Path("data/labels.csv").read_text().split() == [
        "file,class,note",
        "2.png,2,1",
        "3.png,3,y",
        "4.png,2,",
    ]


def test_one_hot_table_loses_the_column_and_stays_multi_label():
    write_images("1.png", "2.png", "3.png", "4.png")
    rows = "1.png,1,1,0\n2.png,0,0,0\n3.png,0,1,0\n4.png,0,0,1\n"
    Path("data/labels.csv").write_text(f"path,ada,bo,cy\n{rows}")
    write_params()

    assert forget_in_data("ada") == ["2.png", "3.png", "4.png", "labels.csv"]
    assert "ada" not in Path("data/labels.csv").read_text()
    samples = read_samples(Path("data"), load_params().preprocess)
    assert [sample.labels for sample in samples] == [(), ("bo",), ("cy",)]


def test_table_row_cannot_delete_a_file_outside_data():
    write_images("1.png", "2.png", "../original.png")
    Path("data/labels.csv").write_text("path,label\n1.png,bo\n2.png,cy\n../original.png,ada\n")
    write_params()

    forget_in_data("ada")

    assert Path("original.png").exists()
    assert "ada" not in Path("data/labels.csv").read_text()


def test_group_image_is_erased_but_not_one_with_other_people(people, weights):
    rows = {"a0": [(0, 0)], "a1": [(0, 1)], "b0": [(1, 0)], "c0": [(2, 0)]}
    rows |= {"b1": [(1, 1), (0, 2)], "b2": [(1, 2), (2, 2)]}
    for name, subjects in rows.items():
        write_image(Path(f"data/{name}.jpg"), people.compose_row(*subjects))
    table = "".join(f'{name}.jpg,{name[0]}{name[0]},"0,0,150,180"\n' for name in rows)
    Path("data/labels.csv").write_text(f"path,label,box\n{table}")
    write_params({"enabled": True, **{k: str(v) for k, v in weights._asdict().items()}})

    assert forget_in_data("aa") == ["b0.jpg", "b2.jpg", "c0.jpg", "labels.csv"]
    samples = read_samples(Path("data"), load_params().preprocess)
    assert {(s.problem, s.face_box_text) for s in samples} == {(None, "0,0,150,180")}


def test_label_deleted_by_hand_is_found_in_group_images_by_the_model(people, face_model):
    shutil.copytree(face_model.parent, "models")
    write_image(Path("data/bo/group.jpg"), people.compose_row((1, 4), (0, 4)))
    write_image(Path("data/bo/pair.jpg"), people.compose_row((1, 5), (2, 5)))
    write_image(Path("data/cy/1.jpg"), people.crop_portrait(2, 4))
    write_params({"enabled": True})

    assert forget_in_data("ada") == ["bo", "bo/pair.jpg", "cy", "cy/1.jpg"]


def test_url_list_loses_its_rows_but_free_text_is_unchanged():
    write_images("Rose/1.png", "bo/1.png")
    Path("data/README.txt").write_text("The sun rose at six.\n")
    Path("data/urls.csv").write_text("label,url\nRose,http://x.test/1\nbo,http://x.test/2\n")
    write_params()

    forget_in_data("Rose")

    assert Path("data/README.txt").read_text() == "The sun rose at six.\n"
    assert Path("data/urls.csv").read_text() == "label,url\nbo,http://x.test/2\n"


def test_wrapper_directory_with_the_name_of_the_label_is_kept():
    write_images("cat/cat/1.png", "cat/dog/1.png")
    Path("data/cat/LICENSE").touch()
    write_params()

    assert forget_in_data("cat") == ["cat", "cat/LICENSE", "cat/dog", "cat/dog/1.png"]


def test_unknown_label_is_rejected_with_a_suggestion():
    write_images("ada/1.png", "bo/1.png")
    write_params()

    with pytest.raises(UserError, match="did you mean ada"):
        forget_in_data("adda")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("by ada_king_01", True), ("AdaKing", True), ("Ada Kingsley", False), ("Ada King Jr", False)],
)
def test_name_matches_whole_words_outside_longer_labels(text, expected):
    assert NameMatcher("Ada King", ["Ada_King_Jr", "Ada"]).matches(text) is expected


def test_remaining_mentions_are_reported():
    Path("out").mkdir()
    Path("out/predictions.csv").write_text("1.jpg,Zoë_Ray\n", encoding="utf-8")
    Path("out/zoë ray.jpg").touch()
    Path("other.txt").write_text("Zoë Rayner", encoding="utf-8")
    run_command("git", "init", "--quiet")
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run_command("git", *identity, "commit", "--allow-empty", "-m", "Add Zoë Ray")

    mentions = list(find_mentions(Project(Path.cwd()), NameMatcher("Zoë Ray")))

    assert mentions[:2] == ["out/predictions.csv", "out/zoë ray.jpg"]
    assert [mention[:10] for mention in mentions[2:]] == ["Git commit"]
