"""An unlabelled library becomes a trained face model, through the page alone."""

import json
from pathlib import Path

from serving.predictor import Predictor
from tests.support.environment import run_command
from tests.support.people import write_image
from tests.support.review import (
    enter_label,
    get_item_names,
    get_view_count,
    open_page,
    press_keys,
    start_review,
    wait_until_saved,
)
from tests.support.waiting import TIMEOUT_SECONDS

PERSON_COUNT, IMAGE_COUNT = 10, 5
STRANGER = 50
STAGE_COUNT = 5


def read_library():
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("library").iterdir()
    }


def get_people(page):
    """The test's oracle for what a user sees: each file's name begins with its person."""
    return [int(name.split("-")[0]) for name in get_item_names(page)]


def retrain_model(page):
    press_keys(page, "r")
    wait_until_saved(page, STAGE_COUNT * TIMEOUT_SECONDS)


def predict_label(image):
    return Predictor(Path("family/models/model.onnx")).predict_image(image)[0].label


def test_library_becomes_model_and_correction_survives_retraining(page, people, weights):
    for person in range(PERSON_COUNT):
        for index in range(IMAGE_COUNT):
            write_image(Path(f"library/{person}-{index}.jpg"), people.crop_portrait(person, index))
    write_image(Path(f"library/{STRANGER}-0.jpg"), people.crop_portrait(STRANGER, 0))
    originals = read_library()
    settings = [f"--set=faces.{key}={path}" for key, path in weights._asdict().items()]
    run_command("facecli", "init", "family", "--recipe=faces", *settings)
    page.set_viewport_size({"width": 1280, "height": 800})

    with start_review("family", "../library") as url:
        open_page(page, url)
        for _ in range(PERSON_COUNT):
            (person,) = set(get_people(page))
            enter_label(page, f"Person {person}")
        assert STRANGER in get_people(page)  # The unclustered faces also include a bystander.
        press_keys(page, "a", "x")
        retrain_model(page)
        assert get_view_count(page, "Labelled") == PERSON_COUNT * IMAGE_COUNT

    assert read_library() == originals
    unseen = [
        write_image(Path(f"new/{person}-9.jpg"), people.crop_portrait(person, 9))
        for person in range(PERSON_COUNT)
    ]
    assert list(map(predict_label, unseen)) == [f"Person {n}" for n in range(PERSON_COUNT)]

    with start_review("family", "../library", "../new") as url:
        open_page(page, url)
        assert get_view_count(page, "Clusters") == 0  # The dismissed face has not returned.
        assert get_view_count(page, "Predictions") == PERSON_COUNT
        press_keys(page, "2")
        assert get_people(page) == [0]
        enter_label(page, "Twin")  # It contradicts the model, which has five images of person 0.
        press_keys(page, "c")
        retrain_model(page)
        assert get_view_count(page, "Predictions") == PERSON_COUNT - 2
        press_keys(page, "5")
        assert page.locator(".group", has_text="Twin").locator(".count").text_content() == "1"

    assert list(map(predict_label, unseen[:2])) == ["Twin", "Person 1"]
    assert json.loads(run_command("dvc", "status", "--json", cwd="family").stdout) == {}
    assert not run_command("git", "status", "--porcelain", cwd="family").stdout
    assert "Person" not in run_command("git", "log", "--patch", cwd="family").stdout
