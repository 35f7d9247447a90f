"""Conversion of an ONNX face embedder into a graph from aligned crops to unit vectors.

The bytes of the result, tensor names included, determine the `body_id` of stored models.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

from serving.common.vectors import Vectors, l2_normalize
from serving.errors import UserError
from serving.faces.alignment import CROP_SHAPE, CROP_SIZE
from serving.media.decoding import Pixels
from serving.runtime.graphs import get_dimensions, load_graph, make_batch_dynamic
from serving.runtime.model_card import EMBEDDING, INPUT
from serving.runtime.providers import Provider
from serving.runtime.session import Session

_OPSET = 18
_IR_VERSION = 8


def build_embedder_graph(path: Path) -> onnx.ModelProto:
    """Return a graph from uint8 RGB `images` [batch, 112, 112, 3] to unit-length `embedding`."""
    model = _load_embedder(path)
    test_crops = np.random.default_rng(0).integers(0, 256, (2, *CROP_SHAPE), np.uint8)
    expected = compute_reference_embeddings(path, test_crops)
    try:
        model = compose.add_prefix(version_converter.convert_version(model, _OPSET), "embedder/")
        _convert_constants_to_initializers(model.graph)
        make_batch_dynamic(model.graph)
        _broadcast_pixel_scaling(model.graph)
        model = _wrap_graph(model.graph, expected.shape[1])
        actual = Session(model.SerializeToString(), "cpu").run(test_crops)[0]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    except Exception as error:  # Converter and onnxruntime errors share no narrower base class.
        raise UserError(
            f"{path}: this embedder cannot run in batches at opset {_OPSET}: "
            f"export it again with a dynamic batch size, at opset {_OPSET} or below"
        ) from error
    return model


def compute_reference_embeddings(path: Path, crops: Pixels) -> Vectors:
    """Return the L2-normalized outputs of the unmodified file, run one face at a time."""
    session = Provider().open_session(path.read_bytes())
    input_name = session.get_inputs()[0].name
    inputs = np.ascontiguousarray(crops.transpose(0, 3, 1, 2)[:, None], np.float32)
    return l2_normalize(np.stack([session.run(None, {input_name: x})[0].ravel() for x in inputs]))


def _load_embedder(path: Path) -> onnx.ModelProto:
    model = load_graph(path)
    inputs, outputs = model.graph.input, model.graph.output
    if len(inputs) == len(outputs) == 1:
        allowed_sizes = [(1, None), (3,), (CROP_SIZE, None), (CROP_SIZE, None)]
        shape = get_dimensions(inputs[0])
        if (
            inputs[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            and len(shape) == len(allowed_sizes)
            and all(size in sizes for size, sizes in zip(shape, allowed_sizes, strict=True))
            and all(size == 1 for size in get_dimensions(outputs[0])[2:])
        ):
            return model
    raise UserError(
        f"{path}: not a face embedder: expected one float32 input [batch, 3, {CROP_SIZE}, "
        f"{CROP_SIZE}] and one output vector per face, got inputs "
        f"{[get_dimensions(tensor) for tensor in inputs]} and {len(outputs)} output(s)"
    )


def _convert_constants_to_initializers(graph: onnx.GraphProto) -> None:
    for node in list(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            value = numpy_helper.to_array(node.attribute[0].t)
            graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
            graph.node.remove(node)


def _broadcast_pixel_scaling(graph: onnx.GraphProto) -> None:
    """Expand per-channel constants: broadcasting them takes a sixth of an int8 graph's time."""
    weights = {weight.name: weight for weight in graph.initializer}
    pixels = graph.input[0].name
    for node in graph.node:
        if node.op_type in ("Add", "Sub", "Mul", "Div") and node.input[0] == pixels:
            pixels = node.output[0]
            if node.input[1] in weights and 3 in weights[node.input[1]].dims:
                values = numpy_helper.to_array(weights[node.input[1]])
                expanded = np.broadcast_to(values, (1, 3, CROP_SIZE, CROP_SIZE))
                node.input[1] = f"{pixels}/spread"
                graph.initializer.append(numpy_helper.from_array(expanded, node.input[1]))


def _wrap_graph(graph: onnx.GraphProto, embedding_width: int) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Transpose", [INPUT], ["face_planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["face_planes"], [graph.input[0].name], to=onnx.TensorProto.FLOAT),
        *graph.node,
        helper.make_node("Flatten", [graph.output[0].name], ["face_vector"]),
        helper.make_node("LpNormalization", ["face_vector"], [EMBEDDING], axis=1, p=2),
    ]
    used_names = {name for node in nodes for name in node.input}
    output_shape: list[str | int] = ["batch", embedding_width]
    wrapped = helper.make_graph(
        nodes,
        "face_embedder",
        [helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, ["batch", *CROP_SHAPE])],
        [helper.make_tensor_value_info(EMBEDDING, onnx.TensorProto.FLOAT, output_shape)],
        [weight for weight in graph.initializer if weight.name in used_names],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(wrapped, ir_version=_IR_VERSION, opset_imports=opsets)
