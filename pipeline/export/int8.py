"""Replace a model's backbone with an int8 copy, if that is measured to be faster and accurate."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from pipeline.artifacts.dataset import EMBEDDER_FILE, Dataset
from pipeline.artifacts.export_record import SCORED_FILE, ExportRecord
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.scoring import evaluate_split
from pipeline.evaluation.tasks import get_task
from pipeline.export.face_agreement import FaceAgreement, measure_face_agreement
from pipeline.export.latency import measure_latencies_ms
from pipeline.export.quantization import quantize_backbone
from pipeline.features.extractor import FeatureExtractor
from pipeline.models.graphs import attach_card, join_graphs
from pipeline.params.backbones import EMBEDDER
from serving.faces.synthetic import generate_synthetic_faces
from serving.faces.weights import get_min_unknown_threshold
from serving.runtime.model_card import read_model_card
from serving.runtime.model_parts import compute_body_id, split_model

_CALIBRATION_IMAGE_COUNT = 32
_MIN_VALIDATION_COUNT = 40
# The smallest count at which one face is within `_MAX_ACCURACY_LOSS`.
_MIN_FACE_COUNT = 200
_MIN_SPEEDUP = 1.2
_MAX_ACCURACY_LOSS = 0.005
_MAX_FALSE_ACCEPT_INCREASE = 0.005
_MIN_MEAN_COSINE = 0.98
_TOLERANCE = 1e-9  # A difference of two rates can round to just above an equal limit.


class _Int8RejectedError(Exception):
    """The int8 copy failed a check. The message gives the measured value and the limit."""


def try_int8_export(
    exported: ExportRecord, directory: Path, dataset: Dataset, min_speedup: float = _MIN_SPEEDUP
) -> ExportRecord:
    """Replace the files in `directory` if the copy passes. The record's `int8` has the decision."""
    try:
        return _export_int8(exported, directory, dataset, min_speedup)
    except _Int8RejectedError as error:
        return exported.model_copy(update={"int8": f"dropped: {error}"})


def _export_int8(
    exported: ExportRecord, directory: Path, dataset: Dataset, min_speedup: float
) -> ExportRecord:
    candidate, float_validation = exported.trained.candidate, exported.validation
    assert float_validation is not None
    is_embedder = candidate.backbone == EMBEDDER
    # The face check runs the same classifier as a prototype head, on more faces than validation.
    checks_validation = not (is_embedder and candidate.classifier == "prototypes")
    train, validation = dataset.get_examples("train"), dataset.get_examples("validation")
    if is_embedder:
        _require_count(len(train) + len(validation), _MIN_FACE_COUNT, "non-test faces")
    if checks_validation:
        _require_count(len(float_validation.answers), _MIN_VALIDATION_COUNT, "validation images")

    if is_embedder:
        # With real faces, each corrected label would change the backbone and invalidate its cache.
        images = generate_synthetic_faces(_CALIBRATION_IMAGE_COUNT)
    else:
        images = dataset.shards.read(train.sample_balanced(_CALIBRATION_IMAGE_COUNT).tensors)
    float_backbone, _ = split_model(onnx.load(directory / SCORED_FILE))
    int8_backbone = quantize_backbone(float_backbone, images)
    backbone_id = compute_body_id(int8_backbone.SerializeToString())

    with tempfile.TemporaryDirectory(dir=directory) as temporary_name:
        temporary_directory, file_names = Path(temporary_name), {SCORED_FILE, exported.shipped_file}
        for file_name in file_names:
            model = _replace_backbone(directory / file_name, int8_backbone, backbone_id)
            onnx.save(model, temporary_directory / file_name)
        int8_path = temporary_directory / SCORED_FILE

        float_ms, int8_ms = measure_latencies_ms([directory / SCORED_FILE, int8_path], images[:1])
        findings = [f"{float_ms / int8_ms:.2f}x speedup on this CPU"]
        _require(float_ms / int8_ms >= min_speedup, findings[0], f"minimum {min_speedup:g}x")
        if is_embedder:
            agreement = _compare_embedders(exported, float_backbone, int8_backbone, dataset)
            findings += _check_face_agreement(agreement, len(train) + len(validation))
        int8_validation = evaluate_split(
            int8_path, dataset, "validation", frozen=candidate.caches_features
        )
        if checks_validation:
            losses = _compute_accuracies(float_validation) - _compute_accuracies(int8_validation)
            findings.append(_check_accuracy_loss(max(0, *losses), "validation"))
        for file_name in file_names:
            (temporary_directory / file_name).replace(directory / file_name)

    changes = {
        "int8": f"kept: {', '.join(findings)}",
        "validation": int8_validation,
        "latency_ms": int8_ms,
        "file_bytes": (directory / exported.shipped_file).stat().st_size,
        "body_id": backbone_id,
    }
    return exported.model_copy(update=changes)


