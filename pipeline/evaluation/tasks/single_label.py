"""One label per image: a softmax over the classes, ranked by accuracy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from pipeline.artifacts.dataset import Targets
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.evaluation.calibration import Calibration, fit_temperature
from pipeline.evaluation.error_analysis import ClassMetrics, compute_class_metrics
from pipeline.evaluation.metrics import compute_metrics
from pipeline.evaluation.paired_tests import SplitScore
from pipeline.evaluation.tasks import base
from pipeline.params.candidate import Candidate
from serving.common.vectors import Vectors
from serving.runtime.model_card import FORMAT_VERSION, ModelCard

if TYPE_CHECKING:
    from pipeline.models.framework import tf


class SingleLabelTask(base.LearningTask):
    score_key = score_name = "accuracy"
    format_version = FORMAT_VERSION

    def adapt_candidate(self, candidate: Candidate) -> Candidate:
        return candidate

    def get_strata(self, targets: Targets) -> NDArray[np.int64]:
        return np.asarray(targets, np.int64)

    def compute_row_weights(self, targets: Targets, balance_classes: bool) -> Vectors:
        weights = 1 / np.bincount(targets)[targets] if balance_classes else np.ones(len(targets))
        return (weights / weights.mean()).astype(np.float32)

    def compute_losses(self, logits: Vectors, targets: Targets) -> tuple[Vectors, Vectors]:
        log_probabilities, cells = log_softmax(logits, axis=1), (np.arange(len(targets)), targets)
        gradient = np.exp(log_probabilities)
        gradient[cells] -= 1
        return -log_probabilities[cells], gradient

    def check_logits(self, logits: Vectors, targets: Targets) -> NDArray[np.bool_]:
        return logits.argmax(axis=1) == targets

    def score_logits(self, logits: Vectors, targets: Targets) -> float:
        return float(self.check_logits(logits, targets).sum() / max(1, len(targets)))

    def score_tensors(
        self, logits: tf.Tensor, targets: tf.Tensor, label_smoothing: float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        from pipeline.models.framework import tf

        count = logits.shape[1]
        smoothed = tf.one_hot(targets, count) * (1 - label_smoothing) + label_smoothing / count
        losses = tf.nn.softmax_cross_entropy_with_logits(smoothed, logits)
        return losses, tf.argmax(logits, 1) == targets

    def fit_calibration(self, logits: Vectors, targets: Targets) -> Calibration:
        return Calibration(fit_temperature(logits, self.get_strata(targets)))

    def activate(self, logits: Vectors) -> Vectors:
        return softmax(logits, axis=1)

    def activate_tensor(self, logits: tf.Tensor) -> tf.Tensor:
        from pipeline.models.framework import tf

        return tf.nn.softmax(logits)

    def fit_label_thresholds(
        self, probabilities: Vectors, targets: Targets, target_precision: float | None
    ) -> None:
        return None

    def retain_outputs(self, probabilities: Vectors) -> Vectors:
        return np.empty((len(probabilities), 0), np.float32)

    def build_predictions(
        self,
        answers: Sequence[ScoredPrediction],
        images: Sequence[base.LabelledImage],
        retained_outputs: Sequence[Vectors],
        card: ModelCard,
    ) -> SplitPredictions:
        return SplitPredictions(answers=list(answers), unknown_threshold=card.unknown_threshold)

    def compute_score(self, predictions: SplitPredictions) -> float:
        return float(predictions.is_correct.sum() / max(1, len(predictions.answers)))

    def compute_metrics(self, predictions: SplitPredictions) -> dict[str, float | None]:
        return compute_metrics(predictions)

    def compute_class_metrics(
        self, predictions: SplitPredictions, labels: Sequence[str]
    ) -> list[ClassMetrics]:
        return compute_class_metrics(predictions, labels)

    def list_decisions(self, predictions: SplitPredictions) -> tuple[Vectors, NDArray[np.bool_]]:
        return predictions.confidence, predictions.is_correct

    def summarize_outputs(
        self, is_correct: NDArray[np.bool_], outputs: Vectors, targets: Targets
    ) -> SplitScore:
        return SplitScore(is_correct)

    def summarize_predictions(self, predictions: SplitPredictions) -> SplitScore:
        return SplitScore(predictions.is_correct)

    def describe_chance_level(
        self, splits: Sequence[SplitPredictions], group_by_path: Mapping[str, str | None]
    ) -> str | None:
        """Chance is the accuracy of the same predictions in random order.

        A model that always predicts the largest class is therefore at chance.
        """
        from scipy.stats import binomtest

        answers = [answer for split in splits for answer in split.answers]
        answers = [answers[row] for row in base.find_distinct_rows(answers, group_by_path)]
        if (count := len(answers)) < base.MIN_CHANCE_SAMPLE_SIZE:
            return None
        label_counts = Counter(answer.label for answer in answers)
        chance = sum(label_counts[answer.predicted_label or ""] for answer in answers) / count**2
        correct_count = sum(answer.is_correct for answer in answers)
        if binomtest(correct_count, count, chance, "greater").pvalue < base.CHANCE_SIGNIFICANCE:
            return None
        result = f"it is correct on {correct_count / count:.1%} of"
        return base.format_chance_warning(result, count, chance)
