import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax

from pipeline.evaluation.calibration import fit_temperature
from pipeline.evaluation.metrics import compute_metrics
from pipeline.export import exporter, reference
from pipeline.export.model_summary import select_hidden_units
from pipeline.export.output_head import SimilarityScorer
from pipeline.export.parity import check_parity
from pipeline.export.thresholds import compute_unknown_threshold
from pipeline.features.folding import fold_features
from pipeline.models.framework import keras, tf
from pipeline.models.graphs import join_graphs
from pipeline.models.network import build_backbone, build_head
from serving.common.cache import Cache
from serving.common.vectors import l2_normalize
from serving.errors import UserError
from serving.predictor import Predictor
from tests.support.color_model import write_color_model
from tests.support.images import (
    TINY_NETWORK,
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
    write_color_dataset,
)
from tests.support.training import MODEL, export_model, fit_model


def test_exported_file_runs_in_plain_onnxruntime():
    write_color_dataset(Path("data"), red=30, blue=30)
    params = make_params(TINY_NETWORK | {"size": 12})
    exported = export_model(params, preprocess_dataset(params))
    paths = [save_image(generate_image(c, c), Path(f"{c}.png")) for c in ("red", "blue", "green")]

    session = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["facecli"])
    size = card["width"], card["height"]
    batch = np.stack([Image.open(path).convert("RGB").resize(size) for path in paths])
    probabilities, similarity = session.run(None, {"images": batch})

    assert [(i.type, i.shape) for i in session.get_inputs()] == [
        ("tensor(uint8)", ["batch", 16, 16, 3])
    ]
    assert [card["labels"][i] for i in probabilities.argmax(axis=1)[:2]] == ["red", "blue"]
    assert list(similarity >= card["unknown_threshold"]) == [True, True, False]
    assert [prediction.label for prediction in Predictor(MODEL).predict(paths)] == [
        "red",
        "blue",
        None,
    ]
    assert (card["format_version"], card["run_id"], card["data_hash"]) == (1, "run", "test-data")
    onnx.checker.check_model(MODEL, full_check=True)
    resize, conv, output = 12 * 16 * 48 + 12 * 48 * 36, 12 * 12 * 8 * 27, 8 * 2
    assert exported.multiply_adds == resize + conv + output + 8 * 44


def test_one_grayscale_image_per_class_exports_without_validation_metrics():
    write_color_dataset(Path("data"), red=1, green=1)
    params = make_params({"epochs": 30}, preprocess={"size": 16, "grey": True})
    dataset = preprocess_dataset(params)

    exported = export_model(params, dataset)

    assert compute_metrics(exported.validation) == {"accuracy": None, "images": 0}
    assert "Classes with no validation images: green, red." in dataset.summary.notes
    assert [prediction.label for prediction in Predictor(MODEL).predict(["data"])] == [
        "green",
        "red",
    ]


def test_numeric_class_names_remain_strings_in_predictions():
    labels = ["007", "1", "10", "2", "no"]
    for name, color in zip(labels, ("red", "green", "blue", (0, 0, 0), (255,) * 3), strict=True):
        save_image(generate_image(name, color), Path("data", name, "a.png"))
    params = make_params({"epochs": 30})

    export_model(params, preprocess_dataset(params))

    predictions = Predictor(MODEL).predict(["data"])
    assert {Path(prediction.path).parent.name: prediction.label for prediction in predictions} == {
        n: n for n in labels
    }


def test_incorrect_conversion_fails_parity_check_and_writes_no_file(monkeypatch):
    write_color_dataset(Path("data"), red=10, blue=10)
    convert_backbone = exporter.convert_backbone

    def swap_red_and_blue(backbone):
        model = convert_backbone(backbone)
        kernel = next(w for w in model.graph.initializer if list(w.dims) == [8, 3, 3, 3])
        swapped = onnx.numpy_helper.to_array(kernel)[:, ::-1]
        kernel.CopyFrom(onnx.numpy_helper.from_array(swapped, kernel.name))
        return model

    monkeypatch.setattr(exporter, "convert_backbone", swap_red_and_blue)

    with pytest.raises(UserError, match="differs from Keras"):
        export_model(make_params(), preprocess_dataset())
    assert not list(MODEL.parent.iterdir())


