"""The layer specifications of a candidate, and validation of their shapes."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, PositiveInt, Tag

from pipeline.params.section import Section

Activation = Literal["relu", "gelu", "silu", "tanh", "linear"]
Size = tuple[int, int]

_BATCH_NORM_DESCRIPTION = "Batch normalization before the activation; replaces the bias."
_ACTIVATION_DESCRIPTION = "relu, gelu, silu, tanh or linear."


class Conv(Section):
    """A convolution."""

    conv: PositiveInt = Field(description="Number of filters.")
    kernel: PositiveInt = Field(3, description="Kernel side length.")
    stride: PositiveInt = Field(1, description="Stride in pixels.")
    padding: Literal["same", "valid"] = Field(
        "same", description="same preserves the size; valid does not pad."
    )
    batch_norm: bool = Field(False, description=_BATCH_NORM_DESCRIPTION)
    activation: Activation = Field("relu", description=_ACTIVATION_DESCRIPTION)


class Pool(Section):
    """Max pooling, unpadded."""

    pool: PositiveInt = Field(description="Window side length.")
    stride: PositiveInt | None = Field(None, description="Stride in pixels; null: the window side.")


class GlobalPool(Section):
    """Pooling over the entire feature map."""

    global_pool: Literal["average", "max"] = Field(description="average or max, per channel.")


class Dense(Section):
    """A fully connected layer."""

    dense: PositiveInt = Field(description="Number of units. A feature map is flattened first.")
    batch_norm: bool = Field(False, description=_BATCH_NORM_DESCRIPTION)
    activation: Activation = Field("relu", description=_ACTIVATION_DESCRIPTION)


class Dropout(Section):
    """Dropout, active only during training."""

    dropout: float = Field(ge=0, lt=1, description="Fraction of units to drop.")


class BatchNorm(Section):
    """Batch normalization as a separate layer."""

    batch_norm: Literal[True] = Field(description="Always true.")


class Residual(Section):
    """Convolutions with a skip connection."""

    residual: list[Conv] = Field(min_length=1, description="Their output is added to their input.")


# batch_norm comes last, because it is also an option of other layers.
_LAYER_TYPES = ("conv", "pool", "global_pool", "dense", "dropout", "residual", "batch_norm")


def _get_layer_tag(layer: Any) -> str | None:
    keys = type(layer).model_fields if isinstance(layer, BaseModel) else layer
    return next(
        (f"<{name}>" for name in _LAYER_TYPES if isinstance(keys, dict) and name in keys), None
    )


Layer = Annotated[
    Annotated[Conv, Tag("<conv>")]
    | Annotated[Pool, Tag("<pool>")]
    | Annotated[GlobalPool, Tag("<global_pool>")]
    | Annotated[Dense, Tag("<dense>")]
    | Annotated[Dropout, Tag("<dropout>")]
    | Annotated[Residual, Tag("<residual>")]
    | Annotated[BatchNorm, Tag("<batch_norm>")],
    Discriminator(
        _get_layer_tag,
        custom_error_type="layer",
        custom_error_message="expected a layer such as {conv: 32}, keyed by one of "
        + ", ".join(_LAYER_TYPES),
    ),
]


def validate_layer_shapes(layers: Sequence[Layer], size: Size | None, channels: int | None) -> None:
    """Raise ValueError unless `layers` accept an input of `size` (None for a vector)."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Dropout | BatchNorm):
            continue
        if isinstance(layer, Dense):
            size = None
            continue
        if size is None:
            raise ValueError(
                f"layers.{index}: requires a feature map, got a vector: remove or move the layer"
            )
        if isinstance(layer, GlobalPool):
            size = None
        elif isinstance(layer, Residual):
            keeps_size = all(conv.stride == 1 and conv.padding == "same" for conv in layer.residual)
            if not keeps_size or channels not in (None, layer.residual[-1].conv):
                raise ValueError(
                    f"layers.{index}: a residual block must preserve its input shape: "
                    f"use stride 1 and same padding, and end with {channels} filters"
                )
        else:
            input_size, size = (
                size,
                (_compute_output_side(layer, size[0]), _compute_output_side(layer, size[1])),
            )
            channels = layer.conv if isinstance(layer, Conv) else channels
            if min(size) < 1:
                raise ValueError(
                    f"layers.{index}: input size {input_size[0]}x{input_size[1]} is smaller than "
                    "the window: remove the layer, or increase size"
                )


def _compute_output_side(layer: Conv | Pool, side: int) -> int:
    if isinstance(layer, Pool):
        return (side - layer.pool) // (layer.stride or layer.pool) + 1
    if layer.padding == "same":
        return math.ceil(side / layer.stride)
    return (side - layer.kernel) // layer.stride + 1
