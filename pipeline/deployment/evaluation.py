"""`facecli evaluate`: a model's metrics on labelled images that it has not seen."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.datasets.readers.dispatch import collect_labels
from pipeline.datasets.samples import Sample
from pipeline.deployment.sample_scoring import ScoredSample, collect_predictions, score_samples
from pipeline.deployment.training_overlap import (
    OverlapCheck,
    TrainingImages,
    load_project_dataset,
)
from pipeline.evaluation.error_analysis import find_confident_errors
from pipeline.evaluation.paired_tests import summarize_paired_test
from pipeline.evaluation.tasks import get_task
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import ImportPlan, inspect_data
from serving.common.files import compute_cache_key
from serving.common.names import format_names
from serving.common.project import Project
from serving.errors import UserError
from serving.predictor import Predictor
from serving.runtime.model_card import ModelCard

logger = logging.getLogger(__name__)

UNKNOWN_LABEL = "(unknown)"

_MIN_IMAGE_COUNT = 2
_MAX_LISTED_ERRORS = 20


@dataclass(frozen=True)
class Evaluation:
    predictions: SplitPredictions
    baseline: SplitPredictions | None
    labels: list[str]
    excluded_counts: dict[str, int]
    overlap_check: OverlapCheck
    data_hash: str
    data: ImportPlan  # keeps the files of an extracted archive alive

    def as_dict(self) -> dict[str, Any]:
        """Return the result of `--json`. It starts with the keys of `test` in metrics.json."""
        errors = find_confident_errors(self.predictions)[:_MAX_LISTED_ERRORS]
        error_fields = ("path", "label", "predicted_label", "confidence")
        task = get_task(self.predictions)
        classes = task.compute_class_metrics(self.predictions, self.labels)
        baseline = self.baseline and {
            **task.compute_metrics(self.baseline),
            **summarize_paired_test(
                *map(task.summarize_predictions, (self.predictions, self.baseline))
            ),
        }
        return {
            **task.compute_metrics(self.predictions),
            "excluded": self.excluded_counts,
            "overlap_check": self.overlap_check,
            "classes": [metrics._asdict() for metrics in classes],
            "worst_errors": [{key: getattr(e, key) for key in error_fields} for e in errors],
            "baseline": baseline,
        }


def evaluate_data(
    project: Project, data_path: Path, model: Predictor, baseline: Predictor | None
) -> Evaluation:
    """Score both models on the images in `data_path` that neither has seen."""
    if baseline and baseline.card.is_multi_label != model.card.is_multi_label:
        raise UserError(
            f"{baseline.path}: cannot be compared with {model.path}: only one is multi-label"
        )
    data = _read_data(data_path, model.card)
    samples = [sample for sample in data.samples if not sample.problem]
    predictors = [model, baseline] if baseline else [model]
    for predictor in predictors:
        _require_shared_labels(predictor, samples, data_path)
    results = [list(score_samples(predictor, samples)) for predictor in predictors]
    rows = []  # per readable image, one ScoredSample per model
    samples_by_path = {}
    for sample, *row in zip(samples, *results, strict=True):
        if errors := [result for result in row if isinstance(result, str)]:
            logger.warning("Skipped: %s (%s)", sample.path, errors[0])
        else:
            rows.append(row)
            samples_by_path[sample.path] = sample

    dataset = load_project_dataset(project)
    trained, duplicates, checks = set(), set(), []
    for index, predictor in enumerate(predictors):
        images, scored = TrainingImages.from_model(predictor, dataset), [row[index] for row in rows]
        trained |= {sample.sha256 for sample in scored if images.contains(sample.sha256)}
        model_duplicates, check = images.find_duplicates(scored, dataset)
        duplicates |= model_duplicates
        checks.append(check)
    duplicates -= trained
    hashes = [row[0].sha256 for row in rows]
    excluded_counts = {
        "training_images": sum(sha256 in trained for sha256 in hashes),
        "duplicates": sum(sha256 in duplicates for sha256 in hashes),
        "unreadable": len(data.samples) - len(rows),
    }
    rows = [row for row in rows if not (row[0].sha256 in trained or row[0].sha256 in duplicates)]
    if len(rows) < _MIN_IMAGE_COUNT:
        counts = ", ".join(f"{key}={count}" for key, count in excluded_counts.items())
        raise UserError(
            f"{data_path}: {len(rows)} usable image(s), but at least {_MIN_IMAGE_COUNT} that the "
            f"model has not seen are required; excluded: {counts}"
        )

    scored_samples = [samples_by_path[row[0].prediction.path] for row in rows]
    predictions = [
        _collect_predictions(predictor.card, [row[index] for row in rows], scored_samples)
        for index, predictor in enumerate(predictors)
    ]
    labels = {prediction.label for prediction in predictions[0].answers}
    labels |= {p.predicted_label for p in predictions[0].answers if p.predicted_label}
    return Evaluation(
        predictions=predictions[0],
        baseline=predictions[1] if baseline else None,
        labels=sorted(labels),
        excluded_counts=excluded_counts,
        overlap_check=max(checks, key=get_args(OverlapCheck.__value__).index),
        data_hash=compute_cache_key([(row[0].sha256, row[0].prediction.label) for row in rows]),
        data=data,
    )


def _read_data(data_path: Path, card: ModelCard) -> ImportPlan:
    """Read `data_path` as the model's kind of data. Reject several labels if it predicts one."""
    config = Preprocess(multi_label=card.is_multi_label)
    data = inspect_data(data_path, config, 1, has_faces=bool(card.faces))
    if card.is_multi_label or card.faces:
        return data
    model_labels, paths = set(card.labels), set()
    for sample in (sample for sample in data.samples if not sample.problem):
        is_list = sample.label not in model_labels and any(
            part.strip(" '\"[]") in model_labels for part in re.split("[;|,]", sample.label or "")
        )
        if is_list or sample.path in paths:
            raise UserError(
                f"{data_path}: lists several labels for {sample.path}, but the model predicts one "
                "label per image: use a multi-label model, or single-label data"
            )
        paths.add(sample.path)
    return data