def test_parity_check_rejects_graph_that_mixes_batch_rows_or_fails_to_load():
    path = write_color_model(Path("model.onnx"))
    images = np.stack([generate_image(n, size=(16, 16)) for n in range(9)])
    means = images.mean(axis=(1, 2)) / 255
    expected = {"probabilities": softmax(8 * means, axis=1), "familiarity": means.max(axis=1)}
    assert check_parity(path, images, expected) < 1e-5

    model = onnx.load(path)
    model.graph.node[-1].input[0] = "mixed"
    model.graph.node.insert(3, onnx.parser.parse_node("m = ReduceMean<axes = [0]>(embedding)"))
    model.graph.node.insert(4, onnx.parser.parse_node("mixed = Max(embedding, m)"))
    onnx.save(model, path)
    with pytest.raises(UserError, match="at batch size 7"):
        check_parity(path, images, expected)

    model.graph.node[0].op_type = "Erfc"
    onnx.save(model, path)
    with pytest.raises(UserError, match="cannot load"):
        check_parity(path, images, expected)


def test_temperature_fit_recovers_generating_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 6, (5000, 5)).astype("f")
    classes = (logits / 3 + rng.gumbel(size=logits.shape)).argmax(axis=1)

    assert fit_temperature(logits, classes) == pytest.approx(3, rel=0.05)


def test_temperature_fit_limits_confidence_without_validation_errors():
    logits = np.tile(np.float32([4, 0]), (18, 1))

    temperature = fit_temperature(logits, np.zeros(18, int))

    assert softmax(logits / temperature, axis=1)[0, 0] == pytest.approx(0.95, abs=0.001)


@pytest.mark.parametrize("held_out_count", [4, 40, 400])
def test_unknown_threshold_rejects_about_unknown_rate_of_new_images(held_out_count):
    rng = np.random.default_rng(0)

    def sample_scores(count):
        return rng.beta(12, 3, count).astype("f")

    rates = [
        (sample_scores(500) < compute_unknown_threshold(sample_scores(held_out_count), 0.02)).mean()
        for _ in range(300)
    ]

    assert 0 < np.mean(rates) < 0.025


@pytest.mark.parametrize(("count", "is_leave_one_out"), [(34, True), (425, True), (75, False)])
def test_one_outlier_does_not_set_unknown_threshold(count, is_leave_one_out):
    scores = np.random.default_rng(0).beta(12, 3, count).astype("f")

    threshold = compute_unknown_threshold(
        np.append(scores, -0.5), 0.02, is_leave_one_out=is_leave_one_out
    )

    assert threshold > scores.min() - 0.05


def test_refitted_model_from_20_pets_per_class_rejects_portraits_despite_wrong_labels(shared):
    pets = shared / "data/cats_vs_dogs"
    for index in range(20):
        labels = ("dog", "cat") if index == 0 else ("cat", "dog")
        for animal, label in zip(("cat", "dog"), labels, strict=True):
            Path("data", label).mkdir(parents=True, exist_ok=True)
            shutil.copy(pets / f"{animal}.{index}.jpg", Path("data", label))
    candidate = {"backbone": "efficientnet_b0", "classifier": "logistic", "refit": True}
    params = make_params(candidate, preprocess={"size": 224})

    exported = export_model(params, preprocess_dataset(params))

    predictor = Predictor(MODEL.with_name(exported.shipped_file))
    portraits = sorted((shared / "data/lfw_strangers").rglob("*.jpg"))[:100]
    new_pets = [pets / f"{animal}.{n}.jpg" for animal in ("cat", "dog") for n in range(20, 30)]
    assert sum(prediction.label is None for prediction in predictor.predict(portraits)) >= 90
    assert sum(prediction.label is None for prediction in predictor.predict(new_pets)) <= 1


def test_similarity_score_separates_unknown_class_despite_common_offset():
    rng = np.random.default_rng(0)
    classes = np.repeat([0, 1, 2], [200, 20, 50])
    features = 5 + rng.normal(size=(3, 64))[classes] + 0.5 * rng.normal(size=(270, 64))
    features = features.astype("f")

    scorer = SimilarityScorer.from_features(features[:220:2], classes[:220:2])

    # Their uncentered cosine similarities differ by about 0.02.
    known_scores = scorer(features[1:220:2], scorer.exemplars).numpy()
    unknown_scores = scorer(features[220:], scorer.exemplars).numpy()
    assert known_scores.min() > unknown_scores.max() + 0.05


