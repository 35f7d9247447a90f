import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from serving.runtime.graphs import rewrite_prelu


def build_model(slopes):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        block (float[2, 3, 4, 4] x) => (float[2, 4, 4, 4] y) {
            features = Conv(x, kernel)
            y = PRelu(features, slopes)
        }""")
    kernel = np.random.default_rng(0).normal(size=(4, 3, 1, 1))
    for name, value in (("kernel", kernel), ("slopes", slopes)):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    return model


def run_model(model):
    inputs = {"x": np.random.default_rng(1).normal(size=(2, 3, 4, 4)).astype(np.float32)}
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)[0]


@pytest.mark.parametrize(
    ("slopes", "shape", "is_rewritten"),
    [
        ([-0.5, 0, 0.25, 1], (4, 1, 1), True),
        ([-0.5, 0, 0.25, 1.7], (1, 4, 1, 1), True),
        ([-0.5, 0, 0.25, 1.7], (4,), False),  # These slopes apply per column, not per channel.
        ([0.25], (1, 1, 1), False),
    ],
)
def test_prelu_rewrite_preserves_outputs(slopes, shape, is_rewritten):
    model = build_model(np.reshape(slopes, shape))
    expected = run_model(model)

    rewrite_prelu(model)

    assert all(node.op_type != "PRelu" for node in model.graph.node) == is_rewritten
    np.testing.assert_allclose(run_model(model), expected, atol=1e-6)
