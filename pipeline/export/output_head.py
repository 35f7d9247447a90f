"""The head of the exported graph: calibrated probabilities and the similarity score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray

from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.tasks import LearningTask
from pipeline.features.folding import MAX_FEATURE_WIDTH, get_folding_signs
from pipeline.models.conversion import convert_function
from pipeline.models.framework import keras, tf, use_true_float32
from serving.common.vectors import Vectors, l2_normalize, sum_by_class
from serving.runtime.model_card import EMBEDDING, PROBABILITIES, SIMILARITY

_MAX_NEIGHBOR_COUNT = 8
# In a small class, the second-nearest image is already much farther than the nearest.
_IMAGES_PER_NEIGHBOR = 5
# Subtracting the whole mean would give near-identical features arbitrary directions.
_CENTERING_FRACTION = 0.8
_CHUNK_SIZE = 512


@dataclass(frozen=True)
class SimilarityScorer:
    """Computes the mean cosine similarity between features and their nearest exemplars."""

    exemplars: Vectors  # unit vectors
    neighbor_count: int = 1
    # Subtracted first, so that the component that all training images share counts for less.
    center: Vectors | None = None
    group_ids: Sequence[str] = ()  # the duplicate group of each exemplar

    @classmethod
    def from_features(
        cls, features: Vectors, classes: NDArray[np.int64], group_ids: Sequence[str] = ()
    ) -> Self:
        """Use the folded `features` of training images as exemplars."""
        counts = np.bincount(classes)
        class_sums = sum_by_class(features, classes, len(counts))[counts > 0]
        class_means = class_sums / counts[counts > 0, None]
        center = _CENTERING_FRACTION * class_means.mean(axis=0, dtype=np.float32)
        # At most the size of the smallest class, or all of its images would get low scores.
        neighbor_count = min(np.median(counts) // _IMAGES_PER_NEIGHBOR, counts[counts > 0].min())
        exemplars = l2_normalize(l2_normalize(features) - center)
        return cls(
            exemplars, int(np.clip(neighbor_count, 1, _MAX_NEIGHBOR_COUNT)), center, group_ids
        )

    def __call__(self, features: tf.Tensor, exemplars: tf.Tensor) -> tf.Tensor:
        """Return one score per row. `exemplars` is `self.exemplars` or a placeholder for it."""
        if (width := features.shape[1]) > self.exemplars.shape[1]:
            signs = get_folding_signs(width)
            padded = tf.pad(features, [(0, 0), (0, signs.size - width)])
            features = tf.reduce_sum(
                tf.reshape(padded, [-1, len(signs), MAX_FEATURE_WIDTH]) * signs, axis=1
            )
        directions = tf.math.l2_normalize(features, axis=1)
        if self.center is not None:
            directions = tf.math.l2_normalize(directions - self.center, axis=1)
        cosines = tf.matmul(directions, exemplars, transpose_b=True)
        return tf.reduce_mean(tf.math.top_k(cosines, self.neighbor_count).values, axis=1)

    def compute_leave_one_out_scores(
        self, features: Vectors, group_ids: Sequence[str]
    ) -> NDArray[np.float32]:
        """Score folded `features` without the exemplars of their own duplicate group.

        A row with fewer than `neighbor_count` other exemplars gets NaN.
        """
        _, group_indices = np.unique([*group_ids, *self.group_ids], return_inverse=True)
        groups, exemplar_groups = np.split(group_indices, [len(group_ids)])
        directions = l2_normalize(features)
        if self.center is not None:
            directions = l2_normalize(directions - self.center)
        chunks = []
        for rows in np.array_split(np.arange(len(features)), len(features) // _CHUNK_SIZE + 1):
            cosines = directions[rows] @ self.exemplars.T
            cosines[groups[rows, None] == exemplar_groups] = -np.inf
            chunks.append(np.sort(cosines, axis=1)[:, -self.neighbor_count :].mean(axis=1))
        scores = np.concatenate(chunks)
        return np.where(np.isfinite(scores), scores, np.nan)


@dataclass(frozen=True)
class OutputHead:
    head: keras.Model
    task: LearningTask
    calibration: Calibration
    scorer: SimilarityScorer

    def __call__(self, embeddings: tf.Tensor, exemplars: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, features = self.head(embeddings)
        return {
            PROBABILITIES: self.task.activate_tensor(self.calibration.apply(logits)),
            SIMILARITY: self.scorer(features, exemplars),
        }

    def compute_outputs(self, embeddings: Vectors) -> dict[str, NDArray[np.float32]]:
        """Return the outputs by name, computed by TensorFlow in true float32."""
        with use_true_float32():
            outputs = self(embeddings, self.scorer.exemplars)
        return {name: output.numpy() for name, output in outputs.items()}

    def to_onnx(self) -> onnx.ModelProto:
        # The converter copies each constant dozens of times, so the exemplars are added afterwards.
        exemplars = self.scorer.exemplars
        model = convert_function(
            self.__call__,
            tf.TensorSpec(self.head.input_shape, tf.float32, EMBEDDING),
            tf.TensorSpec(exemplars.shape, tf.float32, "references"),
        )
        name = model.graph.input.pop().name
        model.graph.initializer.append(onnx.numpy_helper.from_array(exemplars, name))
        return model
