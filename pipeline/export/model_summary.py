"""Summarize a Keras model for the report's layer table, diagram and hidden-unit plots."""

import functools
import re

import numpy as np

from pipeline.artifacts.export_record import HiddenUnit, LayerSummary
from pipeline.models.framework import keras
from pipeline.models.network import BACKBONE_LAYER
from pipeline.params.candidate import Candidate

_NO_OP_LAYERS = (keras.layers.InputLayer, keras.layers.Identity)
_MAX_HIDDEN_UNITS = 6


def summarize_layers(model: keras.Model, candidate: Candidate) -> list[LayerSummary]:
    return [
        LayerSummary(
            str(candidate.backbone) if layer.name == BACKBONE_LAYER else _describe_layer(layer),
            # A backbone's `output` has a dynamic shape, so read the shape of its call in `model`.
            tuple(layer._inbound_nodes[-1].output_tensors[0].shape[1:]),
            layer.count_params(),
            sum(int(np.prod(weight.shape)) for weight in layer.trainable_weights),
        )
        for layer in model.layers
        if not isinstance(layer, _NO_OP_LAYERS)
    ]


def select_hidden_units(
    backbone: keras.Model, head: keras.Model, labels: list[str]
) -> list[HiddenUnit]:
    """Return the first-layer unit with the largest weight toward each of the first few classes.

    The result is empty unless the first layer with weights is a dense hidden layer.
    """
    layers = [*backbone.layers, *head.layers]
    dense_layers = [layer for layer in layers if isinstance(layer, keras.layers.Dense)]
    flatten = next((layer for layer in layers if isinstance(layer, keras.layers.Flatten)), None)
    if flatten is None or len(dense_layers) < 2:
        return []
    if any(layer.count_params() for layer in layers[: layers.index(dense_layers[0])]):
        return []
    first_kernel, *later_kernels = (np.asarray(layer.kernel) for layer in dense_layers)
    # Through several layers, a unit's weight toward a class is the sum over all paths.
    class_weights = functools.reduce(np.matmul, later_kernels)
    # A sigmoid head has one output, for the second class. The first class gets zero weights.
    class_weights = np.pad(class_weights, [(0, 0), (len(labels) - class_weights.shape[1], 0)])
    unit_indices = (class_weights - class_weights.mean(axis=1, keepdims=True)).argmax(axis=0)
    weight_maps = first_kernel.T.reshape(-1, *flatten.input.shape[1:])
    return [
        HiddenUnit(label, int(index), weight_maps[index].mean(axis=2))
        for label, index in zip(labels[:_MAX_HIDDEN_UNITS], unit_indices, strict=False)
    ]


def _describe_layer(layer: keras.Layer) -> str:
    match layer:
        case keras.layers.Conv2D():
            return "conv {}x{}".format(*layer.kernel_size)
        case keras.layers.MaxPooling2D():
            return "max pool {}x{}".format(*layer.pool_size)
        case keras.layers.BatchNormalization():
            return "batch norm"
        case keras.layers.Dropout():
            return f"dropout {layer.rate:g}"
        case keras.layers.Activation():
            return str(layer.activation.__name__)
    return " ".join(re.findall("[A-Z][a-z]+", type(layer).__name__)).lower()
