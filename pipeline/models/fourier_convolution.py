"""Convolution by the discrete Fourier transform, which trains faster on an AVX2 CPU.

In the frequency domain, a convolution is one matrix product over the channels per frequency, at any
kernel size. The transforms are matrix products too: TensorFlow's FFT is slower at these sizes, and
its gradients reuse the transformed tensors. Their cost per pixel grows with their length, so they
run on overlapping tiles (overlap-save). The result equals direct convolution up to rounding.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.models.framework import GPUS, keras, read_onednn_cpu_flags, tf

# Gauss's complex product: with p = (re * re, im * im, (re + im) * (re + im)), it is p @ _GAUSS.
_GAUSS = np.array([1 - 1j, -1 - 1j, 1j])
# The transform along the width has complex inputs, and costs three times as much per length.
_MAX_TILE_HEIGHT, _MAX_TILE_WIDTH = 16, 8
# The transformed tensors are two to three times as large as a layer's input or output.
_MAX_ACTIVATION_COUNT = 1 << 25
# Costs in multiply-adds of direct convolution, fitted to 20 untiled layers on a Zen 3.
_PRODUCT_COST = 1.1
_TRANSFORM_COST_PER_SIDE = 1.7
_MEMORY_COST = 27
_MIN_SPEEDUP = 1.15


class _Axis(NamedTuple):
    """One spatial axis of a convolution with stride 1."""

    input_size: int
    kernel_size: int
    is_padded: bool
    max_tile_size: int
    period_multiple: int

    @property
    def output_size(self) -> int:
        return self.input_size if self.is_padded else self.input_size - self.kernel_size + 1

    @property
    def tile_count(self) -> int:
        return math.ceil(self.output_size / self.max_tile_size)

    @property
    def tile_size(self) -> int:
        return math.ceil(self.output_size / self.tile_count)

    @property
    def period(self) -> int:
        """The transform's length. It is circular, so both edges of one tile share the padding."""
        shares_padding = self.is_padded and self.tile_count == 1
        margin = self.kernel_size // 2 if shares_padding else self.kernel_size - 1
        return math.ceil((self.tile_size + margin) / self.period_multiple) * self.period_multiple

    def compute_tile_coordinates(self) -> NDArray[np.int64]:
        """Return input coordinates of shape (period, tile_count). Those in the padding are -1."""
        origins = np.arange(self.tile_count) * self.tile_size
        origins -= self.is_padded * ((self.kernel_size - 1) // 2)
        coordinates = np.arange(self.period)[:, None] + origins
        return np.where((coordinates >= 0) & (coordinates < self.input_size), coordinates, -1)

    def compute_bases(self, frequency_count: int) -> list[NDArray[np.complex128]]:
        """Return the input's DFT, the kernel's DFT and the output's inverse, by frequency."""
        # Offset by a half, an even number of frequencies all form conjugate pairs. The offset only
        # negates the terms that wrap around, which are either padding or in discarded outputs.
        exponents = -2j * np.pi * (np.arange(frequency_count)[:, None] + 0.5) / self.period
        return [
            np.exp(exponents * np.arange(self.period)),
            np.exp(-exponents * np.arange(self.kernel_size)),
            np.exp(-exponents * np.arange(self.tile_size)) / self.period,
        ]


class Conv2D(keras.layers.Conv2D):
    """A layer without an activation that trains with `convolve_by_fourier` where that is faster."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        is_padded = self.padding == "same"
        if not (
            training
            and self.strides == (1, 1)
            and self.compute_dtype == "float32"
            and inputs.shape.is_fully_defined()
            and math.prod(inputs.shape[:3]) * max(self.kernel.shape[2:]) <= _MAX_ACTIVATION_COUNT
            # No other hardware was measured, and wider vectors favor direct convolution.
            and not GPUS
            and read_onednn_cpu_flags() & {"avx2", "avx512f"} == {"avx2"}
            and estimate_speedup(inputs.shape, self.kernel.shape, is_padded) >= _MIN_SPEEDUP
        ):
            return super().call(inputs)
        outputs = convolve_by_fourier(inputs, self.kernel, is_padded)
        return tf.nn.bias_add(outputs, self.bias) if self.use_bias else outputs


def convolve_by_fourier(inputs: tf.Tensor, kernel: tf.Tensor, is_padded: bool) -> tf.Tensor:
    """Return `tf.nn.conv2d` with stride 1, and the padding SAME if `is_padded`, else VALID."""
    input_channels, output_channels = kernel.shape[2:]
    rows, columns = _get_axes(inputs.shape, kernel.shape, is_padded)
    row_dft, column_dft, kernel_dft, column_inverse, row_inverse = _build_transforms(rows, columns)
    row_frequencies, product_count = rows.period // 2, kernel_dft.shape[0]

    x = row_dft @ tf.reshape(_extract_tiles(inputs, rows, columns), [rows.period, -1])
    x = column_dft @ tf.reshape(x, [row_frequencies, 2 * columns.period, -1])
    weights = kernel_dft @ tf.reshape(kernel, [-1, input_channels * output_channels])
    weights = tf.reshape(weights, [product_count, input_channels, output_channels])
    x = tf.reshape(x, [product_count, -1, input_channels]) @ weights
    x = column_inverse @ tf.reshape(x, [row_frequencies, len(_GAUSS) * columns.period, -1])
    x = row_inverse @ tf.reshape(x, [rows.period, -1])
    return _merge_tiles(x, rows, columns, inputs.shape[0])


def estimate_speedup(
    input_shape: tf.TensorShape, kernel_shape: tf.TensorShape, is_padded: bool
) -> float:
    """Return the time of a training step by direct convolution, over its time by the transform."""
    rows, columns = _get_axes(input_shape, kernel_shape, is_padded)
    batch_size, channels = input_shape[0], kernel_shape[2:]
    direct_cost = batch_size * rows.output_size * columns.output_size * math.prod(kernel_shape)
    tile_count = batch_size * rows.tile_count * columns.tile_count
    transform_cost = _TRANSFORM_COST_PER_SIDE * columns.period + _MEMORY_COST
    product_cost = math.prod(channels) * (_PRODUCT_COST * tile_count + _MEMORY_COST)
    product_count = rows.period // 2 * columns.period * len(_GAUSS)
    cost = product_count * (product_cost + tile_count * sum(channels) * transform_cost)
    return float(direct_cost / cost)


def _get_axes(
    input_shape: tf.TensorShape, kernel_shape: tf.TensorShape, is_padded: bool
) -> list[_Axis]:
    return [
        _Axis(input_shape[1], kernel_shape[0], is_padded, _MAX_TILE_HEIGHT, period_multiple=2),
        _Axis(input_shape[2], kernel_shape[1], is_padded, _MAX_TILE_WIDTH, period_multiple=1),
    ]


def _extract_tiles(images: tf.Tensor, rows: _Axis, columns: _Axis) -> tf.Tensor:
    """Return values in the order: row in tile, column in tile, tile, image, channel."""
    y = rows.compute_tile_coordinates()[:, None, :, None]
    x = columns.compute_tile_coordinates()[None, :, None, :]
    is_inside = (y >= 0) & (x >= 0)
    sources, destinations = (y * columns.input_size + x)[is_inside], np.flatnonzero(is_inside)
    pixel_count = rows.input_size * columns.input_size
    pixels = tf.transpose(tf.reshape(images, [images.shape[0], pixel_count, -1]), [1, 0, 2])
    pixels = tf.reshape(pixels, [pixel_count, -1])
    # A segment sum gathers and pads in one pass.
    return tf.sparse.segment_sum(pixels, sources, destinations, is_inside.size)


def _merge_tiles(tiles: tf.Tensor, rows: _Axis, columns: _Axis, batch_size: int) -> tf.Tensor:
    """Return images from values in the order of `_extract_tiles`."""
    tile_shape, grid = (rows.tile_size, columns.tile_size), (rows.tile_count, columns.tile_count)
    x = tf.transpose(tf.reshape(tiles, [*tile_shape, *grid, batch_size, -1]), [4, 2, 0, 3, 1, 5])
    x = tf.reshape(x, [batch_size, *np.multiply(tile_shape, grid), -1])
    output_shape = [batch_size, rows.output_size, columns.output_size, x.shape[3]]
    return x if x.shape == output_shape else tf.slice(x, [0] * 4, output_shape)


def _build_transforms(rows: _Axis, columns: _Axis) -> list[tf.Tensor]:
    """Return real matrices. A complex value is 2 entries, or 3 as an operand of Gauss's product."""
    # The spectrum of real values is symmetric, so half of the row frequencies determine it.
    row_dft, row_kernel_dft, row_inverse = rows.compute_bases(rows.period // 2)
    column_dft, column_kernel_dft, column_inverse = columns.compute_bases(columns.period)
    column_dft = np.hstack([column_dft, 1j * column_dft])
    kernel_dft = np.kron(row_kernel_dft, column_kernel_dft)
    column_inverse = np.kron(column_inverse.T, _GAUSS)
    matrices = [
        _interleave_rows(row_dft.real, row_dft.imag),
        *(_interleave_rows(z.real, z.imag, z.real + z.imag) for z in (column_dft, kernel_dft)),
        np.vstack([column_inverse.real, column_inverse.imag]),
        2 * _interleave_rows(row_inverse.real, -row_inverse.imag).T,
    ]
    return [tf.constant(matrix, tf.float32) for matrix in matrices]


def _interleave_rows(*matrices: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.stack(matrices, axis=1).reshape(-1, matrices[0].shape[1])
