"""Layers whose Keras equivalents are missing, slow or not convertible to ONNX."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.models.framework import keras, tf

# oneDNN's batch normalization is ten times slower unless the channel count is a multiple of this.
_VECTOR_LANES = 16


class Resize(keras.layers.Layer):
    """Pillow's antialiased bicubic resize, as two matrix products.

    TensorFlow's antialiased resize has no ONNX conversion.
    """

    def __init__(self, input_shape: tuple[int, int, int], size: tuple[int, int]) -> None:
        super().__init__(dtype="float32")
        self._image_shape, self._size = input_shape, size
        self._row_matrix = _compute_resampling_matrix(input_shape[0], size[0])
        column_matrix = _compute_resampling_matrix(input_shape[1], size[1]).T
        self._column_matrix = np.kron(column_matrix, np.eye(input_shape[2], dtype=np.float32))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        height, width, channels = self._image_shape
        resized = tf.matmul(self._row_matrix, tf.reshape(images, [-1, height, width * channels]))
        resized = tf.matmul(tf.reshape(resized, [-1, width * channels]), self._column_matrix)
        return tf.reshape(resized, [-1, *self._size, channels])


class FusedBatchNorm(keras.layers.BatchNormalization):
    """Trains with TensorFlow's fused kernel, where Keras 3 runs about a dozen operations."""

    def __init__(self) -> None:
        # Keras's momentum of 0.99 leaves the statistics stale for the first 500 steps.
        super().__init__(momentum=0.9)

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        if not (training and self.trainable and inputs.shape.rank == 4):
            return super().call(inputs, training=training)
        channels, operands = inputs.shape[-1], [inputs, self.gamma.value, self.beta.value]
        if padding := -channels % _VECTOR_LANES:
            operands = [tf.pad(x, [[0, 0]] * (x.shape.rank - 1) + [[0, padding]]) for x in operands]
        results = tf.compat.v1.nn.fused_batch_norm(*operands, epsilon=self.epsilon)
        outputs, *statistics = (_slice_channels(x, channels) if padding else x for x in results)
        for moving_average, batch_statistic in zip(
            (self.moving_mean, self.moving_variance), statistics, strict=True
        ):
            moving_average.assign(
                self.momentum * moving_average + (1 - self.momentum) * batch_statistic
            )
        return outputs


class Dropout(keras.layers.Dropout):
    """Samples 16 random bits per value. Keras samples 32, and in bfloat16 uses only 7 of them."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and self.rate):
            return inputs
        value_count = tf.size(inputs)
        seed = tf.cast(self.seed_generator.next(), tf.int32)
        sample_pairs = tf.random.stateless_uniform(
            [(value_count + 1) // 2], seed, None, None, tf.int32
        )
        samples = tf.reshape(
            tf.reshape(tf.bitcast(sample_pairs, tf.int16), [-1])[:value_count], tf.shape(inputs)
        )
        is_kept = samples >= int(self.rate * (1 << 16)) - (1 << 15)
        return inputs * (tf.cast(is_kept, inputs.dtype) * (1 / (1 - self.rate)))


class Standardize(keras.layers.Layer):
    """Centers features and scales them by one scalar, so one learning rate suits all backbones."""

    def build(self, shape: tuple[int | None, int]) -> None:
        self.center = self.add_weight((shape[-1],), "zeros", trainable=False)
        self.scale = self.add_weight((), "ones", trainable=False)

    def adapt(self, features: NDArray[np.float32]) -> None:
        center = features.mean(axis=0)
        self.center.assign(center)
        self.scale.assign(1 / max(float((features - center).std()), 1e-6))

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return (features - self.center) * self.scale


def _slice_channels(x: tf.Tensor, channel_count: int) -> tf.Tensor:
    # The gradient of `x[..., :channel_count]` is slower.
    return tf.slice(x, [0] * x.shape.rank, [-1] * (x.shape.rank - 1) + [channel_count])


def _compute_resampling_matrix(input_length: int, output_length: int) -> NDArray[np.float32]:
    identity = Image.fromarray(np.eye(input_length, dtype=np.float32))
    return np.array(identity.resize((input_length, output_length), Image.Resampling.BICUBIC))
