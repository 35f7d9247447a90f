"""Comparison of models from different data versions, on test images that none has trained on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.artifacts.dataset import Dataset, ManifestEntry
from pipeline.artifacts.labels import encode_labels
from pipeline.datasets.samples import Sample
from pipeline.deployment.sample_scoring import collect_predictions, score_samples
from pipeline.deployment.training_overlap import TrainingImages, load_project_dataset
from pipeline.evaluation.paired_tests import SplitScore, compare_scores, convert_to_common_metric
from pipeline.evaluation.tasks import MULTI_LABEL
from pipeline.params.loading import load_project_params
from pipeline.paths import DATA
from pipeline.scaffold.data_import import inspect_data
from serving.common.project import Project
from serving.common.tables import format_score
from serving.common.vectors import Vectors
from serving.errors import UserError
from serving.predictor import Predictor
from serving.runtime.model_reference import PROBABILITY_DTYPE, to_image_id


class NotComparableError(UserError):
    """There are no labelled images that all the models are known not to have seen."""


def score_on_held_out(project: Project, model_paths: Sequence[Path]) -> list[SplitScore]:
    """Return each model's score on the project's test images that are held out from all.

    For an image that a model saw only in its refit, its prediction before the refit is used.
    """
    dataset = load_project_dataset(project)
    if dataset is None:
        raise NotComparableError("build/dataset is missing: run `dvc repro` or `dvc pull`")
    predictors = [Predictor(path) for path in model_paths]
    training_images = [TrainingImages.from_model(predictor, dataset) for predictor in predictors]
    entries = dataset.get_entries("test")
    # A model file stores one held-out prediction per image, so several faces cannot be matched.
    face_counts = Counter(entry.path for entry in entries)
    entries = [entry for entry in entries if face_counts[entry.path] == 1]
    for predictor, images in zip(predictors, training_images, strict=True):
        entries = _select_held_out(entries, predictor, images, dataset)
    if not entries:
        raise NotComparableError("no test image is known to be held out from all the models")

    data = inspect_data(project.root / DATA, load_project_params(project).preprocess)
    samples = {sample.path: sample for sample in data.samples}
    scores = [
        _score_model(predictor, images, entries, samples, dataset)
        for predictor, images in zip(predictors, training_images, strict=True)
    ]
    return convert_to_common_metric(scores)


def check_promotion(project: Project, challenger: Path, champion: Path) -> str:
    """Describe the comparison. Raise `UserError` if the challenger is significantly worse."""
    challenger_score, champion_score = score_on_held_out(project, [challenger, champion])
    significance = load_project_params(project).select.significance
    p_value = compare_scores(champion_score, challenger_score).p_value
    summary = (
        f"{_format_split_score(challenger_score)} against the champion's "
        f"{_format_split_score(champion_score)} on "
        f"{len(champion_score.is_correct)} held-out images (p = {p_value:.2g} for being worse)"
    )
    if p_value < significance:
        raise UserError(f"rejected: it scores {summary}; pass --force to promote it anyway")
    return f"It scores {summary}."


def _format_split_score(score: SplitScore) -> str:
    return format_score(score.is_correct.mean(), score.value if score.jackknife else None)


def _select_held_out(
    entries: list[ManifestEntry], predictor: Predictor, images: TrainingImages, dataset: Dataset
) -> list[ManifestEntry]:
    if images.image_ids is None:
        # Images keep their split across data versions, so only a refit can have seen a test image.
        return [] if predictor.card.faces else entries
    seen_groups = {entry.group for entry in dataset.entries if images.contains(entry.sha256)}
    return [
        entry
        for entry in entries
        if entry.group not in seen_groups
        or to_image_id(entry.sha256 or "") in images.held_out_labels
    ]


def _score_model(
    predictor: Predictor,
    training_images: TrainingImages,
    entries: Sequence[ManifestEntry],
    samples: dict[str, Sample],
    dataset: Dataset,
) -> SplitScore:
    labels, probabilities = _predict_images(predictor, training_images, entries, samples)
    image_ids = [to_image_id(entry.sha256 or "") for entry in entries]
    if not labels.keys() >= set(image_ids):
        raise UserError(
            "data/ has changed since build/dataset was made: run `dvc repro` or `dvc checkout`"
        )
    is_correct = np.array([labels[i] == e.label for i, e in zip(image_ids, entries, strict=True)])
    if not (dataset.is_multi_label and probabilities.keys() >= set(image_ids)):
        return SplitScore(is_correct)
    columns = dict(
        zip(predictor.card.labels, np.array([probabilities[i] for i in image_ids]).T, strict=True)
    )
    # For a label that the model lacks, all images are tied, so it scores at chance.
    outputs = np.array([columns.get(label, [0] * len(entries)) for label in dataset.labels]).T
    targets = encode_labels(dataset.labels, [(e.label_names, e.ignored_labels) for e in entries])
    return MULTI_LABEL.summarize_outputs(is_correct, outputs, targets)


def _predict_images(
    predictor: Predictor,
    training_images: TrainingImages,
    entries: Sequence[ManifestEntry],
    samples: dict[str, Sample],
) -> tuple[dict[str, str | None], dict[str, Vectors]]:
    """Return by image id the predicted labels, and a multi-label model's probabilities."""
    labels = dict(training_images.held_out_labels)
    probabilities = {
        image_id: np.frombuffer(row, PROBABILITY_DTYPE).astype(np.float32)
        for image_id, row in training_images.held_out_probabilities.items()
    }
    pending = [entry for entry in entries if to_image_id(entry.sha256 or "") not in labels]
    pending_samples = [samples[entry.path] for entry in pending if entry.path in samples]
    for sample, result in zip(
        pending_samples, score_samples(predictor, pending_samples), strict=True
    ):
        if not isinstance(result, str):
            (prediction,) = collect_predictions(predictor.card, [result], [sample]).answers
            labels[to_image_id(result.sha256)] = prediction.predicted_label
            if predictor.card.is_multi_label:
                (probabilities[to_image_id(result.sha256)],) = result.outputs
    return labels, probabilities
