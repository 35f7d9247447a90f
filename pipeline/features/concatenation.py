"""Several frozen backbones as one: their L2-normalized embeddings, concatenated."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from pipeline.models.graphs import BATCH_DIMENSION, create_model
from serving.common.vectors import Vectors
from serving.runtime.model_card import EMBEDDING, INPUT

_MIN_NORM = 1e-12


def concatenate_embeddings(blocks: Sequence[Vectors]) -> Vectors:
    """Compute the output of `concatenate_graphs` from each backbone's embeddings."""
    return np.hstack(
        [
            block / np.maximum(np.linalg.norm(block, axis=1, keepdims=True), _MIN_NORM)
            for block in blocks
        ]
    )


def concatenate_graphs(backbones: Iterable[onnx.ModelProto]) -> onnx.ModelProto:
    """Return one graph that feeds its images to every backbone. The arguments are modified."""
    constants = [
        numpy_helper.from_array(np.array([1], np.int64), "norm_axes"),
        numpy_helper.from_array(np.array(_MIN_NORM, np.float32), "min_norm"),
    ]
    model = create_model(helper.make_graph([], "concatenation", [], [], constants))
    graph, outputs, width = model.graph, [], 0
    for index, backbone in enumerate(backbones):
        prefix = f"{index}/"
        if not graph.input:
            graph.input.extend(backbone.graph.input)
        width += backbone.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        member = compose.add_prefix_graph(backbone.graph, prefix, inplace=True)
        embedding, norm, divisor, unit = (
            prefix + name for name in (EMBEDDING, "norm", "divisor", "unit")
        )
        graph.node.append(helper.make_node("Identity", [INPUT], [prefix + INPUT]))
        graph.node.extend(member.node)
        graph.node.append(helper.make_node("ReduceL2", [embedding, "norm_axes"], [norm]))
        graph.node.append(helper.make_node("Max", [norm, "min_norm"], [divisor]))
        graph.node.append(helper.make_node("Div", [embedding, divisor], [unit]))
        graph.initializer.extend(member.initializer)
        outputs.append(unit)
    graph.node.append(helper.make_node("Concat", outputs, [EMBEDDING], axis=1))
    graph.output.append(
        helper.make_tensor_value_info(EMBEDDING, onnx.TensorProto.FLOAT, [BATCH_DIMENSION, width])
    )
    return model
