"""Optimizers on TensorFlow's fused kernels. Keras makes about a dozen passes over each weight."""

from collections.abc import Sequence

from pipeline.models.framework import keras, tf

_MUON_MOMENTUM = 0.8
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 4
# The typical RMS of Adam's update. Muon is scaled to it, so both share one learning rate.
_ADAM_RMS = 0.2


class Adam(keras.optimizers.Adam):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, "float32")
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Adagrad(keras.optimizers.Adagrad):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        accumulator = self._accumulators[self._get_variable_index(variable)]
        tf.raw_ops.ResourceApplyAdagrad(
            var=variable.handle, accum=accumulator.value.handle, lr=rate, grad=gradient
        )


class Muon(Adam):
    """Orthogonalized momentum for `kernels`, and Adam for the other weights.

    Keras's Muon updates convolution kernels with Adam, although they benefit most from Muon.
    """

    def __init__(
        self, rate: float, kernels: Sequence[keras.Variable], weight_decay: float | None
    ) -> None:
        super().__init__(rate, weight_decay=weight_decay)
        self._kernel_keys = {self._var_key(kernel) for kernel in kernels}
        self._compute_dtype = keras.config.dtype_policy().compute_dtype

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        if self._var_key(variable) not in self._kernel_keys:
            super().update_step(gradient, variable, rate)
            return
        momentum_variable = self._momentums[self._get_variable_index(variable)]
        momentum = _MUON_MOMENTUM * momentum_variable + gradient
        self.assign(momentum_variable, momentum)
        matrix = tf.reshape(gradient + _MUON_MOMENTUM * momentum, [-1, variable.shape[-1]])
        update = tf.reshape(orthogonalize_matrix(matrix, self._compute_dtype), variable.shape)
        self.assign_sub(variable, update * (rate * _ADAM_RMS * max(matrix.shape) ** 0.5))


def orthogonalize_matrix(matrix: tf.Tensor, dtype: str) -> tf.Tensor:
    """Return `matrix` with all singular values near 1, by Newton-Schulz iteration in `dtype`."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalize_matrix(tf.transpose(matrix), dtype))
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = tf.cast(tf.math.l2_normalize(matrix, epsilon=1e-24), dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=True)
        x = a * x + x @ (b * gram + c * gram @ gram)
    return tf.cast(x, matrix.dtype)
