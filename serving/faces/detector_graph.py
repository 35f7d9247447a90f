"""Conversion of a YuNet file into a graph that takes uint8 RGB batches of any size."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from serving.errors import UserError
from serving.faces.yunet import STRIDES
from serving.runtime.graphs import load_graph, make_batch_dynamic

_OUTPUTS = {
    kind: [f"{kind}_{stride}" for stride in STRIDES] for kind in ("cls", "obj", "bbox", "kps")
}


def build_detector_graph(path: Path) -> bytes:
    """Return a graph whose outputs are concatenated over the strides.

    The input's sides must be multiples of 32. The graph converts the pixels and joins the outputs
    several times faster than NumPy, and without holding the GIL.
    """
    model = load_graph(path)
    graph = model.graph
    if missing := set().union(*_OUTPUTS.values()) - {tensor.name for tensor in graph.output}:
        raise UserError(
            f"{path}: not a YuNet face detector (2023 release or later): "
            f"it has no output {min(missing)}"
        )
    make_batch_dynamic(graph)
    nodes = [
        helper.make_node("Transpose", ["rgb_pixels"], ["rgb_planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Gather", ["rgb_planes", "bgr_order"], ["bgr_planes"], axis=1),
        helper.make_node("Cast", ["bgr_planes"], [graph.input[0].name], to=onnx.TensorProto.FLOAT),
        *graph.node,
        *(helper.make_node("Concat", parts, [kind], axis=1) for kind, parts in _OUTPUTS.items()),
    ]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "bgr_order"))
    graph.input.append(
        helper.make_tensor_value_info("rgb_pixels", onnx.TensorProto.UINT8, [None, None, None, 3])
    )
    graph.output.extend(helper.make_empty_tensor_value_info(kind) for kind in _OUTPUTS)
    return model.SerializeToString()
