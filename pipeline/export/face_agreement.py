"""Compare a quantized face embedder with its float32 original on labeled faces."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.common.vectors import Vectors, l2_normalize, sum_by_class

_CHUNK_SIZE = 4096


class FaceAgreement(NamedTuple):
    mean_cosine: float  # between the two embeddings of a face
    accuracy_loss: float  # the larger of the losses before and after the unknown threshold
    false_accept_increase: float


def measure_face_agreement(
    float_embeddings: Vectors,
    int8_embeddings: Vectors,
    classes: NDArray[np.int64],
    threshold: float,
) -> FaceAgreement:
    """Score both sets of unit vectors against the float32 mean of each person.

    Each face is left out of its own prototype, so training faces are valid queries. It is also an
    impostor for every other class.
    """
    class_sums = sum_by_class(float_embeddings, classes, int(classes.max()) + 1)
    prototypes = l2_normalize(class_sums)
    leave_one_out_prototypes = l2_normalize(class_sums[classes] - float_embeddings)
    has_other_faces = np.bincount(classes)[classes] > 1

    def compute_rates(embeddings: Vectors) -> NDArray[np.float64]:
        """Return the top-1 accuracy, the accuracy after `threshold`, and the false accept rate."""
        impostor_scores = np.empty(len(classes), np.float32)
        for start in range(0, len(classes), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            scores = embeddings[chunk] @ prototypes.T
            scores[np.arange(len(scores)), classes[chunk]] = -1
            impostor_scores[chunk] = scores.max(axis=1)
        genuine_scores = (embeddings * leave_one_out_prototypes).sum(axis=1)
        is_correct = has_other_faces & (genuine_scores > impostor_scores)
        is_accepted = is_correct & (genuine_scores >= threshold)
        accuracies = np.sum([is_correct, is_accepted], axis=1) / max(1, int(has_other_faces.sum()))
        return np.append(accuracies, np.mean(impostor_scores >= threshold))

    *accuracy_changes, false_accept_change = compute_rates(int8_embeddings) - compute_rates(
        float_embeddings
    )
    return FaceAgreement(
        float((float_embeddings * int8_embeddings).sum(axis=1).mean()),
        max(0.0, -float(min(accuracy_changes))),
        max(0.0, float(false_accept_change)),
    )
