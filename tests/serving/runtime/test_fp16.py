"""Conversion to fp16. onnxruntime's CPU provider computes in fp32, so it shows no overflow."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.onnx_model import OnnxModel

from serving.media.synthetic import generate_synthetic_images
from serving.runtime import fp16
from tests.support.color_model import write_color_model
from tests.support.reference_session import assert_matches_reference, run_reference


def parse_graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')


def convert(model):
    return onnx.load_from_string(fp16.convert_to_fp16(model.SerializeToString()))


def get_input_types(model, op_type):
    """Return the element type of the first input of each `op_type` node."""
    types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in model.graph.value_info}
    return [types[node.input[0]] for node in model.graph.node if node.op_type == op_type]


def test_backbone_is_converted_and_interface_is_unchanged(tmp_path):
    path = write_color_model(tmp_path / "model.onnx")
    images = generate_synthetic_images(20, (16, 16, 3))

    converted = convert(onnx.load(path))

    types = {weight.name: weight.data_type for weight in converted.graph.initializer}
    assert types == {"max_value": onnx.TensorProto.FLOAT16, "logit_scale": onnx.TensorProto.FLOAT}
    outputs = run_reference(converted.SerializeToString(), images)
    assert_matches_reference(outputs, path, images, atol=2e-3)


def test_mean_is_computed_in_fp32(tmp_path):
    """CUDA stores the sum before it divides, and EfficientNet-B0's first sum is about 128,000."""
    model = onnx.load(write_color_model(tmp_path / "model.onnx"))

    assert get_input_types(convert(model), "ReduceMean") == [onnx.TensorProto.FLOAT]


def test_head_normalizes_embedding_whose_square_overflows_fp16():
    """In fp16 the quotient is 0, which the check for non-finite outputs cannot detect."""
    model = parse_graph("""
        graph (uint8[batch, 1] images)
            => (float[batch, 1] probabilities, float[batch, 1] familiarity)
            <float[batch, 1] embedding> {
            floats = Cast<to = 1>(images)
            embedding = Add(floats, floats)
            probabilities = Softmax(embedding)
            square = Mul(embedding, embedding)
            norm = Sqrt(square)
            familiarity = Div(embedding, norm)
        }""")
    inputs = {"images": np.full((1, 1), 255, np.uint8)}
    converted = convert(model)
    OnnxModel(converted).topological_sort()

    familiarity = ReferenceEvaluator(converted).run(["familiarity"], inputs)[0]

    assert familiarity.tolist() == [[1]]


def test_batch_normalization_is_folded_before_weights_are_rounded():
    """Rounded to fp16 first, `bias` and `mean` are both 100, and their difference is lost."""
    model = parse_graph("""
        graph (float[batch, 1, 1, 1] images) => (float[batch, 1, 1, 1] output) <
            float[1, 1, 1, 1] kernel = {3}, float[1] bias = {100.01}, float[1] mean = {100},
            float[1] variance = {4}, float[1] scale = {1}, float[1] offset = {0}> {
            features = Conv(images, kernel, bias)
            output = BatchNormalization(features, scale, offset, mean, variance)
        }""")

    weights = [numpy_helper.to_array(weight) for weight in convert(model).graph.initializer]

    assert {weight.dtype.name for weight in weights} == {"float16"}
    assert sorted(weight.item() for weight in weights) == pytest.approx([0.005, 1.5], rel=1e-3)


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [([0.6, 0.8], [0.63, 0.84], 0.05), ([30, 40], [33, 44], 0.1), ([0.1, 0], [np.nan, 0], np.nan)],
)
def test_error_is_largest_row_error_over_all_outputs(expected, actual, error):
    exact = np.ones(2)

    result = fp16.compute_max_error(
        [exact, np.array([expected] * 2)], [exact, np.array([expected, actual])]
    )

    assert result == pytest.approx(error, nan_ok=True)
