"""The page of an object project, in Chromium, with real Git and DVC."""

import hashlib
import json
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from pipeline.scaffold.project import create_project
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import run_command
from tests.support.images import generate_image, save_image, write_color_dataset
from tests.support.review import (
    enter_label,
    get_item_names,
    get_view_count,
    open_page,
    press_keys,
    start_review,
    wait_until_saved,
)

MARKUP = "<img src=x onerror=alert(1)>"
LIBRARY = {"red": (255, 0, 0), "olive": (30, 30, 0), "navy": (0, 0, 30)}
ISSUES = "path,label,suggested,score\nred/0.png,red,blue,0.99\nred/1.png,red,blue,0.9\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("review")
    for name, color in LIBRARY.items():
        for number in range(4):
            image = generate_image((name, number), (0, 0, 0)).point(lambda value: value // 20)
            image.paste(color, (0, 0, 48, 32))
            save_image(image, root / "library" / f"{name}{number}.png")
    create_project(
        root / "pets", write_color_dataset(root / "images", red=3, blue=2), "objects", []
    )
    write_color_model(root / "pets/models/model.onnx")
    (root / "pets/reports").mkdir()
    (root / "pets/reports/suspects.csv").write_text(ISSUES)
    return root / "pets"


def list_data(project):
    return sorted(path.relative_to(project / "data").parts for path in project.glob("data/*/*"))


def test_decisions_are_versioned_undone_and_never_offered_again(
    page, project, facecli, monkeypatch
):
    monkeypatch.chdir(project)
    initial_data = list_data(project)
    with start_review(project, "../library") as url:
        open_page(page, url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        first_cluster = sorted(get_item_names(page))
        assert len({name[:4] for name in first_cluster}) == 1
        press_keys(page, "m", "Enter")
        assert len(get_item_names(page)) == 8
        press_keys(page, "s")
        assert len({name[:4] for name in get_item_names(page)}) == 1
        press_keys(page, "u", "u")
        assert sorted(get_item_names(page)) == first_cluster
        press_keys(page, " ", "Shift+ArrowRight")
        split_names = get_item_names(page)[:2]
        press_keys(page, "s")
        enter_label(page, "a;b")
        expect(page.locator("#label-error")).to_contain_text("invalid label")
        press_keys(page, "Escape")
        enter_label(page, MARKUP)
        assert get_item_names(page) == split_names
        press_keys(page, "j", "x")

        press_keys(page, "2", " ")
        enter_label(page, "Blue")
        press_keys(page, "c", "4")
        assert get_item_names(page) == ["0.png", "1.png"]
        press_keys(page, "c", "x", "5")
        expect(page.locator("#title")).to_have_text(f"{MARKUP} (1 of 3)")
        press_keys(page, "j", "x")
        wait_until_saved(page)
        assert not (project / "data/blue").exists()
        press_keys(page, "u", "v")
        wait_until_saved(page)
        assert (
            page.evaluate("[...document.images].filter(x => x.complete && !x.naturalWidth)") == []
        )
        assert not run_command("git", "status", "--porcelain", cwd=project).stdout
        check_access_control(url)
        assert "already running" in facecli("review", expect=2).stderr

    data = list_data(project)
    assert set(initial_data) - set(data) == {("red", "0.png")}
    assert [sum(parts[0] == label for parts in data) for label in ("red", "blue")] == [5, 4]
    assert json.loads(run_command("dvc", "status", "--json", "data.dvc", cwd=project).stdout) == {}
    dismissals = list(map(json.loads, (project / "dismissals.jsonl").read_text().splitlines()))
    kept_hash = hashlib.sha256((project / "data/red/1.png").read_bytes()).hexdigest()
    assert {"sha256": kept_hash, "kind": "issue"} in dismissals
    for path in project.with_name("library").iterdir():
        path.rename(path.with_stem(f"{path.stem}-renamed"))
    with start_review(project, "../library") as url:
        open_page(page, url)
        assert sorted(get_item_names(page)) == sorted(f"{x[:-4]}-renamed.png" for x in split_names)
        counts = [get_view_count(page, title) for title in ("Clusters", "Predictions", "Issues")]
        assert counts == [2, 0, 0]


def test_multi_label_prediction_is_confirmed_and_corrected(page, project):
    shutil.copytree(project, "pets", ignore=shutil.ignore_patterns("dismissals.jsonl", "reports"))
    Path("pets/data/labels.csv").write_text(
        "path,label\nred/1.png,red; green\nred/2.png,blue; red\n"
    )
    Path("pets/params.yaml").write_text(
        Path("pets/params.yaml").read_text().replace("layout: auto", "layout: table")
    )
    write_color_model(Path("pets/models/model.onnx"), label_thresholds=[0.3] * 3)
    Path("library").mkdir()
    for name, color in (("cyan", (0, 200, 200)), ("yellow", (200, 200, 0))):
        Path(f"library/{name}.jpg").write_bytes(encode_solid_image(color))

    with start_review("pets", "../library") as url:
        open_page(page, f"{url}#predictions")
        expect(page.locator("#title")).to_have_text("blue; green (1 of 2)")
        press_keys(page, "c", "n")
        expect(page.locator("#label-input")).to_have_value("green; red")
        for label in ("green", "blue"):
            page.get_by_role("dialog").get_by_role("button", name=label).click()
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#title")).to_have_text("Nothing to review")

    rows = Path("pets/data/labels.csv").read_text().splitlines()
    assert sorted(row.split(",")[1] for row in rows[3:]) == ["blue; green", "blue; red"]


def check_access_control(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        state = client.get("/api/page", params={"view": "labelled"}).json()
        body, items = {"revision": state["revision"]}, f"/items/{state['generation']}"

        assert client.get(f"{items}/0/thumbnail").headers["content-type"] == "image/jpeg"
        assert client.get(f"{items}/-1/thumbnail").status_code == 404
        assert client.get(f"{items}/new.png/thumbnail").status_code == 400
        assert client.get("/items/stale/0/thumbnail").status_code == 404
        assert client.get("/api/status", headers={"Host": "example.test"}).status_code == 400
        headers = {"Origin": "http://example.test"}
        assert client.post("/api/undo", json=body, headers=headers).status_code == 403
        assert client.post("/api/undo", json={"revision": "stale"}).status_code == 409
        assert client.get("/api/status").json()["revision"] == state["revision"]


def test_review_outside_a_project_is_rejected(facecli):
    assert "not in a project" in facecli("review", Path.cwd(), expect=2).stderr