def test_leave_one_out_score_equals_exported_score_without_duplicate_exemplars():
    features = np.random.default_rng(0).normal(size=(40, 16)).astype("f")
    group_ids = [str(index // 2) for index in range(40)]
    scorer = SimilarityScorer.from_features(features, np.arange(40) % 2, group_ids)

    scores = scorer.compute_leave_one_out_scores(features, group_ids)

    assert scores[:2] == pytest.approx(scorer(features[:2], scorer.exemplars[2:]).numpy(), abs=1e-5)


def test_folded_feature_map_preserves_cosine_similarity_and_limits_file_size():
    write_color_dataset(Path("data"), red=20, blue=20)
    params = make_params({"layers": [{"conv": 40}], "epochs": 2}, preprocess={"size": 50})
    features = np.random.default_rng(1).random((10, 50 * 50 * 40), "f")

    exported = export_model(params, preprocess_dataset(params))

    folded = l2_normalize(fold_features(features))
    assert folded @ folded.T == pytest.approx(
        l2_normalize(features) @ l2_normalize(features).T, abs=0.05
    )
    assert exported.file_bytes < 2_000_000  # The 28 unfolded exemplars alone would take 11 MB.
    assert (
        Predictor(MODEL).predict_image(np.asarray(generate_image(1, "green")))[0].status
        == "unknown"
    )
    assert [
        (layer.name, layer.parameter_count) for layer in exported.layers if layer.parameter_count
    ] == [
        ("conv 3x3", 27 * 40 + 40),
        ("dense", 100_000 * 2 + 2),
    ]


def test_cached_reference_skips_backbone_build_and_still_rejects_incorrect_graph(monkeypatch):
    write_color_dataset(Path("data"), red=8, blue=8)
    params, dataset = (
        make_params({"backbone": "resnet18", "size": 32, "epochs": 3}),
        preprocess_dataset(),
    )
    fitted = fit_model(params, dataset)
    first = export_model(params, dataset, fitted)
    monkeypatch.setattr(reference, "build_backbone", None)

    second = export_model(params, dataset, fitted)
    assert (second.parity_gap, second.layers) == (first.parity_gap, first.layers)

    def swap_red_and_blue(backbone, head):
        kernel = next(w for w in backbone.graph.initializer if list(w.dims) == [64, 3, 7, 7])
        flipped = onnx.numpy_helper.to_array(kernel)[:, ::-1]
        kernel.CopyFrom(onnx.numpy_helper.from_array(flipped, kernel.name))
        return join_graphs(backbone, head)

    monkeypatch.setattr(exporter, "join_graphs", swap_red_and_blue)
    with pytest.raises(UserError, match="differs from Keras"):
        export_model(params, dataset, fitted)


@pytest.mark.parametrize(
    "network", [TINY_NETWORK, {"backbone": "resnet18", "size": 32, "epochs": 1}]
)
def test_export_runs_no_tensorflow_operation_with_tf32_enabled(network, monkeypatch):
    write_color_dataset(Path("data"), red=20, blue=20)
    params, dataset = make_params(network), preprocess_dataset()
    fitted = fit_model(params, dataset)
    tf32_states = []

    def record_tf32_state(function):
        def wrapper(*arguments, **options):
            if tf.executing_eagerly() and not isinstance(arguments[-1], keras.KerasTensor):
                tf32_states.append(tf.config.experimental.tensor_float_32_execution_enabled())
            return function(*arguments, **options)

        return wrapper

    # These are the operations that TF32 affects, in the backbone, the head and the scorer.
    for owner, name in ((keras.layers.Conv2D, "convolution_op"), (tf, "matmul")):
        monkeypatch.setattr(owner, name, record_tf32_state(getattr(owner, name)))

    export_model(params, dataset, fitted)

    assert tf.config.experimental.tensor_float_32_execution_enabled()
    assert set(tf32_states) == {False}


def test_reference_cached_by_version_0_1_is_not_reused(monkeypatch):
    write_color_dataset(Path("data"), red=8, blue=8)
    params = make_params({"backbone": "resnet18", "size": 32, "epochs": 1})
    dataset = preprocess_dataset()
    # Use a constant key, so that the stale entry would match if its cache were opened.
    monkeypatch.setattr(reference, "compute_cache_key", lambda *_: "key")
    Cache(dataset.project.get_state_directory("cache"), "originals").put("key", b"[]\n" + bytes(64))

    assert export_model(params, dataset).parity_gap < 1e-4


def test_selected_hidden_unit_has_largest_weight_toward_its_class():
    candidate = make_params({"layers": [{"dense": 3}]}).models["net"]
    backbone, head = build_backbone(candidate, (8, 10, 1)), build_head(candidate, 3, 2)
    kernel = np.arange(80 * 3, dtype="f").reshape(80, 3)
    backbone.set_weights([kernel, np.zeros(3)])
    head.set_weights([np.array([[9, 9], [0, 2], [1, 0]]), np.zeros(2)])

    first, second = select_hidden_units(backbone, head, ["a", "b"])

    assert (first.unit_index, second.unit_index) == (2, 1)
    assert (first.weights == kernel[:, 2].reshape(8, 10)).all()
