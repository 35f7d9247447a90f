"""`min_speedup` is 0 or infinite in these tests, so that no result depends on timing."""

import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pipeline.export import int8
from pipeline.export.face_agreement import measure_face_agreement
from pipeline.export.quantization import quantize_backbone
from pipeline.params.loading import validate_params
from pipeline.scaffold.recipes import load_recipe
from serving.common.vectors import l2_normalize
from serving.predictor import Predictor
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.training import MODEL, export_model


def export_color_model(images_per_class):
    write_color_dataset(Path("data"), red=images_per_class, blue=images_per_class)
    params = make_params(preprocess={"size": 16, "validation": 0.4})
    dataset = preprocess_dataset(params)
    return export_model(params, dataset), MODEL.parent, dataset


def quantize_with_zero_kernels(backbone, images):
    corrupted = onnx.load_from_string(backbone.SerializeToString())
    for weight in corrupted.graph.initializer:
        if len(weight.dims) == 4:
            zeros = np.zeros_like(onnx.numpy_helper.to_array(weight))
            weight.CopyFrom(onnx.numpy_helper.from_array(zeros, weight.name))
    return quantize_backbone(corrupted, images)


def predict_labels(predictor, paths):
    return [prediction.label for prediction in predictor.predict(paths)]


def test_int8_replaces_model_only_if_faster_and_as_accurate(monkeypatch):
    arguments = export_color_model(50)
    float_bytes, float_predictor = MODEL.read_bytes(), Predictor(MODEL, unknown=False)

    too_slow = int8.try_int8_export(*arguments, min_speedup=math.inf)
    with monkeypatch.context() as patch:
        patch.setattr(int8, "quantize_backbone", quantize_with_zero_kernels)
        inaccurate = int8.try_int8_export(*arguments, min_speedup=0)

    assert too_slow.int8.startswith("dropped: ")
    assert "speedup on this CPU (minimum" in too_slow.int8
    assert inaccurate.int8.startswith("dropped: accuracy down")
    assert MODEL.read_bytes() == float_bytes

    kept = int8.try_int8_export(*arguments, min_speedup=0)

    int8_predictor = Predictor(MODEL, unknown=False)
    assert kept.int8.startswith("kept")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(MODEL).graph.node}
    assert kept.body_id == int8_predictor.card.body_id != float_predictor.card.body_id
    assert predict_labels(int8_predictor, ["data"]) == predict_labels(float_predictor, ["data"])


def test_int8_is_dropped_with_too_few_validation_images():
    exported = int8.try_int8_export(*export_color_model(10), min_speedup=0)

    assert exported.int8 == "dropped: 8 validation images to check it on (minimum 40)"


def test_int8_sface_is_checked_on_all_non_test_faces(shared, monkeypatch):
    people = sorted((shared / "data/lfw").iterdir())[:18]
    for index, person in enumerate(people):
        Path("data", f"p{index}").mkdir(parents=True)
        for path in sorted(person.iterdir())[:13]:
            shutil.copy(path, Path("data", f"p{index}"))
    settings = [
        f"faces.detector={shared}/models/face_detection_yunet_2023mar.onnx",
        f"faces.embedder={shared}/models/face_recognition_sface_2021dec.onnx",
        "preprocess.test=0.08",
    ]
    recipe = load_recipe("faces", settings)
    params = validate_params(recipe | {"models": {"net": recipe["models"]["embedder"]}}, "faces")
    dataset = preprocess_dataset(params)
    arguments = export_model(params, dataset), MODEL.parent, dataset
    face_count = len(dataset.get_examples("train")) + len(dataset.get_examples("validation"))

    with monkeypatch.context() as patch:
        patch.setattr(
            int8, "generate_synthetic_faces", lambda _: np.full((1, 112, 112, 3), 128, "B")
        )
        miscalibrated = int8.try_int8_export(*arguments, min_speedup=0)
    exported = int8.try_int8_export(*arguments, min_speedup=0)

    assert miscalibrated.int8.startswith("dropped: mean cosine similarity")
    assert exported.int8.startswith("kept")
    assert f"on {face_count} faces" in exported.int8
    path = MODEL.with_name(exported.shipped_file)
    assert {"Conv", "PRelu"}.isdisjoint(node.op_type for node in onnx.load(path).graph.node)
    shutil.copy("build/dataset/detector.onnx", MODEL.parent)
    for index, person in enumerate(people[:5]):
        assert f"p{index}" in predict_labels(Predictor(path), [sorted(person.iterdir())[13]])


@pytest.mark.parametrize("has_skip_connection", [False, True])
def test_prelu_quantization_matches_float_for_negative_and_steep_slopes(has_skip_connection):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        network (uint8[batch, 8, 8, 3] images) => (float[batch, 16] embedding) {{
            planes = Transpose<perm = [0, 3, 1, 2]>(images)
            pixels = Cast<to = 1>(planes)
            conv1 = Conv<pads = [1, 1, 1, 1]>(pixels, kernel1, bias)
            prelu1 = PRelu(conv1, steep_slopes)
            conv2 = Conv<pads = [1, 1, 1, 1], group = 4>(prelu1, kernel2)
            prelu2 = PRelu(conv2, steep_slopes)
            conv3 = Conv(prelu2, kernel3, bias)
            prelu3 = PRelu(conv3, slopes)
            features = Add(prelu3, {"prelu1" if has_skip_connection else "prelu3"})
            flat = Flatten(features)
            embedding = Gemm<transB = 1>(flat, dense_kernel, dense_bias)
        }}""")
    weights = {
        "kernel1": rng.normal(0, 0.002, (8, 3, 3, 3)),
        "kernel2": rng.normal(0, 0.3, (8, 2, 3, 3)),
        "kernel3": rng.normal(0, 0.3, (8, 8, 1, 1)),
        "bias": rng.normal(size=8),
        "slopes": np.linspace(-0.8, 1, 8).reshape(8, 1, 1),
        "steep_slopes": np.linspace(-0.5, 1.6, 8).reshape(8, 1, 1),
        "dense_kernel": rng.normal(0, 0.05, (16, 512)),
        "dense_bias": rng.normal(size=16),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(values.astype("f"), name) for name, values in weights.items()
    )
    images = rng.integers(0, 256, (16, 8, 8, 3), np.uint8)

    quantized = quantize_backbone(model, images)

    expected, actual = (
        onnxruntime.InferenceSession(
            graph.SerializeToString(), providers=["CPUExecutionProvider"]
        ).run(None, {"images": images})[0]
        for graph in (model, quantized)
    )
    onnx.checker.check_model(quantized, full_check=True)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05
    # A slope above 1 cannot be inverted if a second node reads its output.
    assert sum(node.op_type == "PRelu" for node in quantized.graph.node) == has_skip_connection


def test_face_agreement_counts_rejected_faces_and_new_false_accepts():
    classes = np.repeat(np.arange(4), 5)
    float_embeddings = np.eye(5, dtype="f")[classes]
    int8_embeddings = float_embeddings.copy()
    int8_embeddings[0] = l2_normalize(np.float32([1, 0, 0, 0, 3]))  # correct, below the threshold
    int8_embeddings[5] = [1, 0, 0, 0, 0]  # accepted as class 0

    agreement = measure_face_agreement(float_embeddings, int8_embeddings, classes, threshold=0.5)

    assert agreement == pytest.approx(((18 + 10**-0.5) / 20, 2 / 20, 1 / 20))
