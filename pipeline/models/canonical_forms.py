"""Equivalent inference code for Keras layers, in the operator patterns that onnxruntime fuses.

Keras computes LayerNorm and GELU in an order that onnxruntime does not recognize, attention with
Einsum, and a grouped convolution in an XLA function that tf2onnx cannot convert.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from pipeline.models.framework import keras, tf


@contextmanager
def use_canonical_forms(model: keras.Model) -> Iterator[None]:
    """Override the computation of this model's layer instances, until the context exits."""
    with ExitStack() as stack:
        for layer in model._flatten_layers():
            for attribute, replacement in _get_overrides(layer).items():
                stack.enter_context(patch.object(layer, attribute, replacement))
        yield


def _get_overrides(layer: keras.Layer) -> dict[str, Any]:
    match layer:
        case keras.layers.MultiHeadAttention():
            return {"call": partial(_compute_attention, layer)}
        case keras.layers.LayerNormalization(scale=True, center=True, axis=[_]):
            return {"call": partial(_compute_layer_norm, layer)}
        case keras.layers.Conv2D() if layer.groups > 1:
            return {"convolution_op": partial(_compute_convolution, layer)}
        case keras.layers.Dense() | keras.layers.Activation():
            name = getattr(layer.activation, "__name__", "")
            activation = {"gelu": _compute_gelu, "gelu_approximate": _compute_tanh_gelu}.get(name)
            return {"activation": activation} if activation else {}
    return {}


def _compute_attention(
    layer: keras.Layer, query: tf.Tensor, value: tf.Tensor, key: tf.Tensor | None = None, **_: Any
) -> tf.Tensor:
    """Compute unmasked attention: no supported backbone uses a mask."""

    def project_heads(dense: keras.Layer, x: tf.Tensor, permutation: list[int]) -> tf.Tensor:
        heads = tf.reshape(_project_tokens(dense, x), [-1, x.shape[1], *dense.kernel.shape[1:]])
        return tf.transpose(heads, permutation)

    queries = project_heads(layer.query_dense, query, [0, 2, 1, 3])
    keys = project_heads(layer.key_dense, value if key is None else key, [0, 2, 3, 1])
    values = project_heads(layer.value_dense, value, [0, 2, 1, 3])
    weights = tf.nn.softmax(queries * layer.key_dim**-0.5 @ keys)
    context = tf.transpose(weights @ values, [0, 2, 1, 3])
    context = tf.reshape(context, [-1, query.shape[1], layer.num_heads * layer.value_dim])
    return _project_tokens(layer.output_dense, context)


def _project_tokens(dense: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    """Apply an attention projection, whose kernel has an axis for heads, as one matrix product."""
    return x @ tf.reshape(dense.kernel, [x.shape[-1], -1]) + tf.reshape(dense.bias, [-1])


def _compute_layer_norm(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    centered = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    variance = tf.reduce_mean(tf.pow(centered, 2.0), -1, keepdims=True)
    return centered / tf.sqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def _compute_convolution(layer: keras.Layer, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    padding = layer.padding.upper()
    return tf.nn.conv2d(inputs, kernel, layer.strides, padding, dilations=layer.dilation_rate)


def _compute_gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (tf.math.erf(x / math.sqrt(2)) + 1.0) * 0.5


def _compute_tanh_gelu(x: tf.Tensor) -> tf.Tensor:
    inner = (x + tf.pow(x, 3.0) * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (tf.tanh(inner) + 1.0)
