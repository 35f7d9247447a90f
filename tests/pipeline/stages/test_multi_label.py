"""Every stage, and then the commands, on images whose labels are their bright channels."""

import contextlib
import csv
import json
from itertools import compress, product
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest
from sklearn.metrics import average_precision_score

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord
from pipeline.deployment.held_out import check_promotion, score_on_held_out
from pipeline.evaluation.tasks import MULTI_LABEL
from pipeline.params.loading import load_params
from pipeline.params.writing import render_params
from pipeline.stages import export, report, select, train
from pipeline.sweeps.trainer import TrialTrainer
from serving.common.project import MODEL_FILE, Project
from serving.errors import UserError
from serving.predictor import Predictor
from serving.runtime.model_card import METADATA_KEY
from serving.runtime.model_reference import REFERENCE_KEY
from tests.support.checkpoints import write_transformer_checkpoint
from tests.support.images import (
    TINY_NETWORK,
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
)

LABELS = ("red", "green", "blue")
PROBE = Path("build/exported/probe/model.onnx")
REFITTED_PROBE = PROBE.with_name("refitted.onnx")
MISLABELLED_PATH = "110_0.png"  # red and green, but listed without green


def write_one_hot_data(directory, numbers):
    """Name each file after its flags, such as 101_7.png for red and blue."""
    rows = [("path", *LABELS)]
    for flags, number in product(product((0, 1), repeat=3), numbers):
        name = f"{''.join(map(str, flags))}_{number}.png"
        save_image(generate_image(name, tuple(250 * flag for flag in flags)), directory / name)
        rows.append((name, 1, 0, 0) if name == MISLABELLED_PATH else (name, *flags))
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def get_true_labels(path):
    return set(compress(LABELS, map(int, Path(path).name[:3])))


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("multi_label")):
        write_one_hot_data(Path("data"), range(14))
        write_one_hot_data(Path("new"), range(100, 104))
        backbone = write_transformer_checkpoint(Path("vit"), "vit", weight_scale=0.3)
        models = {
            "probe": {"backbone": backbone, "classifier": "logistic", "refit": True},
            "cnn": TINY_NETWORK | {"classifier": "sigmoid"},
        }
        params = make_params(models=models, export={"unknown_rate": 0})
        Path("params.yaml").write_text(render_params(params))
        preprocess_dataset(params)
        for name in models:
            train.main(params, name)
            export.main(params, name)
        select.main(params)
        report.main(params)
    return directory


@pytest.fixture(autouse=True)
def use_trained_directory(use_temporary_working_directory, trained_directory, monkeypatch):
    monkeypatch.chdir(trained_directory)


def test_metrics_reach_mlflow_without_label_names():
    metrics = json.loads(Path("metrics.json").read_text())
    uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    logged = mlflow.MlflowClient(uri, uri).get_run(metrics["run_id"]).data.metrics

    assert logged["test.mean_average_precision"] == metrics["test"]["mean_average_precision"] > 0.9
    assert "chance_warning" not in metrics
    assert "green" not in json.dumps([metrics, logged])


@pytest.mark.parametrize("name", ["probe", "cnn"])
def test_evaluate_matches_scikit_learn_on_the_model_outputs(facecli, name, tmp_path):
    predictor = Predictor(Path("build/exported", name, "model.onnx"))
    paths = sorted(Path("new").glob("*.png"))
    probabilities, _ = predictor.score(np.concatenate([predictor.load_tensors(p) for p in paths]))
    targets = [[label in get_true_labels(p) for label in predictor.card.labels] for p in paths]

    arguments = "--model", predictor.path, "--baseline", MODEL_FILE, "--page", tmp_path / "page"
    (result,) = facecli("evaluate", "new", "--json", *arguments).rows

    assert predictor.card.format_version == 2
    expected = average_precision_score(targets, probabilities)
    assert result["mean_average_precision"] == pytest.approx(expected, abs=1e-6)
    assert expected > 0.95


def test_predict_agrees_with_evaluate_and_sorts_under_each_label(facecli, tmp_path):
    rows = facecli("predict", "new", "--format=jsonl", "--sort-into", tmp_path / "sorted").rows
    (result,) = facecli("evaluate", "new", "--json").rows

    accepted = {row["path"]: set() for row in rows}
    for row in rows:
        accepted[row["path"]] |= {row["label"]} - {None}
    is_correct = [labels == get_true_labels(path) for path, labels in accepted.items()]
    assert np.mean(is_correct) == pytest.approx(result["accuracy"])
    assert result["accuracy"] > 0.8
    for label in LABELS:
        expected = {Path(path).name for path, labels in accepted.items() if label in labels}
        assert {path.name for path in (tmp_path / "sorted" / label).iterdir()} == expected


