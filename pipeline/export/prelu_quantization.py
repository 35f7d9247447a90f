"""Static int8 quantization for networks of Conv and PRelu blocks, such as SFace.

onnxruntime has no integer PRelu, so its quantizer converts every activation to float and back,
which takes longer than the convolutions. For slopes up to 1, `prelu(x) = max(x, slope * x)`. If
both arguments share a scale and zero point, that is a depthwise 1x1 QLinearConv and a Max on uint8.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from serving.media.decoding import Pixels
from serving.runtime.model_card import EMBEDDING, INPUT
from serving.runtime.providers import Provider

# Without VNNI, x86 kernels add pairs of products in int16, which 8-bit weights can overflow.
# Depthwise kernels widen each product first.
_MAX_WEIGHT, _MAX_DEPTHWISE_WEIGHT = 63, 127

type Floats = NDArray[np.float32]


@dataclass
class _Block:
    """A 2-D convolution whose only consumer is a per-channel PRelu."""

    conv: onnx.NodeProto
    output: str
    kernel: Floats
    bias: Floats
    slopes: Floats
    gains: Floats  # [channels, 1, 1]: the most that the PRelu amplifies a channel, at least 1


class _QuantizedTensor(NamedTuple):
    name: str
    scale: float
    zero_point: int


def quantize_prelu_network(model: onnx.ModelProto, images: Pixels) -> onnx.ModelProto:
    """Return a copy with int8 Conv and PRelu blocks and Gemm nodes. Other nodes stay in float32.

    BatchNormalization must already be folded into the convolutions. `images` calibrate the ranges.
    """
    graph = model.graph
    weights = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    blocks = _find_blocks(graph, weights)
    gemms = {node.output[0]: node for node in graph.node if _is_dense_layer(node, weights)}
    layers = [*(block.conv for block in blocks.values()), *gemms.values()]
    gains: dict[str, Floats | float] = {node.input[0]: 1 for node in layers}
    gains |= {block.conv.output[0]: block.gains for block in blocks.values()}
    builder = _GraphBuilder(_measure_ranges(model, gains, images))
    for node in graph.node:
        if block := blocks.get(node.output[0]):
            builder.add_block(block)
        elif node.output[0] in gemms:
            builder.add_dense_layer(node, *(weights[name] for name in node.input[1:]))
        else:
            builder.nodes.append(node)

    result = helper.make_model(
        helper.make_graph(
            builder.nodes,
            graph.name,
            graph.input,
            graph.output,
            [*graph.initializer, *builder.initializers],
        ),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
    )
    # This removes the float convolutions, their weights, and the unused DequantizeLinear nodes.
    return onnx.utils.Extractor(result).extract_model([INPUT], [EMBEDDING])


def _find_blocks(graph: onnx.GraphProto, weights: dict[str, Floats]) -> dict[str, _Block]:
    """Return the blocks that can be quantized, by output name, with all slopes at most 1."""
    use_counts = Counter(name for node in graph.node for name in node.input)
    convs = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "Conv"
        and use_counts[node.output[0]] == 1
        and all(name in weights for name in node.input[1:])
    }
    blocks: dict[str, _Block] = {}
    for node in graph.node:
        if node.op_type == "PRelu" and node.input[0] in convs and node.input[1] in weights:
            conv, slopes = convs[node.input[0]], weights[node.input[1]]
            kernel = weights[conv.input[1]]
            if kernel.ndim == 4 and slopes.shape[-3:] == (len(kernel), 1, 1):
                has_bias = len(conv.input) > 2
                bias = weights[conv.input[2]] if has_bias else np.zeros(len(kernel), np.float32)
                gains = np.abs(slopes).clip(min=1)
                blocks[node.output[0]] = _Block(
                    conv, node.output[0], kernel, bias, slopes.ravel(), gains
                )

    # In reverse, so that a block is rewritten only if its consumer is certain to be quantized.
    consumers: dict[str, _Block] = {}
    for block in reversed(list(blocks.values())):
        if block.slopes.max() > 1:
            if use_counts[block.output] > 1 or block.output not in consumers:
                del blocks[block.output]
                continue
            _invert_steep_slopes(block, consumers[block.output])
        consumers[block.conv.input[0]] = block
    return blocks


def _invert_steep_slopes(block: _Block, consumer: _Block) -> None:
    """Remove slopes above 1, using `prelu(x, a) = -prelu(-a * x, 1 / a)`."""
    is_steep = block.slopes > 1
    factors = np.where(is_steep, -block.slopes, 1)
    block.kernel, block.bias = block.kernel * factors[:, None, None, None], block.bias * factors
    block.slopes = block.slopes / factors**2
    # One row of input channels per group, repeated for each of the group's filters.
    signs = np.sign(factors).reshape(-1, consumer.kernel.shape[1])
    signs = signs.repeat(len(consumer.kernel) // len(signs), axis=0)
    consumer.kernel = consumer.kernel * signs[:, :, None, None]


def _is_dense_layer(node: onnx.NodeProto, weights: dict[str, Floats]) -> bool:
    """Return whether `node` computes `x @ kernel.T + bias` with constant weights."""
    if node.op_type != "Gemm" or not all(name in weights for name in node.input[1:]):
        return False
    required = {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
    attributes = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    return len(node.input) == 3 and required | {"transB": 0} | attributes == required


def _measure_ranges(
    model: onnx.ModelProto, gains: dict[str, Floats | float], images: Pixels
) -> dict[str, float]:
    """Return the per-image maximum of `abs(tensor * gain)` by tensor name, averaged over `images`.

    This clips a few outliers, which costs less accuracy than a coarser scale would.
    """
    tensor_names = list(gains)
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensor_names)
    session = Provider().open_session(probe.SerializeToString())
    magnitudes = [
        [
            np.abs(tensor * gain).max()
            for tensor, gain in zip(
                session.run(tensor_names, {INPUT: image[None]}), gains.values(), strict=True
            )
        ]
        for image in images
    ]
    return dict(zip(tensor_names, np.mean(magnitudes, axis=0).tolist(), strict=True))


def _quantize_kernel(kernel: Floats, max_weight: int) -> tuple[NDArray[np.int8], Floats]:
    """Return symmetric integer weights, and one scale per output channel."""
    rows = kernel.reshape(len(kernel), -1)
    # The lower bound keeps the bias of an all-zero filter within int32.
    scales = np.abs(rows).max(axis=1).clip(min=1e-4) / max_weight
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(kernel.shape), scales


class _GraphBuilder:
    """Collects the nodes and initializers of the quantized graph."""

    def __init__(self, ranges: dict[str, float]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._ranges = ranges
        self._quantized: dict[str, _QuantizedTensor] = {}

    def add_block(self, block: _Block) -> None:
        source = self._quantize_tensor(block.conv.input[0])
        attributes = {
            field.name: helper.get_attribute_value(field) for field in block.conv.attribute
        }
        linear = self._define_tensor(block.conv.output[0])
        self._add_conv(source, linear, block.kernel, block.bias, **attributes)
        scaled = linear._replace(name=f"{block.output}/scaled")
        slopes = block.slopes.reshape(-1, 1, 1, 1)
        self._add_conv(linear, scaled, slopes, np.zeros_like(block.bias), group=len(slopes))
        output = self._quantized[block.output] = linear._replace(name=f"{block.output}/uint8")
        self._add_node("Max", [linear.name, scaled.name], output.name)
        self._add_node("DequantizeLinear", self._get_operands(output), block.output)

    def add_dense_layer(self, node: onnx.NodeProto, kernel: Floats, bias: Floats) -> None:
        source, output = self._quantize_tensor(node.input[0]), node.output[0]
        integers, scales = _quantize_kernel(kernel, _MAX_WEIGHT)
        operands = [source.name, integers.T, np.uint8(source.zero_point)]
        self._add_node("MatMulInteger", operands, f"{output}/int32")
        self._add_node("Cast", [f"{output}/int32"], f"{output}/float", to=onnx.TensorProto.FLOAT)
        self._add_node("Mul", [f"{output}/float", scales * source.scale], f"{output}/scaled")
        self._add_node("Add", [f"{output}/scaled", bias], output)

    def _add_conv(
        self,
        source: _QuantizedTensor,
        target: _QuantizedTensor,
        kernel: Floats,
        bias: Floats,
        **attributes: Any,
    ) -> None:
        is_depthwise = kernel.shape[1] == 1 and attributes.get("group") == len(kernel) > 1
        max_weight = _MAX_DEPTHWISE_WEIGHT if is_depthwise else _MAX_WEIGHT
        integers, scales = _quantize_kernel(kernel, max_weight)
        operands = [
            *self._get_operands(source),
            *(integers, scales, np.zeros(len(kernel), np.int8)),
            *self._get_operands(target)[1:],
            np.rint(bias / (scales * source.scale)).astype(np.int32),
        ]
        self._add_node("QLinearConv", operands, target.name, **attributes)

    def _quantize_tensor(self, name: str) -> _QuantizedTensor:
        if name not in self._quantized:
            tensor = self._quantized[name] = self._define_tensor(name)
            self._add_node("QuantizeLinear", [name, *self._get_operands(tensor)[1:]], tensor.name)
        return self._quantized[name]

    def _define_tensor(self, name: str) -> _QuantizedTensor:
        limit = self._ranges[name] or 1
        return _QuantizedTensor(f"{name}/uint8", limit / 127, 128)

    def _get_operands(self, tensor: _QuantizedTensor) -> list[Any]:
        return [tensor.name, np.float32(tensor.scale), np.uint8(tensor.zero_point)]

    def _add_node(self, op_type: str, operands: list[Any], output: str, **attributes: Any) -> None:
        """Add a node whose operands are tensor names or constant arrays."""
        input_names = []
        for index, operand in enumerate(operands):
            name = operand if isinstance(operand, str) else f"{output}/operand{index}"
            if not isinstance(operand, str):
                self.initializers.append(numpy_helper.from_array(np.asarray(operand), name))
            input_names.append(name)
        self.nodes.append(helper.make_node(op_type, input_names, [output], **attributes))
