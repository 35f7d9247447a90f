"""Rank the images by the probability that their label is incorrect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import onnx
from scipy.special import expit, logit

from pipeline.artifacts.dataset import Dataset, Examples, ManifestEntry
from pipeline.artifacts.export_record import SCORED_FILE, ExportRecord
from pipeline.artifacts.labels import format_labels
from pipeline.evaluation.tasks import get_task
from pipeline.features.extractor import FeatureExtractor
from pipeline.features.folding import embed_in_chunks, fold_features
from pipeline.reports.audit.label_scores import compute_label_scores, compute_label_set_scores
from serving.common.vectors import Vectors, l2_normalize
from serving.runtime.model_parts import split_model

_COMPONENT_COUNT = 128
# The projection is fitted to a sample, so that its cost does not grow with the dataset.
_PROJECTION_SAMPLE_SIZE = 1500
# Without cached features, the audit may cost a tenth of the training time. An epoch costs about
# three forward passes over the images.
_FORWARD_PASSES_PER_EPOCH = 0.3
_MIN_SAMPLE_SIZE = 5000
# Below this score, a disagreement is more often the classifier's error than the label's.
_LIKELY_ERROR_SCORE = 0.9
# The prior probability that one of an image's targets is incorrect. Without it, every small
# object that the classifier misses would be a likely error.
_TARGET_ERROR_PRIOR = 0.05


@dataclass(frozen=True, slots=True)
class LabelIssue:
    entry: ManifestEntry
    tensor_id: str
    suggested_label: str  # equal to the entry's label if the classifier agrees
    score: float  # the probability of the other classes, or of an error in the label set
    suggested_labels: tuple[str, ...] | None = None  # in a multi-label dataset


@dataclass(frozen=True)
class LabelAudit:
    feature_source: ExportRecord
    image_count: int  # exceeds len(issues) after sampling, or if a class has one image
    issues: list[LabelIssue]  # in descending order of score

    @property
    def disagreements(self) -> list[LabelIssue]:
        return [issue for issue in self.issues if issue.suggested_label != issue.entry.label]

    @property
    def likely_error_count(self) -> int:
        return sum(issue.score >= _LIKELY_ERROR_SCORE for issue in self.disagreements)


def audit_labels(
    dataset: Dataset, candidates: Sequence[ExportRecord], export_directory: Path
) -> LabelAudit:
    """Score the labels of all splits. `export_directory` has one subdirectory per candidate."""
    source = max((record for record in candidates if record.validation), key=_rank_feature_source)
    examples = dataset.get_audit_examples()
    image_count = len(examples)
    is_cached = source.trained.candidate.caches_features
    image_budget = round(_FORWARD_PASSES_PER_EPOCH * len(source.trained.history) * image_count)
    if not is_cached and (sample_size := max(_MIN_SAMPLE_SIZE, image_budget)) < image_count:
        examples = examples.sample_balanced(sample_size)

    def load_graph() -> bytes:
        backbone, _ = split_model(onnx.load(export_directory / source.name / SCORED_FILE))
        return bytes(backbone.SerializeToString())

    extractor = FeatureExtractor(source.body_id, load_graph, dataset.project, cached=is_cached)
    features = _project_features(
        extractor, dataset, examples.tensors, source.trained.embedding_width
    )
    rank_issues = _rank_label_sets if dataset.is_multi_label else _rank_labels
    return LabelAudit(source, image_count, rank_issues(features, examples, dataset.labels))


def _rank_labels(features: Vectors, examples: Examples, labels: Sequence[str]) -> list[LabelIssue]:
    indices, predicted_classes, log_odds = compute_label_scores(
        features, examples.classes, examples.group_ids
    )
    # Sort by log-odds, because many probabilities round to 0 or 1.
    order = np.argsort(-log_odds, kind="stable")
    return [
        LabelIssue(
            examples.entries[index],
            examples.tensors[index],
            labels[predicted_class],
            float(score),
        )
        for index, predicted_class, score in zip(
            indices[order], predicted_classes[order], expit(log_odds[order]), strict=True
        )
    ]


def _rank_label_sets(
    features: Vectors, examples: Examples, labels: Sequence[str]
) -> list[LabelIssue]:
    """Suggest adding or removing each label with which the classifier disagrees."""
    indices, log_odds = compute_label_set_scores(features, examples.targets, examples.group_ids)
    issues = []
    for row in np.argsort(-log_odds.max(axis=1), kind="stable"):
        entry, tensor_id = examples.entries[indices[row]], examples.tensors[indices[row]]
        changed_labels = set(compress(labels, log_odds[row] > 0))
        suggested = tuple(sorted(changed_labels ^ set(entry.label_names)))
        score = float(expit(log_odds[row].max() + logit(_TARGET_ERROR_PRIOR)))
        issues.append(LabelIssue(entry, tensor_id, format_labels(suggested), score, suggested))
    return issues


def _rank_feature_source(record: ExportRecord) -> tuple[bool, float]:
    """Prefer a frozen backbone, which has not memorized incorrect labels, then a higher score."""
    score = get_task(record.validation).compute_score(record.validation) if record.validation else 0
    return record.trained.candidate.caches_features, score


def _project_features(
    extractor: FeatureExtractor, dataset: Dataset, tensor_ids: Sequence[str], width: int
) -> Vectors:
    """Project the features onto their principal subspace, which does not depend on the labels."""

    def iterate_features(ids: Sequence[str]) -> Iterator[Vectors]:
        for embeddings in embed_in_chunks(extractor, dataset.shards, ids, width):
            yield l2_normalize(fold_features(embeddings))

    # Tensor ids are hashes, so the first ones in sorted order are a uniform sample.
    sample = np.concatenate(list(iterate_features(sorted(tensor_ids)[:_PROJECTION_SAMPLE_SIZE])))
    mean = sample.mean(axis=0)
    basis = _fit_principal_subspace(sample - mean)
    return np.concatenate([(chunk - mean) @ basis for chunk in iterate_features(tensor_ids)])


def _fit_principal_subspace(sample: Vectors) -> Vectors:
    """Return an orthonormal basis by subspace iteration. A full SVD would dominate the stage."""
    shape = (sample.shape[1], min(_COMPONENT_COUNT, *sample.shape))
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    return basis
