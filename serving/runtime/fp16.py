"""Conversion of a graph to fp16, and the accuracy check that the converted graph must pass."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from serving.runtime.batching import Tensor
from serving.runtime.graphs import write_simplified_graph
from serving.runtime.model_card import PROBABILITIES
from serving.runtime.model_parts import split_model

# It bounds the change in any probability, similarity score or cosine between unit embeddings.
MAX_ERROR = 0.01
# Sums of squares overflow in fp16, and the epsilons that guard divisions underflow. CUDA's
# ReduceMean stores its sum before it divides, which overflows on a large feature map.
_FP32_OPERATORS = ["LpNormalization", "ReduceL2", "ReduceMean", "ReduceSumSquare", "Softmax"]


def convert_to_fp16(graph: bytes) -> bytes:
    """Return `graph` with an fp16 backbone, and unchanged input and output types.

    A head stays in fp32: an overflow in its L2 norms gives a wrong but finite similarity score.
    """
    model = onnx.load_from_string(graph)
    if PROBABILITIES not in (output.name for output in model.graph.output):
        return _convert_backbone(model).SerializeToString()
    backbone, head = split_model(model)
    model = _convert_backbone(backbone)
    model.graph.node.extend(head.graph.node)
    model.graph.initializer.extend(head.graph.initializer)
    del model.graph.output[:]
    model.graph.output.extend(head.graph.output)
    return model.SerializeToString()


def _convert_backbone(model: onnx.ModelProto) -> onnx.ModelProto:
    # onnxruntime would fold the rounded statistics, which doubles SFace's error.
    if any(node.op_type == "BatchNormalization" for node in model.graph.node):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "backbone.onnx")
            onnx.save(model, path)
            model = onnx.load(write_simplified_graph(path))
    # The converter names new tensors after their nodes, which need not have names.
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    # It converts `float_data` one value at a time, which takes seconds; `raw_data` is vectorized.
    for weight in model.graph.initializer:
        if weight.float_data:
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight), weight.name))
    blocked = [*DEFAULT_OP_BLOCK_LIST, *_FP32_OPERATORS]
    return convert_float_to_float16(model, keep_io_types=True, op_block_list=blocked)


def compute_max_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Return the largest L2 error of an output row, relative to its norm where that exceeds 1.

    The result is NaN or infinite if `actual` overflowed.
    """
    errors = []
    for reference, output in zip(expected, actual, strict=True):
        reference, output = (array.reshape(len(array), -1) for array in (reference, output))
        scale = np.linalg.norm(reference, axis=1).clip(min=1)
        errors.append(np.linalg.norm(output - reference, axis=1) / scale)
    return float(np.max(errors))
