"""The decision rule, from a model's outputs to predictions. Evaluation applies it too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serving.common.geometry import Box
from serving.common.predictions import TOP_K, LabelScore, Prediction
from serving.common.vectors import Vectors
from serving.errors import UserError
from serving.faces.quality import is_usable_face
from serving.runtime.model_card import ModelCard

# The margin over `unknown_threshold` at which a label goes to a second face of the same image.
_SECOND_MATCH_MARGIN = 0.1


@dataclass(frozen=True)
class DecisionRule:
    """Labels each row with its most probable class, or rejects it as unknown."""

    labels: Sequence[str]
    unknown_threshold: float | None = None
    min_face_size: int = 0
    min_confidence: float = 0
    allow_unknown: bool = True

    @staticmethod
    def from_card(
        card: ModelCard, allow_unknown: bool = True, min_confidence: float | None = None
    ) -> DecisionRule:
        """`min_confidence` overrides the card's thresholds, and applies even without unknown."""
        label_thresholds = card.label_thresholds
        if min_confidence is not None:
            label_thresholds = label_thresholds and [min_confidence] * len(card.labels)
        else:
            min_confidence = (allow_unknown and card.confidence_threshold) or 0
        if not 0 <= min_confidence <= 1:
            raise UserError(f"min_confidence must be between 0 and 1, got {min_confidence}")
        if label_thresholds:
            return MultiLabelRule(
                card.labels,
                card.unknown_threshold,
                min_confidence=min_confidence,
                allow_unknown=allow_unknown,
                label_thresholds=label_thresholds,
            )
        min_face_size = card.faces.min_size if card.faces else 0
        return DecisionRule(
            card.labels, card.unknown_threshold, min_face_size, min_confidence, allow_unknown
        )

    def apply(
        self,
        images: Sequence[tuple[str, Sequence[Box | None]]],
        probabilities: Vectors,
        similarities: Sequence[float],
        qualities: Sequence[float] | None = None,
    ) -> list[list[Prediction]]:
        """Return the predictions of each image, given as its name and a box per output row.

        A whole-image model has one row per image, whose box is None.
        """
        rankings = self._rank_labels(probabilities)
        qualities = [1.0] * len(rankings) if qualities is None else qualities
        predictions, start = [], 0
        for name, boxes in images:
            rows = slice(start, start + len(boxes))
            predictions.append(
                self._decide_image(name, boxes, rankings[rows], similarities[rows], qualities[rows])
            )
            start = rows.stop
        return predictions

    def _rank_labels(self, probabilities: Vectors) -> list[tuple[LabelScore, ...]]:
        # For the whole batch at once, because NumPy's call overhead dominates for tiny images.
        top_indices = (-probabilities).argsort(kind="stable")[:, :TOP_K]
        confidences = round_confidences(np.take_along_axis(probabilities, top_indices, axis=1))
        return [
            tuple(map(LabelScore, [self.labels[index] for index in indices], row, strict=True))
            for indices, row in zip(top_indices.tolist(), confidences.tolist(), strict=True)
        ]

    def _decide_image(
        self,
        name: str,
        boxes: Sequence[Box | None],
        rankings: Sequence[tuple[LabelScore, ...]],
        similarities: Sequence[float],
        qualities: Sequence[float],
    ) -> list[Prediction]:
        if not boxes:
            return [Prediction(name, "no_face")]
        # A weak second match is usually a relative. A clear one is a mirror or a collage.
        best_rows: dict[str, int] = {}
        clear_rows = set()
        for row, (box, similarity) in enumerate(zip(boxes, similarities, strict=True)):
            is_usable = box is None or is_usable_face(box, qualities[row], self.min_face_size)
            if is_usable and self.is_known(similarity):
                label = rankings[row][0].label
                if label not in best_rows or similarity > similarities[best_rows[label]]:
                    best_rows[label] = row
                if self._is_clear_match(similarity):
                    clear_rows.add(row)
        return [
            Prediction(name, "ok", top[0].label, top[0].confidence, box, top)
            if top[0].confidence >= self.min_confidence
            and (best_rows.get(top[0].label) == row or row in clear_rows or not self.allow_unknown)
            else Prediction(name, "unknown", None, top[0].confidence, box, top)
            for row, (box, top) in enumerate(zip(boxes, rankings, strict=True))
        ]

    def is_known(self, similarity: float) -> bool:
        return self.unknown_threshold is None or similarity >= self.unknown_threshold

    def _is_clear_match(self, similarity: float) -> bool:
        threshold = self.unknown_threshold
        return threshold is not None and similarity >= threshold + _SECOND_MATCH_MARGIN


@dataclass(frozen=True, kw_only=True)
class MultiLabelRule(DecisionRule):
    """Accepts each label whose probability reaches its threshold. An image has one output row."""

    label_thresholds: Sequence[float]

    def apply(
        self,
        images: Sequence[tuple[str, Sequence[Box | None]]],
        probabilities: Vectors,
        similarities: Sequence[float],
        qualities: Sequence[float] | None = None,
    ) -> list[list[Prediction]]:
        """Return each image's accepted labels, most probable first, or else one unknown."""
        rankings = self._rank_labels(probabilities)
        confidences = round_confidences(probabilities)
        is_accepted = accept_labels(probabilities, self.label_thresholds)
        predictions = []
        for row, ((name, _), top) in enumerate(zip(images, rankings, strict=True)):
            indices = np.flatnonzero(is_accepted[row])
            indices = indices[np.argsort(-probabilities[row, indices], kind="stable")]
            scores = [LabelScore(self.labels[i], float(confidences[row, i])) for i in indices]
            if self.allow_unknown and not self.is_known(similarities[row]):
                scores = []
            elif not (scores or self.allow_unknown) and top[0].confidence >= self.min_confidence:
                scores = [top[0]]
            predictions.append(
                [Prediction(name, "ok", *score, top=top) for score in scores]
                or [Prediction(name, "unknown", None, top[0].confidence, top=top)]
            )
        return predictions


def accept_labels(probabilities: Vectors, label_thresholds: Sequence[float]) -> NDArray[np.bool_]:
    """Compare each column, rounded as it is reported, with its threshold."""
    return round_confidences(probabilities) >= np.asarray(label_thresholds)


def round_confidences(probabilities: Vectors) -> NDArray[np.float64]:
    return probabilities.astype(float).round(4)
