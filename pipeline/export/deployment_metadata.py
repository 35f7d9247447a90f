"""The metadata that a deployed model needs: its confidence threshold and its training reference."""

import logging
from itertools import chain
from pathlib import Path

import onnx

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import SCORED_FILE, ExportRecord
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.operating_point import fit_confidence_threshold
from pipeline.evaluation.scoring import ExportedModel, evaluate_split
from serving.common.files import write_atomically
from serving.engine import drift
from serving.engine.decision import DecisionRule
from serving.runtime.model_card import METADATA_KEY, ModelCard
from serving.runtime.model_reference import (
    PROBABILITY_DTYPE,
    REFERENCE_KEY,
    DriftReference,
    TrainingReference,
    to_image_id,
)

logger = logging.getLogger(__name__)


def attach_deployment_metadata(
    exported: ExportRecord, directory: Path, dataset: Dataset, target_precision: float | None
) -> ExportRecord:
    """Rewrite the metadata of the files in `directory`, and return the updated record."""
    assert exported.validation is not None
    held_out = exported.cross_validation or exported.validation
    threshold = None
    # A multi-label model's `label_thresholds` already reflect the target.
    if target_precision and not held_out.is_multi_label:
        threshold = _fit_threshold(held_out, target_precision)
    reference = _build_reference(exported, held_out, directory, dataset)
    for name in {SCORED_FILE, exported.shipped_file}:
        is_shipped = name == exported.shipped_file
        if threshold or is_shipped:
            _update_metadata(directory / name, threshold, reference if is_shipped else None)
    file_bytes = (directory / exported.shipped_file).stat().st_size
    return exported.model_copy(update={"confidence_threshold": threshold, "file_bytes": file_bytes})


def _fit_threshold(held_out: SplitPredictions, target_precision: float) -> float:
    threshold, is_verified = fit_confidence_threshold(held_out, target_precision)
    if is_verified:
        logger.info("Confidence threshold for precision %g: %g.", target_precision, threshold)
    else:
        logger.warning(
            "No threshold shows export.target_precision=%g on %d held-out images. "
            "The threshold %g relies on the model's calibration.",
            target_precision,
            len(held_out.answers),
            threshold,
        )
    return threshold


def _build_reference(
    exported: ExportRecord, held_out: SplitPredictions, directory: Path, dataset: Dataset
) -> TrainingReference:
    frozen = exported.trained.candidate.caches_features
    seen_entries = dataset.get_entries("train") + dataset.get_entries("validation")
    held_out_labels, held_out_probabilities = {}, {}
    if exported.refitted_on:
        # Stored without being scored. After the refit, nothing else could predict them unseen.
        test_entries = dataset.get_entries("test")
        test = evaluate_split(directory / SCORED_FILE, dataset, "test", frozen=frozen)
        image_ids = [to_image_id(entry.sha256 or "") for entry in test_entries]
        labels = (prediction.predicted_label for prediction in test.answers)
        held_out_labels = dict(zip(image_ids, labels, strict=True))
        if outputs := test.label_outputs:
            rows = (row.tobytes() for row in outputs.probabilities.astype(PROBABILITY_DTYPE))
            held_out_probabilities = dict(zip(image_ids, rows, strict=True))
        seen_entries += test_entries
    model = ExportedModel(directory / SCORED_FILE, dataset, frozen=frozen)
    return TrainingReference(
        seen_image_ids=sorted({to_image_id(entry.sha256 or "") for entry in seen_entries}),
        held_out_labels=held_out_labels,
        held_out_probabilities=held_out_probabilities,
        drift=_sample_drift_reference(model, held_out, dataset),
    )


def _sample_drift_reference(
    model: ExportedModel, held_out: SplitPredictions, dataset: Dataset
) -> DriftReference | None:
    entries = {entry.path: entry for entry in dataset.entries if entry.tensor and not entry.skipped}
    # One image per duplicate group. Group ids are hashes, so their order is a random sample.
    by_group = {
        entry.group or "": (entry.tensor or "", top_label, prediction.similarity_score)
        for prediction, top_label in zip(held_out.answers, held_out.top_labels, strict=True)
        if (entry := entries.get(prediction.path))
    }
    sample = [by_group[group] for group in sorted(by_group)[: drift.MAX_SAMPLE_SIZE]]
    if len(sample) < drift.MIN_SAMPLE_SIZE:
        return None
    rule = DecisionRule.from_card(model.card)
    embeddings = chain.from_iterable(model.embed([tensor_id for tensor_id, *_ in sample]))
    return drift.DriftSample.from_observations(
        drift.create_observation(rule, embedding, label or "", confidence, similarity or 0)
        for embedding, (_, (label, confidence), similarity) in zip(embeddings, sample, strict=True)
    ).to_reference()


def _update_metadata(
    path: Path, confidence_threshold: float | None, reference: TrainingReference | None
) -> None:
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    card = ModelCard.model_validate_json(metadata[METADATA_KEY])
    card = card.model_copy(update={"confidence_threshold": confidence_threshold})
    metadata[METADATA_KEY] = card.model_dump_json()
    if reference:
        metadata[REFERENCE_KEY] = reference.model_dump_json()
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(path) as temporary_path:
        onnx.save(model, temporary_path)
