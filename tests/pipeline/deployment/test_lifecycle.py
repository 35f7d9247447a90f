"""A deployed model's lifecycle, with real DVC, MLflow and a running server."""

import json
import shutil
from pathlib import Path

import mlflow
from PIL import Image, ImageEnhance
from ruamel.yaml import YAML

from tests.support.environment import run_command
from tests.support.images import TINY_NETWORK, generate_image, save_image, write_color_dataset
from tests.support.server import start_server
from tests.support.waiting import wait_until

RECIPE = {
    "preprocess": {"size": 16, "validation": 0.3, "test": 0.3},
    "models": {"net": TINY_NETWORK},
    "export": {"target_precision": 0.9},
}


def retrain(**settings):
    params = YAML().load(Path("params.yaml"))
    params["models"]["net"].update(settings)
    YAML().dump(params, Path("params.yaml"))
    run_command("dvc", "repro", "select")


def test_evaluate_drift_and_gated_promotion(facecli, tmp_path, monkeypatch):
    write_color_dataset(Path("images"), red=50, blue=50)
    YAML().dump(RECIPE, Path("tiny.yaml"))
    run_command("facecli", "init", "colors", "--data", "images", "--recipe", "tiny.yaml")
    monkeypatch.chdir("colors")
    retrain()
    assert_evaluate_matches_metrics(facecli)
    assert_evaluate_excludes_duplicates_and_scores_foreign_labels(facecli)
    assert_drift_detects_darkening(facecli)

    with start_server(Path.cwd(), "--model=models:/colors@champion", "--poll=0.05") as server:
        for path in Path("dark").iterdir():
            server.predict(path.read_bytes())
        assert server.get_metric("facecli_drift_window_images") == 40
        assert server.get_metric("facecli_drift_detected") == 1

        write_color_dataset(Path("data"), green=50)
        retrain(epochs=1, learning_rate=1e-9)
        assert "pass --force" in facecli("models", "promote", "2", expect=2).stderr

        retrain(epochs=TINY_NETWORK["epochs"], learning_rate=TINY_NETWORK["learning_rate"])
        scores = [row["held_out"] for row in facecli("compare", "1", "3", "--json").rows]
        # Version 1 cannot predict the 15 green test images, and is correct on the other 30.
        assert [(round(s["accuracy"] * 45), s["images"]) for s in scores] == [(30, 45), (45, 45)]
        assert server.client.get("/model").json()["version"] == "1"
        assert "is now version 3" in facecli("models", "promote", "models/model.onnx").stderr

        green = min(Path("data/green").iterdir()).read_bytes()
        wait_until(lambda: server.predict(green).headers["X-Model-Version"] == "3")
        assert server.predict(green).json()["predictions"][0]["top"][0]["label"] == "green"
    assert "is now version 2" in facecli("models", "promote", "2", "--force").stderr


def assert_evaluate_matches_metrics(facecli):
    expected = json.loads(Path("metrics.json").read_text())["test"]

    (result,) = facecli("evaluate", "data", "--json", "--baseline=models:/colors/1").rows

    assert {key: result[key] for key in expected} == expected
    assert result["excluded"] == {"training_images": 70, "duplicates": 0, "unreadable": 0}
    assert (result["overlap_check"], result["baseline"]["p_value"]) == ("complete", 1)
    assert "Precision and coverage" in Path("build/evaluation.html").read_text()
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    (run,) = client.search_runs(["1"], "attributes.run_name = 'evaluation-1'")
    assert run.data.metrics["evaluation.accuracy"] == expected["accuracy"]


def assert_evaluate_excludes_duplicates_and_scores_foreign_labels(facecli):
    batch = write_color_dataset(Path("batch"), start=500, red=4, blue=4)
    manifest = map(json.loads, Path("build/dataset/manifest.jsonl").read_text().splitlines())
    trained = next(entry["path"] for entry in manifest if entry["split"] == "train")
    shutil.copy(Path("data", trained), batch / trained)
    Image.open(batch / trained).resize((96, 80)).save((batch / trained).with_name("resized.png"))
    (batch / "red/corrupt.png").write_text("not an image")
    save_image(generate_image(1, "red"), batch / "purple/looks_red.png")

    (result,) = facecli("evaluate", batch, "--json", "--min-accuracy=0.95", expect=1).rows

    assert result["excluded"] == {"training_images": 1, "duplicates": 1, "unreadable": 1}
    assert (result["images"], result["accuracy"]) == (9, round(8 / 9, 6))
    assert [(e["label"], e["predicted_label"]) for e in result["worst_errors"]] == [
        ("(unknown)", "red")
    ]


def assert_drift_detects_darkening(facecli):
    fresh = write_color_dataset(Path("fresh"), start=1000, red=20, blue=20)
    for index, path in enumerate(fresh.rglob("*.png")):
        save_image(
            ImageEnhance.Brightness(Image.open(path)).enhance(0.4), Path(f"dark/{index}.png")
        )

    assert facecli("drift", fresh).stdout.startswith("No drift in 40 images")
    (result,) = facecli("drift", "dark", "--json", expect=1).rows
    assert "embeddings" in result["drifted_signals"]
