"""Convert Keras models and TensorFlow functions to ONNX with tf2onnx."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.models.framework import keras

from pipeline.models.framework import tf  # isort: skip (it must configure TensorFlow first)
from tf2onnx import tf_loader
from tf2onnx.convert import _convert_common
from tf2onnx.handler import tf_op
from tf2onnx.utils import make_name

from pipeline.models.canonical_forms import use_canonical_forms
from pipeline.models.graphs import (
    BATCH_DIMENSION,
    MIN_LARGE_WEIGHT_SIZE,
    OPSET,
    simplify_model_file,
)
from serving.runtime.model_card import EMBEDDING, INPUT


@tf_op("Erfc")
class _ErfcHandler:
    """Converts Erfc, which exact GELU uses and ONNX lacks, to 1 - Erf."""

    @classmethod
    def version_9(cls, ctx: Any, node: Any, **_: Any) -> None:
        one = ctx.make_const(make_name("one"), np.array(1, np.float32))
        erf = ctx.make_node("Erf", [node.input[0]])
        node.type = "Sub"
        ctx.replace_inputs(node, [one.output[0], erf.output[0]])


def convert_function(
    function: Callable[..., dict[str, tf.Tensor]], *signature: tf.TensorSpec
) -> onnx.ModelProto:
    """Convert `function`. Inputs are named by `signature`, and outputs by the returned keys."""
    traced = tf.function(function, signature, autograph=False).get_concrete_function()
    # tf2onnx's `from_keras` fails on Keras 3. Its `from_function` mistakes captured tensors for
    # inputs, and runs Grappler, which reorders the arithmetic that onnxruntime would fuse.
    inputs = {
        tensor.name: spec.name for tensor, spec in zip(traced.inputs, signature, strict=False)
    }
    output_keys = sorted(traced.structured_outputs)
    outputs = {tensor.name: key for tensor, key in zip(traced.outputs, output_keys, strict=True)}
    with tf.device("/CPU:0"), _suppress_tf2onnx_logs():
        frozen = tf_loader.convert_variables_to_constants_v2(
            traced, lower_control_flow=False, aggressive_inlining=True
        )
        model, _ = _convert_common(
            frozen.graph.as_graph_def(add_shapes=True),
            name=traced.name,
            continue_on_error=True,
            opset=OPSET,
            input_names=list(inputs),
            output_names=list(outputs),
            tensors_to_rename=inputs | outputs,
        )
    return model


def convert_backbone(backbone: keras.Model) -> onnx.ModelProto:
    """Convert `backbone` to a simplified graph from INPUT to EMBEDDING.

    tf2onnx copies its graph, constants included, in every optimizer pass. So the large weights are
    traced as inputs, and become initializers after the conversion.
    """
    large_weights = {
        f"weight_{index}": weight
        for index, weight in enumerate(backbone.weights)
        if np.prod(weight.shape) >= MIN_LARGE_WEIGHT_SIZE
    }

    def embed(images: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(large_weights.values(), values, strict=True))):
            return {EMBEDDING: backbone(images)}

    weight_specs = (tf.TensorSpec(w.shape, w.dtype, name) for name, w in large_weights.items())
    with use_canonical_forms(backbone):
        image_spec = tf.TensorSpec(backbone.input_shape, tf.uint8, INPUT)
        model = convert_function(embed, image_spec, *weight_specs)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "converted.onnx")
        _save_with_external_weights(model, large_weights, path)
        return simplify_model_file(path)


def _save_with_external_weights(
    model: onnx.ModelProto, weights: Mapping[str, keras.Variable], path: Path
) -> None:
    """Replace the inputs named in `weights` with initializers, each in a file next to `path`."""
    graph = model.graph
    for tensor in [tensor for tensor in graph.input if tensor.name in weights]:
        weight = weights[tensor.name]
        weight.numpy().tofile(path.with_name(tensor.name))
        initializer = graph.initializer.add(
            name=tensor.name,
            dims=weight.shape,
            data_type=tensor.type.tensor_type.elem_type,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        initializer.external_data.add(key="location", value=tensor.name)
        graph.input.remove(tensor)
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = BATCH_DIMENSION
    onnx.save(model, path)


@contextmanager
def _suppress_tf2onnx_logs() -> Iterator[None]:
    logger = logging.getLogger("tf2onnx")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
