"""Random augmentation of whole batches on the training device."""

import math

from pipeline.models.framework import keras, tf
from pipeline.params.candidate import Augment

_CUTOUT_FILL_VALUE = 127.5


class Augmentation(keras.layers.Layer):
    """Augments float images in the range 0 to 255. It is the identity at inference."""

    def __init__(self, config: Augment, seed: int) -> None:
        super().__init__(dtype="float32")
        self._config = config
        self._seed_generator = keras.random.SeedGenerator(seed)

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        config = self._config
        if not training:
            return images
        batch_size = tf.shape(images)[0]
        affine_limits = (config.rotate, config.shear, config.shift, config.zoom)
        if config.flip or config.flip_vertical or any(affine_limits):
            images = self._apply_affine_transform(images, batch_size)
        if config.contrast:
            mean = tf.reduce_mean(images, [1, 2, 3], keepdims=True)
            images += (images - mean) * self._sample_uniform([batch_size, 1, 1, 1], config.contrast)
        if config.brightness:
            images += self._sample_uniform([batch_size, 1, 1, 1], 255 * config.brightness)
        if config.contrast or config.brightness:
            images = tf.clip_by_value(images, 0, 255)
        return self._apply_cutout(images, batch_size) if config.cutout else images

    def _sample_uniform(self, shape: list[tf.Tensor | int], limit: float) -> tf.Tensor:
        return keras.random.uniform(shape, -1, 1, "float32", self._seed_generator) * limit

    def _apply_affine_transform(self, images: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
        """Apply flips, rotation, shear, zoom and shifts as one transform, with one resampling."""
        config = self._config
        height, width = images.shape[1:3]
        samples = tf.unstack(self._sample_uniform([7, batch_size], 1))
        angle = samples[0] * math.radians(config.rotate)
        shear_angle = angle + samples[1] * math.radians(config.shear)
        zoom = 1 + samples[2] * config.zoom
        scale_x = tf.where(config.flip & (samples[3] < 0), -zoom, zoom)
        scale_y = tf.where(config.flip_vertical & (samples[4] < 0), -zoom, zoom)
        # The matrix [[a, b], [c, d]] maps output to input coordinates, about the image center.
        a, b = scale_x * tf.cos(angle), -scale_y * tf.sin(shear_angle)
        c, d = scale_x * tf.sin(angle), scale_y * tf.cos(shear_angle)
        center_x, center_y = (width - 1) / 2, (height - 1) / 2
        # Shifts are rounded to integers, so that a shift alone needs no interpolation.
        offset_x = (
            center_x - a * center_x - b * center_y + tf.round(samples[5] * config.shift * width)
        )
        offset_y = (
            center_y - c * center_x - d * center_y + tf.round(samples[6] * config.shift * height)
        )
        zero = tf.zeros_like(a)
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.stack([a, b, offset_x, c, d, offset_y, zero, zero], axis=1),
            output_shape=[height, width],
            fill_value=0.0,
            interpolation="BILINEAR" if config.rotate or config.shear or config.zoom else "NEAREST",
            fill_mode="REFLECT",
        )

    def _apply_cutout(self, images: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
        def sample_mask(side: int) -> tf.Tensor:
            coordinates = tf.linspace(-0.5, 0.5, side)
            return (
                tf.abs(coordinates - self._sample_uniform([batch_size, 1], 0.5))
                < self._config.cutout / 2
            )

        mask = (
            sample_mask(images.shape[1])[:, :, None, None]
            & sample_mask(images.shape[2])[:, None, :, None]
        )
        return tf.where(mask, _CUTOUT_FILL_VALUE, images)