def test_evaluate_gate_and_labels_that_the_data_lacks(facecli, tmp_path):
    table = tmp_path / "swapped.csv"
    lines = Path("new/labels.csv").read_text().splitlines()[1:]
    rows = (f"{Path('new').resolve()}/{line[:-2]}" for line in lines)
    table.write_text("\n".join(["path,green,red", *rows]))

    output = facecli("evaluate", table, "--min-average-precision=0.9", expect=1)

    assert "Not scored, because no image has them: blue" in output.stderr
    assert "Mean average precision" in output.stdout


def test_audit_ranks_the_missing_label_first():
    with Path("reports/suspects.csv").open() as file:
        first = next(csv.DictReader(file))

    assert (first["path"], first["label"]) == (MISLABELLED_PATH, "red")
    assert first["suggested"] == "green; red"
    assert "Test mean average precision" in Path("reports/index.html").read_text()


def test_drift_detects_a_change_of_label_sets(facecli):
    for number in range(24):
        save_image(generate_image(number, (250, 250, 0)), Path(f"yellow/{number}.png"))

    facecli("drift", "new", "--model", REFITTED_PROBE)
    facecli("drift", "yellow", "--model", REFITTED_PROBE, expect=1)


def test_explain_names_the_requested_accepted_label(facecli, tmp_path):
    for label in ("red", "blue"):
        output = facecli(
            "explain", "new/101_100.png", "--label", label, "--output", tmp_path / "x.png"
        )

        assert f"Prediction: {label}, " in output.stderr


def copy_model(source, destination, metadata_key, update):
    """Copy a model file, with `update` applied to the JSON object under `metadata_key`."""
    model = onnx.load(source)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata[metadata_key] = json.dumps(json.loads(metadata[metadata_key]) | update)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, destination)
    return destination


def test_promotion_scores_mean_average_precision_with_and_without_a_refit():
    project = Project(Path.cwd())
    entries, predictor = Dataset(project).get_entries("test"), Predictor(PROBE)
    paths = [Path("data", entry.path) for entry in entries]
    probabilities, _ = predictor.score(np.concatenate([predictor.load_tensors(p) for p in paths]))
    targets = [[label in entry.labels for label in predictor.card.labels] for entry in entries]

    scored, refitted = score_on_held_out(project, [PROBE, REFITTED_PROBE])

    assert scored.value == pytest.approx(average_precision_score(targets, probabilities))
    assert refitted.value == pytest.approx(scored.value, abs=1e-3)
    assert scored.metric == refitted.metric == "mean_average_precision"
    assert scored.is_correct.tolist() == refitted.is_correct.tolist()


def test_promotion_uses_exact_match_for_a_refit_without_stored_probabilities(tmp_path):
    update = {"held_out_probabilities": {}}
    path = copy_model(REFITTED_PROBE, tmp_path / "model.onnx", REFERENCE_KEY, update)

    scored, refitted = score_on_held_out(Project(Path.cwd()), [PROBE, path])

    assert scored.metric == refitted.metric == "accuracy"
    assert scored.value == refitted.value > 0.7


def test_promotion_rejects_a_model_that_lacks_labels(tmp_path):
    project, update = Project(Path.cwd()), {"labels": ["black", "gray", "red"]}
    path = copy_model(PROBE, tmp_path / "model.onnx", METADATA_KEY, update)
    # Red is ranked perfectly. A missing label's average precision is its frequency.
    entries = Dataset(project).get_entries("test")
    frequencies = [np.mean([label in e.labels for e in entries]) for label in ("blue", "green")]
    expected = np.mean([1, *frequencies])

    with pytest.raises(UserError, match=f"rejected: it scores mAP {expected:.1%}"):
        check_promotion(project, path, PROBE)
    assert "It scores mAP" in check_promotion(project, PROBE, path)


def test_sweep_trial_is_scored_by_mean_average_precision():
    trainer = TrialTrainer(Dataset(Project(Path.cwd())))

    result = trainer.train_candidate(load_params().models["probe"], print, lambda *_: False)

    expected = ExportRecord.read(PROBE.parent).validation
    assert result.score.value == pytest.approx(MULTI_LABEL.compute_score(expected))


def test_sweep_trial_is_pruned_by_mean_average_precision():
    trainer = TrialTrainer(Dataset(Project(Path.cwd())))
    candidate = load_params().models["cnn"].model_copy(update={"epochs": 2, "keep": "last"})
    history, pruning_scores = [], []

    result = trainer.train_candidate(
        candidate,
        lambda _epoch, metrics: history.append(metrics),
        lambda _step, score: pruning_scores.append(score),
    )

    first, last = (metrics["validation_mean_average_precision"] for metrics in history)
    assert pruning_scores == [first] != [history[0]["validation_accuracy"]]
    assert last == pytest.approx(result.score.value)
