"""Training and validation steps as TensorFlow graphs, distributed over the model's devices."""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.artifacts.dataset import Targets
from pipeline.evaluation.tasks import LearningTask
from pipeline.models.framework import keras, tf
from pipeline.params.candidate import Candidate
from pipeline.training.data_loaders import Batch
from pipeline.training.optimizers import Optimizer


class StepRunner:
    """Runs `model`, which outputs logits. `pretrained_weights` train at `fine_tune_rate`."""

    def __init__(
        self,
        model: keras.Model,
        candidate: Candidate,
        task: LearningTask,
        targets: Targets,
        pretrained_weights: Sequence[keras.Variable],
    ) -> None:
        self._model, self._task = model, task
        self._label_smoothing = candidate.label_smoothing
        self._strategy = tf.distribute.get_strategy()
        self._optimizer = Optimizer(candidate, model, pretrained_weights)
        self.variables = model.variables + self._optimizer.variables
        signature = [
            tf.TensorSpec(model.input_shape, model.inputs[0].dtype),
            tf.TensorSpec([None, *targets.shape[1:]], targets.dtype),
        ]
        self._train_function = tf.function(self._train_replicas, autograph=False)
        self._score_function = tf.function(self._score_replicas, signature, autograph=False)

    def train_batch(self, batch: Batch, rate_factor: float) -> list[float]:
        """Update the weights, and return the batch's mean loss and accuracy."""
        return self._train_function(*batch, np.array(rate_factor, np.float32)).numpy().tolist()

    def score_batch(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each example's loss, whether its prediction is correct, and its logits."""
        rows = self._score_function(*batch).numpy()
        # A view of the losses would keep the logits in memory.
        return rows[:, 0].copy(), rows[:, 1].astype(bool), rows[:, 2:]

    def _train_replicas(
        self, inputs: tf.Tensor, targets: tf.Tensor, rate_factor: tf.Tensor
    ) -> tf.Tensor:
        self._optimizer.set_rate_factor(rate_factor)

        def train_replica(replica_inputs: tf.Tensor, replica_targets: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                logits = self._model(replica_inputs, training=True)
                scores = self._compute_scores(logits, replica_targets)
                # The replicas' gradients are summed, so each divides by the global batch size.
                loss = self._optimizer.scale_loss(tf.reduce_sum(scores[:, 0]) / targets.shape[0])
            self._optimizer.apply_gradients(tape.gradient(loss, self._model.trainable_variables))
            return scores

        return tf.reduce_mean(self._run_on_replicas(train_replica, inputs, targets), axis=0)

    def _score_replicas(self, inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        def score_replica(replica_inputs: tf.Tensor, replica_targets: tf.Tensor) -> tf.Tensor:
            logits = self._model(replica_inputs, training=False)
            return tf.concat([self._compute_scores(logits, replica_targets), logits], axis=1)

        return self._run_on_replicas(score_replica, inputs, targets)

    def _compute_scores(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        losses, is_correct = self._task.score_tensors(logits, targets, self._label_smoothing)
        return tf.stack([losses, tf.cast(is_correct, "float32")], axis=1)

    def _run_on_replicas(self, function: Callable[..., tf.Tensor], *batch: tf.Tensor) -> tf.Tensor:
        """Run `function` on each replica's slice of `batch`, and concatenate the results."""
        strategy = self._strategy
        replica_count = strategy.num_replicas_in_sync
        if replica_count == 1:
            return function(*batch)
        batch_size = batch[0].shape[0] or tf.shape(batch[0])[0]

        def slice_batch(context: tf.distribute.experimental.ValueContext) -> tuple[tf.Tensor, ...]:
            index = context.replica_id_in_sync_group
            start, end = (batch_size * i // replica_count for i in (index, index + 1))
            return tuple(tensor[start:end] for tensor in batch)

        replica_batches = strategy.experimental_distribute_values_from_function(slice_batch)
        results = strategy.run(function, replica_batches)
        return tf.concat(strategy.experimental_local_results(results), axis=0)
