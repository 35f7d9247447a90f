"""Any number of labels per image: a sigmoid per label, ranked by mean average precision."""

import logging
from collections.abc import Mapping, Sequence
from itertools import compress
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from pipeline.artifacts.dataset import Targets
from pipeline.artifacts.labels import (
    IGNORED,
    PRESENT,
    LabelMatrix,
    compute_strata,
    encode_labels,
    format_labels,
)
from pipeline.artifacts.scores import LabelOutputs, ScoredPrediction, SplitPredictions
from pipeline.evaluation import label_metrics
from pipeline.evaluation.calibration import Calibration, fit_label_calibration
from pipeline.evaluation.metrics import compute_calibration_error, compute_metrics
from pipeline.evaluation.operating_point import fit_label_threshold
from pipeline.evaluation.paired_tests import SplitScore
from pipeline.evaluation.tasks import base
from pipeline.params.candidate import Candidate
from serving.common.vectors import Vectors
from serving.engine.decision import accept_labels
from serving.errors import UserError
from serving.runtime.model_card import MULTI_LABEL_FORMAT_VERSION, ModelCard

if TYPE_CHECKING:
    from pipeline.models.framework import tf

logger = logging.getLogger(__name__)

# Most probabilities are near 0 and correct, and would hide any miscalibration of the others.
_MIN_MEASURED_PROBABILITY = 0.1
# Enough to tell a useful model from chance, and it bounds the time of the permutation test.
_MAX_CHANCE_SAMPLE_SIZE = 1000


