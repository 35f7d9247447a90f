import numpy as np
import pytest

from pipeline.models import fourier_convolution
from pipeline.models.fourier_convolution import Conv2D, convolve_by_fourier, estimate_speedup
from pipeline.models.framework import keras, tf


def compute_output_and_gradients(function, *operands):
    with tf.GradientTape() as tape:
        tape.watch(operands)
        output = function(*operands)
    upstream = tf.random.stateless_normal(output.shape, (0, 0))
    return [output, *tape.gradient(output, operands, upstream)]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_output_and_gradients_equal_direct_convolution(seed, padding):
    rng = np.random.default_rng(seed)
    kernel_size = rng.integers(1, 8, 2)
    # A padded image may be smaller than the kernel.
    # Odd seeds mostly give several tiles, and even seeds a single one.
    image_size = rng.integers(1 if padding == "SAME" else kernel_size, 40 if seed % 2 else 9, 2)
    batch_size, input_channels, output_channels = rng.integers(1, 5, 3)
    operands = [
        tf.constant(rng.normal(size=shape), tf.float32)
        for shape in (
            (batch_size, *image_size, input_channels),
            (*kernel_size, input_channels, output_channels),
        )
    ]

    actual = compute_output_and_gradients(
        lambda x, kernel: convolve_by_fourier(x, kernel, padding == "SAME"), *operands
    )

    expected = compute_output_and_gradients(
        lambda x, kernel: tf.nn.conv2d(x, kernel, 1, padding), *operands
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)


@pytest.mark.parametrize(
    ("flags", "options", "training", "uses_transform"),
    [
        ({"avx2"}, {}, True, True),
        ({"avx2"}, {"padding": "valid", "use_bias": False}, True, True),
        ({"avx2"}, {}, False, False),
        ({"avx2"}, {"strides": 2}, True, False),
        ({"avx2", "avx512f"}, {}, True, False),
        (set(), {}, True, False),
    ],
)
def test_layer_equals_the_keras_layer(monkeypatch, flags, options, training, uses_transform):
    monkeypatch.setattr(fourier_convolution, "read_onednn_cpu_flags", lambda: flags)
    monkeypatch.setattr(fourier_convolution, "GPUS", [])
    options = {"padding": "same", "bias_initializer": "random_normal"} | options
    inputs = tf.random.stateless_normal((32, 20, 20, 32), (0, 0))
    layer, reference = Conv2D(32, 5, **options), keras.layers.Conv2D(32, 5, **options)
    expected = reference(inputs)
    layer.build(inputs.shape)
    layer.set_weights(reference.get_weights())

    traced = tf.function(lambda x: layer(x, training=training), autograph=False)
    function = traced.get_concrete_function(inputs)

    assert_close(function(inputs), expected)
    operation_types = {operation.type for operation in function.graph.get_operations()}
    assert ("Conv2D" not in operation_types) == uses_transform


@pytest.mark.parametrize(("batch_size", "uses_transform"), [(8, True), (32, False)])
def test_large_activations_use_direct_convolution(monkeypatch, batch_size, uses_transform):
    monkeypatch.setattr(fourier_convolution, "read_onednn_cpu_flags", lambda: {"avx2"})
    monkeypatch.setattr(fourier_convolution, "GPUS", [])
    layer = Conv2D(64, 3, padding="same")
    signature = tf.TensorSpec((batch_size, 224, 224, 64))
    layer.build(signature.shape)

    traced = tf.function(lambda x: layer(x, training=True), autograph=False)

    graph = traced.get_concrete_function(signature).graph
    assert all(operation.type != "Conv2D" for operation in graph.get_operations()) == uses_transform


@pytest.mark.parametrize(
    ("input_shape", "kernel_shape"),
    [
        ((64, 32, 32, 3), (5, 5, 3, 32)),
        ((64, 16, 16, 256), (1, 1, 256, 256)),
        ((2, 8, 8, 256), (3, 3, 256, 256)),
    ],
    ids=["few channels", "pointwise", "small batch"],
)
def test_transform_is_estimated_to_be_slower(input_shape, kernel_shape):
    assert estimate_speedup(input_shape, kernel_shape, is_padded=True) < 1
