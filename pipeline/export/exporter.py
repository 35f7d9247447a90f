"""Export a trained candidate as a calibrated, verified model file."""

from pathlib import Path

import numpy as np
import onnx

from pipeline.artifacts.dataset import EMBEDDER_FILE, Dataset, Examples
from pipeline.artifacts.export_record import (
    REFITTED_FILE,
    SCORED_FILE,
    ExportRecord,
    HiddenUnit,
    write_hidden_units,
)
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.artifacts.training_record import (
    BACKBONE_WEIGHTS_FILE,
    HEAD_WEIGHTS_FILE,
    TrainingRecord,
)
from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.logistic import CrossValidation, LogisticRegression
from pipeline.evaluation.scoring import evaluate_split
from pipeline.evaluation.tasks import get_task
from pipeline.export.gallery_head import GalleryHead, GalleryScorer
from pipeline.export.latency import measure_latencies_ms
from pipeline.export.model_summary import select_hidden_units, summarize_layers
from pipeline.export.output_head import OutputHead, SimilarityScorer
from pipeline.export.parity import PARITY_IMAGE_COUNT, check_parity
from pipeline.export.reference import BackboneReference, compute_reference, load_frozen_reference
from pipeline.export.thresholds import compute_person_thresholds, compute_unknown_threshold
from pipeline.features.extractor import FeatureExtractor, load_frozen_extractor
from pipeline.features.folding import embed_in_chunks, fold_features
from pipeline.models.conversion import convert_backbone
from pipeline.models.framework import use_true_float32
from pipeline.models.graphs import attach_card, count_multiply_adds, join_graphs
from pipeline.models.network import build_backbone, build_head, read_weights, set_linear_weights
from pipeline.models.prototypes import build_gallery, compute_prototypes
from pipeline.params.backbones import EMBEDDER
from pipeline.params.schema import Export
from serving.common.files import write_atomically
from serving.common.vectors import Vectors
from serving.errors import UserError
from serving.faces.weights import get_min_unknown_threshold
from serving.runtime.model_card import ModelCard

# The file stores this many training features for the similarity score, or the per-class count
# times the number of classes if that is larger.
_EXEMPLAR_COUNT = 2048
_EXEMPLARS_PER_CLASS = 5
_CARD_FIELDS_FROM_DATASET = {"labels", "resize", "crop", "faces", "data_hash"}


