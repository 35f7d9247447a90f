"""Evaluation of an exported model file on a split, with the decision rule that ships."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from pipeline.artifacts.dataset import Dataset, Split
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.evaluation.tasks import get_task
from pipeline.features.extractor import FeatureExtractor
from pipeline.features.folding import embed_in_chunks
from serving.common.vectors import Vectors
from serving.engine.decision import DecisionRule
from serving.runtime.model_card import EMBEDDING, PROBABILITIES, SIMILARITY, read_model_card
from serving.runtime.model_parts import split_model
from serving.runtime.session import Session

# The fields of a ScoredPrediction after its path and label.
type Decision = tuple[str | None, float, bool, float | None]

NO_FACE_DECISION: Decision = (None, 0.0, False, None)


class ExportedModel:
    """A file's backbone and head, run separately so that a `frozen` backbone uses the cache."""

    def __init__(self, path: Path, dataset: Dataset, *, frozen: bool) -> None:
        self.card = read_model_card(path)
        # The backbone can have 500 MB, so it is extracted only if a feature is not in the cache.
        head = onnx.utils.Extractor(onnx.load(path)).extract_model(
            [EMBEDDING], [PROBABILITIES, SIMILARITY]
        )
        self.extractor = FeatureExtractor(
            self.card.body_id,
            lambda: split_model(onnx.load(path))[0].SerializeToString(),
            dataset.project,
            cached=frozen,
        )
        self.head = Session(head.SerializeToString(), "cpu")
        self._width = head.graph.input[0].type.tensor_type.shape.dim[1].dim_value
        self._shards = dataset.shards

    def embed(self, tensor_ids: Sequence[str]) -> Iterator[Vectors]:
        """Yield the embeddings in chunks of bounded size."""
        return embed_in_chunks(self.extractor, self._shards, tensor_ids, self._width)


def decide_rows(
    rule: DecisionRule, probabilities: Vectors, similarities: Vectors
) -> list[Decision]:
    """Return the top-1 decision of output rows that each belong to a different image."""
    scores = similarities.tolist()
    predictions = rule.apply([("", (None,))] * len(scores), probabilities, scores)
    return [
        (*prediction.top[0], prediction.status == "unknown", score)
        for (prediction, *_), score in zip(predictions, scores, strict=True)
    ]


def evaluate_split(path: Path, dataset: Dataset, split: Split, *, frozen: bool) -> SplitPredictions:
    model = ExportedModel(path, dataset, frozen=frozen)
    rule, tensor_ids = DecisionRule.from_card(model.card), dataset.get_examples(split).tensors
    task, entries = get_task(model.card), dataset.get_entries(split)
    decisions, outputs = [], []
    for embeddings in model.embed(tensor_ids):
        probabilities, similarities = model.head.run(embeddings)
        decisions += decide_rows(rule, probabilities, similarities)
        outputs.append(task.retain_outputs(probabilities))
    if model.extractor.computed:
        model.extractor.log_usage(f"for the {split} split")
    by_tensor: dict[str | None, Decision] = dict(zip(tensor_ids, decisions, strict=True))
    predictions = [
        ScoredPrediction(
            entry.path, entry.label or "", *by_tensor.get(entry.tensor, NO_FACE_DECISION)
        )
        for entry in entries
    ]
    return task.build_predictions(predictions, entries, outputs, model.card)
