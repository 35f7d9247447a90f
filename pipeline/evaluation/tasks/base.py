"""The interface of a learning task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.dataset import Targets
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.error_analysis import ClassMetrics
from pipeline.evaluation.label_metrics import LabelMetrics
from pipeline.evaluation.paired_tests import ScoreComparison, SplitScore, compare_scores
from pipeline.params.candidate import Candidate
from serving.common.vectors import Vectors
from serving.runtime.model_card import ModelCard

if TYPE_CHECKING:  # Only training and export may import TensorFlow.
    from pipeline.models.framework import tf

# With fewer images, a useful model would often fail the test against chance.
MIN_CHANCE_SAMPLE_SIZE = 20
# Strict, because the winner is the best of several candidates and settings on most of the images.
CHANCE_SIGNIFICANCE = 0.01


class LabelledImage(Protocol):
    @property
    def label_names(self) -> tuple[str, ...]: ...
    @property
    def ignored_labels(self) -> tuple[str, ...]: ...


class LearningTask(ABC):
    score_key: ClassVar[str]  # the metric by which models are ranked
    score_name: ClassVar[str]
    format_version: ClassVar[int]  # of the model file

    # Targets and loss.

    @abstractmethod
    def adapt_candidate(self, candidate: Candidate) -> Candidate:
        """Return the candidate to build the head from. Raise `UserError` if it is unsuitable."""

    @abstractmethod
    def get_strata(self, targets: Targets) -> NDArray[np.int64]:
        """Return one index per image, over which folds are stratified."""

    @abstractmethod
    def compute_row_weights(self, targets: Targets, balance_classes: bool) -> Vectors:
        """Return each image's weight in a logistic regression. The mean is 1."""

    @abstractmethod
    def compute_losses(self, logits: Vectors, targets: Targets) -> tuple[Vectors, Vectors]:
        """Return each image's negative log-likelihood, and its gradient by the logits."""

    @abstractmethod
    def check_logits(self, logits: Vectors, targets: Targets) -> NDArray[np.bool_]:
        """Return whether each image is predicted correctly, before calibration."""

    @abstractmethod
    def score_logits(self, logits: Vectors, targets: Targets) -> float:
        """Return the metric `score_key`, or 0 if it cannot be measured."""

    @abstractmethod
    def score_tensors(
        self, logits: tf.Tensor, targets: tf.Tensor, label_smoothing: float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return each image's loss and `check_logits`, in TensorFlow."""

    # Activation and decision rule.

    @abstractmethod
    def fit_calibration(self, logits: Vectors, targets: Targets) -> Calibration:
        """Fit the calibration to held-out `logits`."""

    @abstractmethod
    def activate(self, logits: Vectors) -> Vectors:
        """Return the probabilities of calibrated `logits`."""

    @abstractmethod
    def activate_tensor(self, logits: tf.Tensor) -> tf.Tensor:
        """Compute `activate` in TensorFlow."""

    @abstractmethod
    def fit_label_thresholds(
        self, probabilities: Vectors, targets: Targets, target_precision: float | None
    ) -> list[float] | None:
        """Fit the card's `label_thresholds` to held-out `probabilities`."""

    @abstractmethod
    def retain_outputs(self, probabilities: Vectors) -> Vectors:
        """Return the columns that a split's score needs besides its top-1 predictions."""

    @abstractmethod
    def build_predictions(
        self,
        answers: Sequence[ScoredPrediction],
        images: Sequence[LabelledImage],
        retained_outputs: Sequence[Vectors],
        card: ModelCard,
    ) -> SplitPredictions:
        """Complete each image's top-1 prediction. `retained_outputs` may be in several chunks."""

    # Metrics.

    @abstractmethod
    def compute_score(self, predictions: SplitPredictions) -> float:
        """Return `score_logits` for a split."""

    @abstractmethod
    def compute_metrics(self, predictions: SplitPredictions) -> dict[str, float | None]:
        """Return a split's entry in metrics.json."""

    @abstractmethod
    def compute_class_metrics(
        self, predictions: SplitPredictions, labels: Sequence[str]
    ) -> Sequence[ClassMetrics | LabelMetrics]:
        """Return each label's metrics, worst first."""

    @abstractmethod
    def list_decisions(self, predictions: SplitPredictions) -> tuple[Vectors, NDArray[np.bool_]]:
        """Return the probabilities whose calibration is measured, and whether each came true."""

    @abstractmethod
    def summarize_outputs(
        self, is_correct: NDArray[np.bool_], outputs: Vectors, targets: Targets
    ) -> SplitScore:
        """Score the logits or probabilities of at least one image."""

    @abstractmethod
    def summarize_predictions(self, predictions: SplitPredictions) -> SplitScore:
        """Return `summarize_outputs` for a split."""

    def compare(self, predictions: SplitPredictions, baseline: SplitPredictions) -> ScoreComparison:
        """Compare the scores on at least one image."""
        return compare_scores(*map(self.summarize_predictions, (predictions, baseline)))

    @abstractmethod
    def describe_chance_level(
        self, splits: Sequence[SplitPredictions], group_by_path: Mapping[str, str | None]
    ) -> str | None:
        """Return a warning if held-out predictions are not significantly better than chance."""


def find_distinct_rows(
    answers: Sequence[ScoredPrediction], group_by_path: Mapping[str, str | None]
) -> list[int]:
    """Return the index of one prediction per duplicate group."""
    rows = {group_by_path.get(p.path) or p.path: row for row, p in enumerate(answers)}
    return list(rows.values())


def format_chance_warning(result: str, image_count: int, chance: float) -> str:
    return (
        f"The model is no better than chance: {result} {image_count:,} distinct held-out images, "
        f"which is not significantly above {chance:.1%}. "
        "Check that the labels describe the images, or add images."
    )