class Exporter:
    """Every TensorFlow computation here runs in true float32, as the exported file does."""

    def __init__(
        self, trained: TrainingRecord, weights_directory: Path, dataset: Dataset, config: Export
    ) -> None:
        self._trained, self._dataset, self._config = trained, dataset, config
        self._task = get_task(dataset)
        self._candidate = self._task.adapt_candidate(trained.candidate)
        self._train = dataset.get_examples("train")
        self._validation = dataset.get_examples("validation")
        parity_examples = (self._validation or self._train).sample_balanced(PARITY_IMAGE_COUNT)
        self._parity_images = dataset.shards.read(parity_examples.tensors)
        with use_true_float32():
            self._head = build_head(self._candidate, trained.embedding_width, len(dataset.labels))
            self._head.set_weights(read_weights(weights_directory / HEAD_WEIGHTS_FILE))
        is_logistic = self._candidate.classifier == "logistic"
        self._cross_validation = CrossValidation.read(weights_directory) if is_logistic else None
        self._extractor, self._reference, self._hidden_units = self._load_backbone(
            weights_directory
        )
        self._calibration, self._label_thresholds = self._fit_calibration()

    def export(self, directory: Path) -> ExportRecord:
        path, refit_count = directory / SCORED_FILE, None
        scorer, threshold = self._fit_scorer(self._train)
        card, parity_error = self._write_model(path, scorer, threshold)
        validation = evaluate_split(
            path, self._dataset, "validation", frozen=self._candidate.caches_features
        )
        out_of_fold = self._predict_out_of_fold(scorer, card)
        if self._candidate.refit:
            all_examples = self._dataset.get_all_examples()
            path, refit_count = directory / REFITTED_FILE, len(all_examples)
            if self._cross_validation:
                self._refit_logistic_head(all_examples, self._cross_validation)
            scorer, threshold = self._fit_scorer(all_examples)
            card, parity_error = self._write_model(path, scorer, threshold)

        self._extractor.log_usage("for export")
        write_hidden_units(directory, self._hidden_units)
        return ExportRecord(
            trained=self._trained,
            body_id=card.body_id,
            layers=(*self._reference.layers, *summarize_layers(self._head, self._candidate)),
            multiply_adds=card.multiply_adds,
            file_bytes=path.stat().st_size,
            latency_ms=measure_latencies_ms([path], self._parity_images[:1])[0],
            parity_gap=parity_error,
            temperature=float(np.mean(self._calibration.temperature)),
            unknown_threshold=card.unknown_threshold,
            refitted_on=refit_count,
            validation=validation,
            cross_validation=out_of_fold,
        )

    def _load_backbone(
        self, weights_directory: Path
    ) -> tuple[FeatureExtractor, BackboneReference, list[HiddenUnit]]:
        """Return the ONNX backbone, its parity reference, and the hidden units to plot."""
        candidate, dataset, images = self._candidate, self._dataset, self._parity_images
        if not candidate.caches_features:
            with use_true_float32():
                backbone = build_backbone(candidate, dataset.shards.shape)
                backbone.set_weights(read_weights(weights_directory / BACKBONE_WEIGHTS_FILE))
            graph = convert_backbone(backbone)
            return (
                FeatureExtractor.from_graph(graph, dataset.project, cached=False),
                compute_reference(backbone, candidate, images),
                select_hidden_units(backbone, self._head, dataset.labels),
            )
        extractor = load_frozen_extractor(candidate, dataset)
        if extractor.id != self._trained.body_id:
            raise UserError(
                f"backbone {candidate.backbone} has id {extractor.id}, but the head was trained on "
                f"{self._trained.body_id}: run `dvc repro --force train@{self._trained.name}`"
            )
        return extractor, load_frozen_reference(extractor.id, candidate, dataset, images), []

    def _fit_calibration(self) -> tuple[Calibration, list[float] | None]:
        """Return the calibration and the label thresholds, fitted to held-out logits."""
        task, examples = self._task, self._validation
        if (result := self._cross_validation) and len(result.indices):
            examples = self._dataset.get_non_test_examples().take(result.indices)
            logits = result.logits
        elif examples:
            logits = self._run_head(examples)[0]
        else:
            logits = np.empty((0, len(self._dataset.labels)), np.float32)
        calibration = task.fit_calibration(logits, examples.targets) if examples else Calibration()
        return calibration, task.fit_label_thresholds(
            task.activate(calibration.apply(logits)),
            examples.targets,
            self._config.target_precision,
        )

    def _predict_out_of_fold(
        self, scorer: SimilarityScorer, card: ModelCard
    ) -> SplitPredictions | None:
        """Return a logistic head's calibrated predictions, with leave-one-out similarity scores."""
        if not (result := self._cross_validation) or not len(result.indices):
            return None
        examples, labels = (
            self._dataset.get_non_test_examples().take(result.indices),
            self._dataset.labels,
        )
        scores = scorer.compute_leave_one_out_scores(
            self._run_head(examples)[1], examples.group_ids
        )
        threshold = card.unknown_threshold
        probabilities = self._task.activate(self._calibration.apply(result.logits))
        predictions = [
            ScoredPrediction(
                entry.path,
                entry.label or "",
                labels[row.argmax()],
                float(row.max()),
                threshold is not None and bool(score < threshold),
                None if np.isnan(score) else float(score),
            )
            for entry, row, score in zip(examples.entries, probabilities, scores, strict=True)
        ]
        return self._task.build_predictions(predictions, examples.entries, [probabilities], card)

    def _refit_logistic_head(self, examples: Examples, settings: CrossValidation) -> None:
        regression = LogisticRegression(
            len(self._dataset.labels), self._candidate.balance_classes, self._task
        )
        embeddings = self._extractor.embed(self._dataset.shards, examples.tensors)
        weights = regression.fit_weights(embeddings, examples.targets, settings)
        set_linear_weights(self._head, *weights)

    def _run_head(self, examples: Examples) -> tuple[Vectors, Vectors]:
        """Return the logits, and the folded features that the similarity score uses."""
        shards, width = self._dataset.shards, self._trained.embedding_width
        logits, features = [], []
        for embeddings in embed_in_chunks(self._extractor, shards, examples.tensors, width):
            with use_true_float32():
                chunk_logits, chunk_features = self._head(embeddings)
            logits.append(np.asarray(chunk_logits))
            features.append(fold_features(np.asarray(chunk_features)))
        return np.concatenate(logits), np.concatenate(features)

    def _fit_scorer(self, examples: Examples) -> tuple[SimilarityScorer, float | None]:
        """Return the scorer and the unknown threshold. Fit a prototype head to `examples` first."""
        dataset, class_count = self._dataset, len(self._dataset.labels)
        if self._candidate.classifier == "prototypes":
            embeddings = self._extractor.embed(dataset.shards, examples.tensors)
            prototypes = compute_prototypes(embeddings, examples.classes, class_count)
            self._head.set_weights([prototypes.T])
            if self._candidate.backbone == EMBEDDER:
                return self._fit_gallery(embeddings, examples)

        sample_size = max(_EXEMPLAR_COUNT, _EXEMPLARS_PER_CLASS * class_count)
        exemplars = examples.sample_balanced(sample_size)
        scorer = SimilarityScorer.from_features(
            self._run_head(exemplars)[1], exemplars.classes, exemplars.group_ids
        )
        # Trained layers map their training images closer together than new images.
        has_trained_features = self._candidate.layers or not self._candidate.caches_features
        queries = self._validation if has_trained_features else dataset.get_non_test_examples()
        if not queries:
            return scorer, None
        if len(queries) > sample_size:
            queries = queries.take(np.linspace(0, len(queries) - 1, sample_size, dtype=np.int64))
        scores = scorer.compute_leave_one_out_scores(self._run_head(queries)[1], queries.group_ids)
        return scorer, compute_unknown_threshold(
            scores, self._config.unknown_rate, is_leave_one_out=not has_trained_features
        )

    def _fit_gallery(self, embeddings: Vectors, examples: Examples) -> tuple[GalleryScorer, float]:
        dataset, classes = self._dataset, examples.classes
        min_threshold = get_min_unknown_threshold(
            dataset.directory / EMBEDDER_FILE, dataset.summary.min_unknown_threshold
        )
        gallery = build_gallery(embeddings, classes, len(dataset.labels), min_threshold)
        thresholds = compute_person_thresholds(
            gallery, embeddings, classes, self._config.stranger_rate, min_threshold
        )
        scorer = GalleryScorer(
            gallery.prototypes, prototype_indices=gallery.prototype_indices, thresholds=thresholds
        )
        return scorer, float(thresholds.min())

    def _write_model(
        self, path: Path, scorer: SimilarityScorer, threshold: float | None
    ) -> tuple[ModelCard, float]:
        """Write the model if it passes the parity check. Return its card and the parity error."""
        output_head = (
            GalleryHead(self._head, self._task, self._calibration, scorer)
            if isinstance(scorer, GalleryScorer)
            else OutputHead(self._head, self._task, self._calibration, scorer)
        )
        model = join_graphs(onnx.load_from_string(self._extractor.graph), output_head.to_onnx())
        height, width, channels = self._dataset.shards.shape
        card = ModelCard(
            **self._dataset.summary.model_dump(include=_CARD_FIELDS_FROM_DATASET),
            format_version=self._task.format_version,
            height=height,
            width=width,
            channels=channels,
            unknown_threshold=threshold,
            label_thresholds=self._label_thresholds,
            body_id=self._extractor.id,
            multiply_adds=count_multiply_adds(model),
            candidate=self._trained.name,
            run_id=self._trained.run_id,
            git_commit=self._trained.git_commit,
        )
        attach_card(model, card)
        expected_outputs = output_head.compute_outputs(self._reference.embeddings)
        with write_atomically(path) as temporary_path:
            onnx.save(model, temporary_path)
            del model  # The parity session loads its own copy of the weights.
            return card, check_parity(temporary_path, self._parity_images, expected_outputs)
