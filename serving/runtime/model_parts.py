"""The backbone and head of an exported model, which meet at the tensor EMBEDDING."""

import hashlib
from collections.abc import Sequence

import onnx

from serving.runtime.model_card import EMBEDDING, INPUT, PROBABILITIES, SIMILARITY


def split_model(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the backbone and the head as separate graphs."""
    return onnx.utils.Extractor(model).extract_model([INPUT], [EMBEDDING]), extract_head(model)


def extract_head(
    model: onnx.ModelProto, outputs: Sequence[str] = (PROBABILITIES, SIMILARITY)
) -> onnx.ModelProto:
    return onnx.utils.Extractor(model).extract_model([EMBEDDING], list(outputs))


def compute_body_id(graph: bytes) -> str:
    """Return the id of a backbone in model cards and caches."""
    return hashlib.sha256(graph).hexdigest()[:24]