class MultiLabelTask(base.LearningTask):
    """An image is correct if its accepted labels are exactly its labels, apart from IGNORED."""

    score_key = "mean_average_precision"
    score_name = "mean average precision"
    format_version = MULTI_LABEL_FORMAT_VERSION

    def adapt_candidate(self, candidate: Candidate) -> Candidate:
        if candidate.classifier == "prototypes":
            raise UserError(
                "classifier: prototypes requires one label per image, but the dataset is "
                "multi-label: use logistic or sigmoid"
            )
        # The head of `softmax` has one logit per label. The activation is not part of the head.
        is_sigmoid = candidate.classifier == "sigmoid"
        return candidate.model_copy(update={"classifier": "softmax"}) if is_sigmoid else candidate

    def get_strata(self, targets: Targets) -> NDArray[np.int64]:
        return compute_strata(_to_matrix(targets))

    def compute_row_weights(self, targets: Targets, balance_classes: bool) -> Vectors:
        """Uniform, because each label has its own bias and threshold."""
        return np.ones(len(targets), np.float32)

    def compute_losses(self, logits: Vectors, targets: Targets) -> tuple[Vectors, Vectors]:
        is_present, is_scored = targets == PRESENT, targets != IGNORED
        losses = np.logaddexp(0, np.where(is_present, -logits, logits))
        return (losses * is_scored).sum(axis=1), (expit(logits) - is_present) * is_scored

    def check_logits(self, logits: Vectors, targets: Targets) -> NDArray[np.bool_]:
        return np.asarray((((logits > 0) == targets) | (targets == IGNORED)).all(axis=1))

    def score_logits(self, logits: Vectors, targets: Targets) -> float:
        return label_metrics.compute_mean_average_precision(logits, _to_matrix(targets)) or 0.0

    def score_tensors(
        self, logits: tf.Tensor, targets: tf.Tensor, label_smoothing: float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        from pipeline.models.framework import tf

        values = tf.cast(targets, logits.dtype)
        is_ignored = values == IGNORED
        smoothed = tf.nn.relu(values) * (1 - label_smoothing) + label_smoothing / 2
        losses = tf.where(
            is_ignored, 0.0, tf.nn.sigmoid_cross_entropy_with_logits(smoothed, logits)
        )
        is_correct = is_ignored | ((logits > 0) == (values == PRESENT))
        return tf.reduce_sum(losses, axis=1), tf.reduce_all(is_correct, axis=1)

    def fit_calibration(self, logits: Vectors, targets: Targets) -> Calibration:
        return fit_label_calibration(logits, _to_matrix(targets))

    def activate(self, logits: Vectors) -> Vectors:
        return expit(logits)

    def activate_tensor(self, logits: tf.Tensor) -> tf.Tensor:
        from pipeline.models.framework import tf

        return tf.sigmoid(logits)

    def fit_label_thresholds(
        self, probabilities: Vectors, targets: Targets, target_precision: float | None
    ) -> list[float]:
        points = [
            fit_label_threshold(column[y != IGNORED], y[y != IGNORED] == PRESENT, target_precision)
            for column, y in zip(probabilities.T, targets.T, strict=True)
        ]
        if target_precision and (count := sum(not point.is_verified for point in points)):
            logger.warning(
                "No threshold shows export.target_precision=%g for %d of %d labels on %d held-out "
                "images. Their thresholds rely on the model's calibration.",
                *(target_precision, count, len(points), len(targets)),
            )
        return [point.threshold for point in points]

    def retain_outputs(self, probabilities: Vectors) -> Vectors:
        return probabilities

    def build_predictions(
        self,
        answers: Sequence[ScoredPrediction],
        images: Sequence[base.LabelledImage],
        retained_outputs: Sequence[Vectors],
        card: ModelCard,
    ) -> SplitPredictions:
        """A prediction's label is the text of a label set, and its confidence is the set's."""
        labels, thresholds = card.labels, card.label_thresholds or []
        probabilities = np.vstack([np.empty((0, len(labels)), np.float32), *retained_outputs])
        targets = encode_labels(labels, [(i.label_names, i.ignored_labels) for i in images])
        is_accepted = accept_labels(probabilities, thresholds)
        likelihoods = np.where(is_accepted, probabilities, 1 - probabilities)
        confidences = likelihoods.prod(axis=1, where=targets != IGNORED)
        min_similarity = -np.inf if card.unknown_threshold is None else card.unknown_threshold
        completed = [
            answer._replace(
                label=format_labels(compress(labels, row == PRESENT)),
                predicted_label=format_labels(compress(labels, accepted & (row != IGNORED))),
                confidence=round(float(confidence), 4),
                is_unknown=not accepted.any()
                or (
                    answer.similarity_score is not None and answer.similarity_score < min_similarity
                ),
            )
            for answer, row, accepted, confidence in zip(
                answers, targets, is_accepted, confidences, strict=True
            )
        ]
        outputs = LabelOutputs(
            labels=labels, thresholds=thresholds, probabilities=probabilities, targets=targets
        )
        return SplitPredictions(
            answers=completed, unknown_threshold=card.unknown_threshold, label_outputs=outputs
        )

    def compute_score(self, predictions: SplitPredictions) -> float:
        outputs = _get_outputs(predictions)
        return self.score_logits(outputs.probabilities, outputs.targets)

    def compute_metrics(self, predictions: SplitPredictions) -> dict[str, float | None]:
        metrics, outputs = compute_metrics(predictions), _get_outputs(predictions)
        if not predictions.answers:
            return {self.score_key: None, **metrics}
        del metrics["balanced_accuracy"]
        jackknife = label_metrics.compute_jackknife(outputs.probabilities, outputs.targets)
        score = low = high = None
        if jackknife:
            score = jackknife.score
            error = label_metrics.estimate_standard_error(
                jackknife.replicates, len(outputs.targets)
            )
            margin = NormalDist().inv_cdf(0.975) * error
            low, high = max(0.0, score - margin), min(1.0, score + margin)
        probabilities, is_present = self.list_decisions(predictions)
        metrics = {
            self.score_key: score,
            f"{self.score_key}_low": low,
            f"{self.score_key}_high": high,
            **label_metrics.compute_f1_scores(outputs),
            **metrics,
            "calibration_error": (
                compute_calibration_error(probabilities, is_present) if len(is_present) else None
            ),
        }
        return {key: value and round(value, 6) for key, value in metrics.items()}

    def compute_class_metrics(
        self, predictions: SplitPredictions, labels: Sequence[str]
    ) -> list[label_metrics.LabelMetrics]:
        return label_metrics.compute_label_metrics(_get_outputs(predictions))

    def list_decisions(self, predictions: SplitPredictions) -> tuple[Vectors, NDArray[np.bool_]]:
        outputs = _get_outputs(predictions)
        is_measured = outputs.probabilities >= _MIN_MEASURED_PROBABILITY
        is_measured &= outputs.targets != IGNORED
        return outputs.probabilities[is_measured], outputs.targets[is_measured] == PRESENT

    def summarize_outputs(
        self, is_correct: NDArray[np.bool_], outputs: Vectors, targets: Targets
    ) -> SplitScore:
        return SplitScore(is_correct, label_metrics.compute_jackknife(outputs, _to_matrix(targets)))

    def summarize_predictions(self, predictions: SplitPredictions) -> SplitScore:
        outputs = _get_outputs(predictions)
        return self.summarize_outputs(
            predictions.is_correct, outputs.probabilities, outputs.targets
        )

    def describe_chance_level(
        self, splits: Sequence[SplitPredictions], group_by_path: Mapping[str, str | None]
    ) -> str | None:
        """Chance is the mean average precision of the same predictions in random order."""
        rows = base.find_distinct_rows([a for s in splits for a in s.answers], group_by_path)
        rows = rows[:: len(rows) // _MAX_CHANCE_SAMPLE_SIZE + 1]
        probabilities = np.vstack([_get_outputs(split).probabilities for split in splits])[rows]
        targets = np.vstack([_get_outputs(split).targets for split in splits])[rows]
        score = label_metrics.compute_mean_average_precision(probabilities, targets)
        if score is None or len(rows) < base.MIN_CHANCE_SAMPLE_SIZE:
            return None
        chance_scores = label_metrics.compute_chance_scores(probabilities, targets)
        p_value = (1 + (chance_scores >= score).sum()) / (1 + len(chance_scores))
        if p_value < base.CHANCE_SIGNIFICANCE:
            return None
        result = f"its {self.score_name} is {score:.1%} on"
        return base.format_chance_warning(result, len(rows), chance_scores.mean())


def _to_matrix(targets: Targets) -> LabelMatrix:
    return np.asarray(targets, np.int8)


def _get_outputs(predictions: SplitPredictions) -> LabelOutputs:
    assert predictions.label_outputs is not None
    return predictions.label_outputs
