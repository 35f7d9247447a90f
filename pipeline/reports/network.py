"""Figures of a network: its layers, and the input weights of its hidden units."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pipeline.artifacts.export_record import HiddenUnit, LayerSummary
from pipeline.reports.style import (
    BLUE,
    GRAY,
    MAX_WIDTH,
    ORANGE,
    StyledFigure,
    shorten_label,
    use_chart_style,
)

_BLOCKS_PER_ROW = 10
_ROW_HEIGHT = 1.9


@use_chart_style()
def plot_network_diagram(
    layers: Sequence[LayerSummary], input_shape: tuple[int, int, int]
) -> Figure:
    """Draw a block for each convolution, each dense layer and each layer that changes the shape."""
    blocks = [LayerSummary("image", input_shape, 0, 0)]
    for layer in layers:
        shape = tuple(layer.output_shape)
        if shape != blocks[-1].output_shape or layer.name.startswith(("conv", "dense")):
            blocks.append(layer._replace(output_shape=shape))
    row_count = math.ceil(len(blocks) / _BLOCKS_PER_ROW)
    column_count = math.ceil(len(blocks) / row_count)
    figure_height = _ROW_HEIGHT * row_count
    figure = StyledFigure(figsize=(min(MAX_WIDTH, 1.4 * column_count), figure_height))
    figure.set_layout_engine("none")
    axes = figure.add_axes(
        (0, 0, 1, 1), xlim=(-0.5, column_count - 0.5), ylim=(figure_height - 0.65, -0.65)
    )
    axes.set_axis_off()
    max_height = max(block.output_shape[0] for block in blocks if len(block.output_shape) == 3)
    for index, (name, shape, parameter_count, trainable_count) in enumerate(blocks):
        x, y = index % column_count, _ROW_HEIGHT * (index // column_count)
        log_depth = math.log2(1 + shape[-1])
        if len(shape) == 3:
            width, height = min(0.6, 0.055 * log_depth), math.sqrt(shape[0] / max_height)
        else:
            width, height = 0.08, min(1.1, log_depth / 12)
        color = BLUE if trainable_count else GRAY if parameter_count == 0 else ORANGE
        axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, color=color))
        caption = f"{shorten_label(name)}\n{'x'.join(map(str, shape))}"
        axes.text(x, y + 0.68, caption, ha="center", va="top", size=8)
        if index + 1 < len(blocks):
            axes.text(x + 0.45, y, "→", ha="center", va="center", color=GRAY)
    return figure


@use_chart_style()
def plot_hidden_units(units: Sequence[HiddenUnit]) -> Figure:
    """Plot each unit's input weights, from blue (negative) to red (positive)."""
    figure = StyledFigure(figsize=(1 + 1.6 * len(units), 2.2))
    panels = figure.subplots(1, len(units), squeeze=False)[0]
    limit = max(float(np.abs(unit.weights).max()) for unit in units)
    for axes, unit in zip(panels, units, strict=True):
        heat_map = axes.imshow(unit.weights, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set_title(f"{shorten_label(unit.label)}\nunit {unit.unit_index}", size=9)
        axes.set_axis_off()
    figure.colorbar(heat_map, ax=panels, label="weight")
    return figure
