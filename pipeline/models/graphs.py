"""Simplify and join ONNX graphs, and count their operations, with few copies of the weights."""

import math
import tempfile
from functools import partial
from pathlib import Path

import onnx
from onnx import compose, helper

from serving.runtime.graphs import write_simplified_graph
from serving.runtime.model_card import METADATA_KEY, PROBABILITIES, SIMILARITY, ModelCard

OPSET = 18
IR_VERSION = 8
BATCH_DIMENSION = "batch"
# In elements. Smaller tensors stay in the graph, where shape inference and tf2onnx can read them.
MIN_LARGE_WEIGHT_SIZE = 1 << 16


def simplify_model_file(path: Path, batch_size: int | None = None) -> onnx.ModelProto:
    """Return the result of `write_simplified_graph`, without the added operator domains."""
    output_path = write_simplified_graph(path, {BATCH_DIMENSION: batch_size} if batch_size else {})
    model = create_model(onnx.load(output_path, load_external_data=False).graph)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def join_graphs(backbone: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    """Return one graph from images to predictions. The parts connect at the tensor EMBEDDING."""
    add_prefix = partial(
        compose.add_prefix_graph,
        rename_inputs=False,
        rename_outputs=False,
        rename_value_infos=False,
    )
    head_graph = add_prefix(head.graph, "head/")
    model = create_model(backbone.graph)
    graph = add_prefix(model.graph, "backbone/", inplace=True)
    graph.name = "facecli"
    graph.node.extend(head_graph.node)
    graph.initializer.extend(head_graph.initializer)
    del graph.output[:], graph.value_info[:]
    outputs = {output.name: output for output in head_graph.output}
    graph.output.extend([outputs[PROBABILITIES], outputs[SIMILARITY]])
    graph.value_info.extend(head_graph.input)
    for tensor in (*graph.input, *graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = BATCH_DIMENSION
    return model


def attach_card(model: onnx.ModelProto, card: ModelCard) -> None:
    helper.set_model_props(model, {METADATA_KEY: card.model_dump_json()})


def count_multiply_adds(model: onnx.ModelProto) -> int:
    """Count the multiply-adds per image in convolutions and matrix products."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "structure.onnx")
        onnx.save(_strip_large_weights(model), path)
        simplified_model = simplify_model_file(path, batch_size=1)
    graph = onnx.shape_inference.infer_shapes(simplified_model, data_prop=True).graph
    shapes = {weight.name: list(weight.dims) for weight in graph.initializer}
    for tensor in (*graph.input, *graph.value_info, *graph.output):
        dimensions = tensor.type.tensor_type.shape.dim
        shapes.setdefault(tensor.name, [dimension.dim_value or 1 for dimension in dimensions])
    count = 0
    for node in graph.node:
        if node.op_type == "Conv":
            count += math.prod(shapes[node.output[0]]) * math.prod(shapes[node.input[1]][1:])
        elif node.op_type == "MatMul":
            count += math.prod(shapes[node.output[0]]) * shapes[node.input[0]][-1]
        elif node.op_type == "Gemm":
            count += math.prod(shapes[node.input[0]]) * shapes[node.output[0]][1]
    return count


def _strip_large_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which the large weights are inputs, with shapes but no data."""
    source = model.graph
    graph = helper.make_graph(source.node, source.name, source.input, source.output)
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = BATCH_DIMENSION
    for weight in source.initializer:
        if math.prod(weight.dims) < MIN_LARGE_WEIGHT_SIZE:
            graph.initializer.append(weight)
        else:
            shape = list(weight.dims)
            graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, shape))
    return create_model(graph)


def create_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="facecli"
    )
