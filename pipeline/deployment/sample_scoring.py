"""Scoring of labelled samples with a model file, through the preprocessing that training uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.datasets.preprocessing.extraction import (
    ExtractionResult,
    ExtractionSettings,
    TensorExtractor,
)
from pipeline.datasets.preprocessing.face_selection import apply_face_box, find_usable_faces
from pipeline.datasets.preprocessing.thumbnails import create_thumbnails
from pipeline.datasets.samples import Sample
from pipeline.evaluation.scoring import NO_FACE_DECISION, decide_rows
from pipeline.evaluation.tasks import get_task
from serving.common.progress import track_progress
from serving.common.vectors import Vectors
from serving.engine.classification import ClassificationTask
from serving.engine.inputs import Runner
from serving.faces.boxes import select_primary_face
from serving.media.decoding import Pixels
from serving.predictor import Predictor
from serving.runtime.model_card import ModelCard


class ScoredSample(NamedTuple):
    prediction: ScoredPrediction
    sha256: str
    thumbnails: bytes  # of the model's input; empty if no face was found
    outputs: Vectors  # the rows of `LearningTask.retain_outputs`: one, or none without a face


@dataclass(frozen=True)
class _ScoringTask:
    classification: ClassificationTask
    extractor: TensorExtractor

    def __call__(self, runner: Runner, samples: Sequence[Sample]) -> list[ScoredSample | str]:
        results = self.extractor(runner, [(sample.source, sample.box) for sample in samples])
        tensors = list(map(self._select_tensor, samples, results, strict=True))
        outputs = self.classification.score(runner, [t for t in tensors if t is not None])
        decisions = iter(decide_rows(self.classification.rule, *outputs))
        retained = get_task(self.classification.card).retain_outputs(outputs[0])
        scored: list[ScoredSample | str] = []
        for sample, result, tensor in zip(samples, results, tensors, strict=True):
            if isinstance(result, str):
                scored.append(result)
                continue
            decision = NO_FACE_DECISION if tensor is None else next(decisions)
            prediction = ScoredPrediction(sample.path, sample.label or "", *decision)
            thumbnails = b"" if tensor is None else create_thumbnails(tensor)
            row, retained = np.split(retained, [int(tensor is not None)])
            scored.append(ScoredSample(prediction, result.sha256, thumbnails, row))
        return scored

    def _select_tensor(self, sample: Sample, result: ExtractionResult | str) -> Pixels | None:
        if isinstance(result, str):
            return None
        card = self.classification.card
        tensors = np.frombuffer(result.pixels, np.uint8).reshape(-1, *card.shape)
        if not card.faces:
            return tensors[0]
        indices = find_usable_faces(result, sample.box, card.crop, card.faces.min_size).indices
        boxes = [result.boxes[index] for index in indices]
        return tensors[indices[select_primary_face(boxes, result.image_size)]] if boxes else None


def collect_predictions(
    card: ModelCard, scored: Sequence[ScoredSample], samples: Sequence[Sample]
) -> SplitPredictions:
    """Combine the results of `score_samples` with the labels of their `samples`."""
    answers, outputs = [row.prediction for row in scored], [row.outputs for row in scored]
    return get_task(card).build_predictions(answers, samples, outputs, card)


def score_samples(predictor: Predictor, samples: Sequence[Sample]) -> Iterator[ScoredSample | str]:
    """Yield each sample's prediction, or the reason why it cannot be read."""
    card, encoder = predictor.card, predictor.task.face_encoder
    settings = ExtractionSettings(card.shape, card.resize, card.crop, with_thumbnails=False)
    task = _ScoringTask(
        predictor.task, TensorExtractor(settings, encoder.detector if encoder else None)
    )
    with track_progress("Evaluating", len(samples)) as advance:
        for result in predictor.engine.map(
            task, map(apply_face_box, samples) if encoder else samples
        ):
            advance(1)
            yield result
