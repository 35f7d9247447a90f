"""Conversion of third-party embedder files."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from serving.errors import UserError
from serving.faces.embedder import build_embedder_graph
from serving.faces.synthetic import generate_synthetic_faces
from serving.runtime.model_parts import compute_body_id
from serving.runtime.session import Session

KERNEL = np.random.default_rng(0).normal(size=(4, 3, 56, 56)).astype(np.float32)


def write_embedder(final_nodes, inputs="float[1, 3, 112, 112] data", ir_version=7, opset=11):
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {opset}]>
        embedder ({inputs}) => (float[1, 16] vector) {{
            maps = Conv<strides = [56, 56]>(data, kernel)
            {final_nodes}
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(KERNEL, "kernel"))
    if ir_version < 4:  # Such files, SFace among them, list their weights as inputs.
        model.graph.input.append(helper.make_tensor_value_info("kernel", 1, KERNEL.shape))
    onnx.save(model, "embedder.onnx")
    return Path("embedder.onnx")


RESHAPE = "shape = Constant<value = int64[2] {1, -1}>() vector = Reshape(maps, shape)"


@pytest.mark.parametrize(
    ("final_nodes", "options"),
    [
        ("vector = Flatten(maps)", {"ir_version": 3, "opset": 9}),
        ("vector = Flatten(maps)", {"inputs": "float[batch, 3, height, width] data"}),
        (RESHAPE, {}),
        (RESHAPE.replace("Reshape", "Reshape<allowzero = 1>"), {"ir_version": 8, "opset": 18}),
    ],
)
def test_embedder_runs_in_batches_for_each_export_style(final_nodes, options):
    crops = generate_synthetic_faces(3)

    graph = build_embedder_graph(write_embedder(final_nodes, **options))

    quarters = crops.reshape(3, 2, 56, 2, 56, 3).astype(float)
    expected = np.einsum("niyjxc,kcyx->nkij", quarters, KERNEL).reshape(3, 16)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = Session(graph.SerializeToString(), "cpu").run(crops)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("inputs", ["float[1, 3, 160, 160] data", "float[1, 112, 112, 3] data"])
def test_embedder_with_wrong_input_shape_is_rejected(inputs):
    with pytest.raises(UserError, match=re.escape("[batch, 3, 112, 112]")):
        build_embedder_graph(write_embedder("vector = Flatten(maps)", inputs))


def test_embedder_that_mixes_batch_rows_is_rejected():
    with pytest.raises(UserError, match="cannot run in batches"):
        build_embedder_graph(write_embedder("vector = Flatten<axis = 0>(maps)"))


def test_sface_body_id_matches_format_version_1(weights):
    graph = build_embedder_graph(weights.embedder).SerializeToString()

    assert compute_body_id(graph) == "f9ced8ab474d54d6d829816f"