def _require_shared_labels(predictor: Predictor, samples: Sequence[Sample], path: Path) -> None:
    labels = collect_labels(samples)
    if labels.isdisjoint(predictor.card.labels):
        raise UserError(
            f"{path}: none of its labels ({format_names(sorted(labels))}) is a label of "
            f"{predictor.path} ({format_names(predictor.card.labels)})"
        )


def _collect_predictions(
    card: ModelCard, scored: Sequence[ScoredSample], samples: Sequence[Sample]
) -> SplitPredictions:
    """For a label that a single-label model lacks, the correct prediction is unknown."""
    model_labels = set(card.labels)
    if card.is_multi_label:
        return collect_predictions(card, scored, _ignore_unused_labels(samples, model_labels))

    def replace_foreign_label(prediction: ScoredPrediction) -> ScoredPrediction:
        if prediction.label in model_labels:
            return prediction
        predicted_label = UNKNOWN_LABEL if prediction.is_unknown else prediction.predicted_label
        return prediction._replace(label=UNKNOWN_LABEL, predicted_label=predicted_label)

    answers = [replace_foreign_label(sample.prediction) for sample in scored]
    return SplitPredictions(answers=answers, unknown_threshold=card.unknown_threshold)


def _ignore_unused_labels(samples: Sequence[Sample], model_labels: set[str]) -> list[Sample]:
    """A label that no image has may never have been annotated, so it is not taken as absent."""
    labels = collect_labels(samples)
    if unused := model_labels - labels:
        logger.warning("Not scored, because no image has them: %s.", format_names(sorted(unused)))
    if foreign := labels - model_labels:
        logger.warning(
            "Not scored, because the model lacks them: %s.", format_names(sorted(foreign))
        )
    return [s.with_labels(s.label_names, [*s.ignored_labels, *unused]) for s in samples]
