"""Loading and rewriting of ONNX graphs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from serving.errors import UserError, format_error


def load_graph(path: Path) -> onnx.ModelProto:
    """Load a third-party ONNX file, without the declarations that block graph optimization."""
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except OSError:
        raise
    except Exception as error:  # protobuf and onnx errors share no narrower base class.
        raise UserError(f"{path}: not an ONNX file, or corrupt") from error
    graph = model.graph
    # An initializer that is also listed as an input is overridable, so it is never folded.
    initializer_names = {initializer.name for initializer in graph.initializer}
    inputs = [tensor for tensor in graph.input if tensor.name not in initializer_names]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # IR 3 requires initializers to be inputs.
    return model


def write_simplified_graph(path: Path, dimensions: dict[str, int] | None = None) -> Path:
    """Fold constants, padding and BatchNorm, and fuse LayerNorm, into standard operators.

    `dimensions` fixes named dimensions. Return the new file, which is in the directory of `path`.
    """
    output_path = path.with_name("simplified.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    options.log_severity_level = 3  # It warns of unused weights, such as a mask token.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "simplified.data"
    )
    for name, size in (dimensions or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    try:
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's error types share no narrower base class.
        reason = format_error(error)[:300]
        raise UserError(f"onnxruntime failed to load the converted graph: {reason}") from error
    return output_path


def get_dimensions(tensor: onnx.ValueInfoProto) -> list[int | None]:
    """Return the declared shape of `tensor`, with None for each dynamic dimension."""
    return [d.dim_value if d.dim_value > 0 else None for d in tensor.type.tensor_type.shape.dim]


def make_batch_dynamic(graph: onnx.GraphProto) -> None:
    """Replace the leading 1 of each Reshape target with 0, which copies the input's batch size.

    A graph exported at batch size 1 otherwise merges the rows of a larger batch without an error.
    """
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[0] in initializers:
            continue
        if target := initializers.get(node.input[1]):
            shape = numpy_helper.to_array(target).copy()
            if shape[0] == 1:
                shape[0] = 0
                target.CopyFrom(numpy_helper.from_array(shape, target.name))
            del node.attribute[:]  # With `allowzero`, 0 would mean an empty dimension.


def rewrite_prelu(model: onnx.ModelProto) -> None:
    """Replace each per-channel PRelu after a 2-D convolution with `a*x + (1-a)*relu(x)`.

    onnxruntime's CPU PRelu leaves the blocked channel layout, and takes half of SFace's time.
    Depthwise 1x1 convolutions stay in that layout, and fuse with the Relu and the Add.
    """
    graph = model.graph
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    channel_counts: dict[str, int] = {}  # of the float32 NCHW tensors
    nodes = []
    for node in graph.node:
        weight = initializers.get(node.input[1]) if len(node.input) > 1 else None
        channel_count = channel_counts.get(node.input[0]) if node.input else None
        if weight and weight.data_type == onnx.TensorProto.FLOAT:
            if node.op_type == "Conv" and len(weight.dims) == 4:
                channel_counts[node.output[0]] = weight.dims[0]
            elif node.op_type == "BatchNormalization" and channel_count:
                channel_counts[node.output[0]] = channel_count
            elif node.op_type == "PRelu" and list(weight.dims[-3:]) == [channel_count, 1, 1]:
                nodes += _expand_prelu(graph, node, numpy_helper.to_array(weight))
                continue
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _expand_prelu(
    graph: onnx.GraphProto, node: onnx.NodeProto, slopes: np.ndarray
) -> list[onnx.NodeProto]:
    source, output = node.input[0], node.output[0]
    linear, intermediate, rectified = (f"{output}/{name}" for name in ("ax", "tmp", "relu"))

    def scale_channels(source: str, factors: np.ndarray, target: str) -> onnx.NodeProto:
        kernel = numpy_helper.from_array(factors.reshape(-1, 1, 1, 1), f"{target}/kernel")
        graph.initializer.append(kernel)
        return helper.make_node("Conv", [source, kernel.name], [target], group=factors.size)

    if slopes.max() <= 1:  # A non-negative factor commutes with Relu, which then fuses.
        nodes = [
            scale_channels(source, 1 - slopes, intermediate),
            helper.make_node("Relu", [intermediate], [rectified]),
        ]
    else:
        nodes = [
            helper.make_node("Relu", [source], [intermediate]),
            scale_channels(intermediate, 1 - slopes, rectified),
        ]
    return [
        *nodes,
        scale_channels(source, slopes, linear),
        helper.make_node("Add", [linear, rectified], [output]),
    ]
