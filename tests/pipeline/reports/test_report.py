"""Run the real stages on edge-case data, then check the page in Chromium and the DVC plots."""

import csv
import json
import re
import shutil
from pathlib import Path

import mlflow
import pytest
from playwright.sync_api import expect, sync_playwright
from ruamel.yaml import YAML

from pipeline.params.writing import render_params
from pipeline.stages import run_stage
from tests.support.environment import REPOSITORY, run_command, skip_unless_required
from tests.support.images import (
    TINY_NETWORK,
    generate_image,
    make_params,
    save_image,
    write_color_dataset,
)

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = "=cmd() $5 고양이"


def run_pipeline(params):
    Path("params.yaml").write_text(render_params(params))
    Path("data.dvc").write_text("outs: [{path: data}]")
    run_stage("preprocess")
    for name in params.models:
        run_stage("train", name)
        run_stage("export", name)
    run_stage("select")
    run_stage("report")


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    for split, start, count in (("train", 0, 24), ("test", 100, 5)):
        split_directory = write_color_dataset(
            directory / "data" / split, start, red=count, blue=count
        )
        save_image(generate_image(split, "blue"), split_directory / "red/mislabeled.png")
        (split_directory / "red").rename(split_directory / MARKUP)
        (split_directory / "blue").rename(split_directory / FORMULA)
    (directory / "data/train" / MARKUP / "broken.jpg").write_text("text")
    shutil.copy(directory / "data/test" / MARKUP / "100.png", directory / "data/train" / MARKUP)
    mlp = {"layers": [{"dense": 8}], "epochs": 6, "batch_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_pipeline(make_params(models={"conv": TINY_NETWORK, "mlp": mlp}))
    return directory


@pytest.fixture(scope="module")
def runs(project):
    uri = f"sqlite:///{project / 'mlflow.db'}"
    client = mlflow.MlflowClient(uri, uri)
    logged_runs = client.search_runs([client.get_experiment_by_name("facecli").experiment_id])
    return client, {run.data.tags["candidate"]: run.info.run_id for run in logged_runs}


def test_mislabeled_images_of_all_splits_rank_first_in_label_issues(project):
    issues = read_csv_rows(project / "reports/suspects.csv")

    assert list(issues[0]) == ["path", "label", "suggested", "score"]
    assert len(issues) == 60
    assert {(row["path"], row["label"], row["suggested"]) for row in issues[:2]} == {
        (f"{split}/{MARKUP}/mislabeled.png", MARKUP, f"'{FORMULA}") for split in ("train", "test")
    }
    scores = [float(row["score"]) for row in issues]
    assert scores == sorted(scores, reverse=True)
    assert [row["kind"] for row in read_csv_rows(project / "reports/duplicates.csv")] == [
        "leak"
    ] * 2


@pytest.fixture
def page():
    """A Chromium page of phone width, which must log no error, message or dialog."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        skip_unless_required("Chromium is not on PATH")
    arguments = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        page, events = browser.new_page(viewport={"width": 360, "height": 700}), []
        for event_name in ("pageerror", "console", "dialog"):
            page.on(event_name, lambda event: events.append(event))
        yield page
    assert not events


def test_page_is_self_contained_fits_phone_and_escapes_labels(project, page, tmp_path):
    test_metrics = json.loads((project / "metrics.json").read_text())["test"]

    page.goto(Path(shutil.copy(project / "reports/index.html", tmp_path)).as_uri())

    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator(".tiles")).to_contain_text(f"{test_metrics['accuracy']:.1%}")
    rejected_count = round(test_metrics["unknown_rate"] * 11)
    expect(page.locator("#confidence")).to_contain_text(f"{rejected_count} of 11 test images")
    expect(page.locator("#errors figure").first).to_contain_text(f"{MARKUP}/mislabeled.png")
    expect(page.locator("#audit")).to_contain_text("Leak between splits")
    expect(page.locator("#data")).to_contain_text("broken.jpg")
    expect(page.locator("#networks")).to_contain_text(f"{16 * 16 * 3 * 8 + 8 + 18:,} param")
    first_class = page.locator("#classes td").first
    for label in (FORMULA, MARKUP):
        page.get_by_role("button", name="Test").click()
        expect(first_class).to_have_text(label)


def test_charts_stay_legible_and_curves_do_not_scroll_on_phone(project, page):
    page.goto((project / "reports/index.html").as_uri())

    scales = page.locator(".chart img").evaluate_all(
        "images => images.map(image => image.width / image.naturalWidth)"
    )
    overflows = page.locator(".curve .chart").evaluate_all(
        "charts => charts.map(chart => chart.scrollWidth - chart.clientWidth)"
    )
    assert min(scales) > 0.69
    assert overflows == [0, 0]


def test_class_filter_ignores_case_accents_and_separators(page):
    for label in ["Al_Gore", "José-María", *"bcdefghijkl"]:
        save_image(generate_image(label), Path("data", label, "0.png"))
    run_pipeline(make_params({"epochs": 1}, preprocess={"size": 8}))
    page.goto(Path("reports/index.html").resolve().as_uri())

    for query, expected_label in (("Al Gore", "Al_Gore"), ("jose maria ", "José-María")):
        page.get_by_label("Filter classes").fill(query)
        expect(page.locator("#classes td:first-child:visible")).to_have_text([expected_label])


def test_figures_are_logged_to_mlflow(project, runs):
    client, run_ids = runs
    winner = json.loads((project / "metrics.json").read_text())["model"]

    for name, run_id in run_ids.items():
        figure_names = {Path(file.path).stem for file in client.list_artifacts(run_id, "figures")}
        assert figure_names >= {"samples", "class_counts", "network", "validation_predictions"}
        assert ("hidden_units" in figure_names) == (name == "mlp")
        assert ("candidates_curves" in figure_names) == (name == winner)


def test_dvc_plots_match_mlflow_metric_history(project, runs):
    client, run_ids = runs
    shutil.copytree(project / "reports", "reports")
    YAML().dump({"plots": YAML().load(REPOSITORY / "dvc.yaml")["plots"]}, Path("dvc.yaml"))
    run_command("dvc", "init", "--no-scm")

    output = json.loads(
        run_command("dvc", "plots", "show", "--json", env={"DVC_NO_ANALYTICS": "1"}).stdout
    )

    assert not output.get("errors")
    points = {name: plot["content"]["data"]["values"] for name, (plot,) in output["data"].items()}
    plotted_points = {
        (int(p["epoch"]), float(p["validation"])) for p in points["reports/plots/loss/mlp.csv"]
    }
    assert plotted_points == {
        (m.step, m.value)
        for m in client.get_metric_history(run_ids["mlp"], "epoch/validation_loss")
    }
    assert len(points["reports/plots/confusion/validation.csv"]) == 8


def test_select_deletes_export_of_removed_candidate(project):
    shutil.copytree(project, Path(), dirs_exist_ok=True)
    Path("params.yaml").write_text(render_params(make_params(models={"conv": TINY_NETWORK})))

    run_stage("select")

    assert [directory.name for directory in Path("build/exported").iterdir()] == ["conv"]


@pytest.mark.parametrize("stage", ["export", "select", "report"])
def test_dvc_stage_declares_every_params_section_it_reads(stage):
    entry = YAML().load(REPOSITORY / "dvc.yaml")["stages"][stage]
    source = (REPOSITORY / f"pipeline/stages/{stage}.py").read_text()

    used_sections = set(re.findall(r"(?<![\w.])params\.(\w+)", source))

    assert used_sections <= set(entry.get("do", entry)["params"])


def test_page_reports_unmeasured_accuracy_without_held_out_images(capsys):
    write_color_dataset(Path("data"), red=1, green=1)

    run_pipeline(make_params({"epochs": 1}, preprocess={"size": 8, "grey": True}))

    html = Path("reports/index.html").read_text()
    assert "never predicts unknown" in capsys.readouterr().err
    assert "Not measured" in html
    assert "No label was scored" in html
    assert read_csv_rows(Path("reports/suspects.csv")) == []


def test_page_header_counts_only_measured_classes():
    write_color_dataset(Path("data"), red=4, green=1)

    run_pipeline(make_params({"epochs": 1}, preprocess={"size": 8, "validation": 0}))

    html = Path("reports/index.html").read_text()
    assert "1 image, 1 of 2 classes" in html
    assert "Unknown rate</dt><dd>n/a" in html
