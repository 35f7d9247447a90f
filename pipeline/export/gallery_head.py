"""The head of a face model: several prototypes per person, and a threshold for each person."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.export.output_head import OutputHead, SimilarityScorer
from pipeline.models.framework import tf
from pipeline.models.network import COSINE_SCALE
from serving.runtime.model_card import PROBABILITIES, SIMILARITY


@dataclass(frozen=True, kw_only=True)
class GalleryScorer(SimilarityScorer):
    """Its exemplars are the prototypes of a `Gallery`."""

    prototype_indices: NDArray[np.int64]
    thresholds: NDArray[np.float64]  # one per person


@dataclass(frozen=True)
class GalleryHead(OutputHead):
    """Lowers the similarity score by the excess of the top person's threshold over the lowest one.

    The model card then needs only the lowest threshold, and any ONNX client applies all of them.
    """

    scorer: GalleryScorer

    def __call__(self, embeddings: tf.Tensor, exemplars: tf.Tensor) -> dict[str, tf.Tensor]:
        cosines = tf.matmul(tf.math.l2_normalize(embeddings, axis=1), exemplars, transpose_b=True)
        scores = tf.reduce_max(tf.gather(cosines, self.scorer.prototype_indices, axis=1), axis=2)
        excesses = (self.scorer.thresholds - self.scorer.thresholds.min()).astype(np.float32)
        top_excesses = tf.gather(excesses, tf.argmax(scores, axis=1))
        return {
            PROBABILITIES: self.task.activate_tensor(self.calibration.apply(COSINE_SCALE * scores)),
            SIMILARITY: tf.reduce_max(scores, axis=1) - top_excesses,
        }
