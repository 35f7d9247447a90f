"""Quantize a backbone to int8, with the method that suits its operators."""

import logging
import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization

from pipeline.export.prelu_quantization import quantize_prelu_network
from pipeline.models.graphs import simplify_model_file
from serving.media.decoding import Pixels
from serving.runtime.model_card import INPUT

_CONVNET_OPERATORS = ["Conv", "Add", "Clip", "Relu", "MaxPool"]
# Without VNNI, 8-bit weights overflow the x86 kernels' int16 sums, and the file may run anywhere.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: Pixels) -> None:
        self._feeds = ({INPUT: image[None]} for image in images)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def quantize_backbone(backbone: onnx.ModelProto, images: Pixels) -> onnx.ModelProto:
    """Return an int8 copy. `images` calibrate the activation ranges of a convolutional network."""
    op_types = {node.op_type for node in backbone.graph.node}
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(backbone, float_path)
        if "PRelu" in op_types:
            return quantize_prelu_network(simplify_model_file(float_path), images)
        # onnxruntime warns that the graph needs preprocessing, which conversion has already done.
        logging.disable(logging.WARNING)
        try:
            if "Softmax" in op_types:  # No static range suits a transformer's outliers.
                quantization.quantize_dynamic(float_path, int8_path, ["MatMul"], **_WEIGHT_OPTIONS)
            else:
                quantization.quantize_static(
                    float_path,
                    int8_path,
                    _CalibrationReader(images),
                    op_types_to_quantize=_CONVNET_OPERATORS,
                    activation_type=quantization.QuantType.QUInt8,
                    **_WEIGHT_OPTIONS,
                )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(int8_path)
