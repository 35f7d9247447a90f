"""A candidate's optimizer, with a separate learning rate for a fine-tuned backbone."""

from collections.abc import Sequence

from pipeline.models.framework import keras, tf
from pipeline.models.network import OUTPUT_LAYER
from pipeline.params.candidate import Candidate
from pipeline.training.update_rules import Adagrad, Adam, Muon


class Optimizer:
    """Updates `pretrained_weights` at `fine_tune_rate`, and the others at `learning_rate`."""

    def __init__(
        self, candidate: Candidate, model: keras.Model, pretrained_weights: Sequence[keras.Variable]
    ) -> None:
        self._weights = model.trainable_variables
        pretrained_ids = {id(weight) for weight in pretrained_weights}
        self._peak_rates = [candidate.learning_rate]
        if pretrained_ids:
            self._peak_rates.append(candidate.fine_tune_rate)
        self._group_optimizers = [
            _create_keras_optimizer(candidate, rate, self._weights) for rate in self._peak_rates
        ]
        optimizer = self._group_optimizers[0]
        if pretrained_ids:
            optimizer = keras.optimizers.MultiOptimizer(
                lambda weight: self._group_optimizers[id(weight) in pretrained_ids]
            )
        if keras.config.dtype_policy().name == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(self._weights)
        self._optimizer = optimizer

    @property
    def variables(self) -> list[keras.Variable]:
        return list(self._optimizer.variables)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self._optimizer.scale_loss(loss)

    def set_rate_factor(self, rate_factor: tf.Tensor) -> None:
        for optimizer, peak_rate in zip(self._group_optimizers, self._peak_rates, strict=True):
            optimizer.learning_rate = peak_rate * rate_factor

    def apply_gradients(self, gradients: Sequence[tf.Tensor | None]) -> None:
        # A backbone can have weights that classification never uses, such as DINOv2's mask token.
        dense_gradients = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(gradients, self._weights, strict=True)
        ]
        self._optimizer.apply(dense_gradients, self._weights)


def _create_keras_optimizer(
    candidate: Candidate, learning_rate: float, weights: Sequence[keras.Variable]
) -> keras.optimizers.Optimizer:
    weight_decay = candidate.weight_decay or None
    match candidate.optimizer:
        case "sgd":
            optimizer = keras.optimizers.SGD(
                learning_rate, candidate.momentum, weight_decay=weight_decay
            )
        case "adagrad":
            optimizer = Adagrad(learning_rate, weight_decay=weight_decay)
        case "muon":
            hidden_kernels = [
                weight
                for weight in weights
                if weight.name == "kernel" and weight.path != f"{OUTPUT_LAYER}/kernel"
            ]
            optimizer = Muon(learning_rate, hidden_kernels, weight_decay=weight_decay)
        case "adamw":
            optimizer = Adam(learning_rate, weight_decay=weight_decay)
    optimizer.exclude_from_weight_decay([weight for weight in weights if len(weight.shape) < 2])
    return optimizer