def _replace_backbone(path: Path, backbone: onnx.ModelProto, backbone_id: str) -> onnx.ModelProto:
    original = onnx.load(path)
    card = read_model_card(path)
    model = join_graphs(backbone, split_model(original)[1])
    attach_card(model, card.model_copy(update={"body_id": backbone_id}))
    return model


def _compare_embedders(
    exported: ExportRecord,
    float_backbone: onnx.ModelProto,
    int8_backbone: onnx.ModelProto,
    dataset: Dataset,
) -> FaceAgreement:
    """Measure the agreement on all training and validation faces."""
    candidate, project = exported.trained.candidate, dataset.project
    train, validation = dataset.get_examples("train"), dataset.get_examples("validation")
    tensor_ids = [*train.tensors, *validation.tensors]
    float_embeddings = FeatureExtractor(
        exported.body_id, float_backbone.SerializeToString, project, cached=True
    ).embed(dataset.shards, tensor_ids)
    int8_embeddings = FeatureExtractor.from_graph(int8_backbone, project, cached=True).embed(
        dataset.shards, tensor_ids
    )
    # Not `exported.unknown_threshold`, which a refit also fits to the test split.
    threshold = exported.validation.unknown_threshold if exported.validation else None
    if candidate.classifier != "prototypes" or threshold is None:
        threshold = get_min_unknown_threshold(
            dataset.directory / EMBEDDER_FILE, dataset.summary.min_unknown_threshold
        )
    classes = np.concatenate([train.classes, validation.classes])
    return measure_face_agreement(float_embeddings, int8_embeddings, classes, threshold)


def _check_face_agreement(agreement: FaceAgreement, face_count: int) -> list[str]:
    cosine = f"mean cosine similarity {agreement.mean_cosine:.3f} to float32"
    _require(agreement.mean_cosine >= _MIN_MEAN_COSINE, cosine, f"minimum {_MIN_MEAN_COSINE}")
    loss = _check_accuracy_loss(agreement.accuracy_loss, f"{face_count:,} faces")
    false_accepts = f"false accept rate up {100 * agreement.false_accept_increase:.2f} points"
    _require(
        agreement.false_accept_increase <= _MAX_FALSE_ACCEPT_INCREASE + _TOLERANCE,
        false_accepts,
        f"maximum {100 * _MAX_FALSE_ACCEPT_INCREASE:g}",
    )
    return [cosine, loss, false_accepts]


def _check_accuracy_loss(loss: float, sample_name: str) -> str:
    finding = f"accuracy down {100 * loss:.2f} points on {sample_name}"
    is_within_limit = loss <= _MAX_ACCURACY_LOSS + _TOLERANCE
    _require(is_within_limit, finding, f"maximum {100 * _MAX_ACCURACY_LOSS:g}")
    return finding


def _compute_accuracies(predictions: SplitPredictions) -> np.ndarray:
    """Return the accuracy before and after the unknown threshold, and the task's score."""
    is_known = [not prediction.is_unknown for prediction in predictions.answers]
    accuracies = np.mean([predictions.is_correct, predictions.is_correct & is_known], axis=1)
    return np.append(accuracies, get_task(predictions).compute_score(predictions))


def _require_count(count: int, min_count: int, noun: str) -> None:
    _require(count >= min_count, f"{count} {noun} to check it on", f"minimum {min_count}")


def _require(condition: bool, finding: str, limit: str) -> None:
    if not condition:
        raise _Int8RejectedError(f"{finding} ({limit})")
