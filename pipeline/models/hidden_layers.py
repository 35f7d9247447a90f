"""Build Keras layers from a candidate's `layers` list."""

from collections.abc import Sequence

from pipeline.models.custom_layers import Dropout, FusedBatchNorm
from pipeline.models.fourier_convolution import Conv2D
from pipeline.models.framework import keras
from pipeline.params import layers as spec


def apply_layers(x: keras.KerasTensor, layers: Sequence[spec.Layer]) -> keras.KerasTensor:
    """Apply `layers` to `x`, and flatten the result."""
    deferred_activation = None
    for layer, next_layer in zip(layers, [*layers[1:], None], strict=False):
        x = _apply_layer(x, layer)
        if deferred_activation:
            x, deferred_activation = keras.layers.Activation(deferred_activation)(x), None
        if isinstance(layer, spec.Conv | spec.Dense):
            # ReLU and max pooling commute, and after pooling ReLU has a quarter of the inputs.
            if (
                layer.batch_norm
                and layer.activation == "relu"
                and isinstance(next_layer, spec.Pool)
            ):
                deferred_activation = layer.activation
            else:
                x = keras.layers.Activation(layer.activation)(x)
    return _flatten_features(x)


def _apply_layer(x: keras.KerasTensor, layer: spec.Layer) -> keras.KerasTensor:
    """Apply one layer, without its activation."""
    match layer:
        case spec.Conv():
            x = Conv2D(
                layer.conv, layer.kernel, layer.stride, layer.padding, use_bias=not layer.batch_norm
            )(x)
            return FusedBatchNorm()(x) if layer.batch_norm else x
        case spec.Dense():
            x = keras.layers.Dense(layer.dense, use_bias=not layer.batch_norm)(_flatten_features(x))
            return FusedBatchNorm()(x) if layer.batch_norm else x
        case spec.Pool():
            return keras.layers.MaxPooling2D(layer.pool, layer.stride)(x)
        case spec.GlobalPool(global_pool="max"):
            return keras.layers.GlobalMaxPooling2D()(x)
        case spec.GlobalPool():
            return keras.layers.GlobalAveragePooling2D()(x)
        case spec.Dropout():
            return Dropout(layer.dropout)(x)
        case spec.BatchNorm():
            return FusedBatchNorm()(x)
        case spec.Residual():
            branch = x
            for conv in layer.residual:
                branch = keras.layers.Activation(conv.activation)(_apply_layer(branch, conv))
            return keras.layers.Add()([x, branch])


def _flatten_features(x: keras.KerasTensor) -> keras.KerasTensor:
    return x if len(x.shape) == 2 else keras.layers.Flatten()(x)
