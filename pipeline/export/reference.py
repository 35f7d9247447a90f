"""The unconverted backbone's embeddings of the parity images, in true float32."""

import gc
import json
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import models
from pipeline.artifacts.dataset import EMBEDDER_FILE, Dataset
from pipeline.artifacts.export_record import LayerSummary
from pipeline.artifacts.shards import compute_tensor_id
from pipeline.export import model_summary
from pipeline.features.concatenation import concatenate_embeddings
from pipeline.features.extractor import Embeddings, compute_extractor_id
from pipeline.models.framework import keras, use_true_float32
from pipeline.models.network import build_backbone
from pipeline.params.backbones import EMBEDDER
from pipeline.params.candidate import Candidate
from serving.common.cache import Cache
from serving.common.files import compute_cache_key, compute_file_sha256
from serving.faces.embedder import compute_reference_embeddings
from serving.media.decoding import Pixels

# Never "originals": version 0.1.0 stored references under that name, in TF32 on recent GPUs.
_CACHE_NAME = "parity_references"


class BackboneReference(NamedTuple):
    embeddings: Embeddings
    layers: list[LayerSummary]


def compute_reference(
    backbone: keras.Model, candidate: Candidate, images: Pixels
) -> BackboneReference:
    with use_true_float32():
        embeddings = np.asarray(backbone(images))
    return BackboneReference(embeddings, model_summary.summarize_layers(backbone, candidate))


def load_frozen_reference(
    backbone_id: str, candidate: Candidate, dataset: Dataset, images: Pixels
) -> BackboneReference:
    """Return a frozen backbone's reference, cached because building it in Keras takes seconds.

    The key covers the weights, pixels, library versions and source code. No ONNX output is cached,
    so every export checks its new file.
    """
    if candidate.backbone == EMBEDDER:
        embeddings = compute_reference_embeddings(dataset.directory / EMBEDDER_FILE, images)
        layer = LayerSummary("face embedder", embeddings.shape[1:], None, 0)
        return BackboneReference(embeddings, [layer])

    if len(candidate.members) > 1:
        references = [
            load_frozen_reference(
                compute_extractor_id(member, dataset.shards.shape), member, dataset, images
            )
            for member in candidate.members
        ]
        embeddings = concatenate_embeddings([reference.embeddings for reference in references])
        layers = [layer for reference in references for layer in reference.layers]
        return BackboneReference(
            embeddings, [*layers, LayerSummary("concatenate", embeddings.shape[1:], 0, 0)]
        )

    model_sources = sorted(Path(models.__file__).parent.glob("*.py"))
    sources = [Path(__file__), Path(model_summary.__file__), *model_sources]
    key = compute_cache_key(
        backbone_id,
        compute_tensor_id(images.tobytes()),
        [version(library) for library in ("keras", "keras-hub", "tensorflow")],
        [compute_file_sha256(source) for source in sources],
    )
    cache = Cache(dataset.project.get_state_directory("cache"), _CACHE_NAME)
    if cached_bytes := cache.get(key):
        layers_json, _, embedding_bytes = cached_bytes.partition(b"\n")
        return BackboneReference(
            np.frombuffer(embedding_bytes, np.float32).reshape(len(images), -1),
            [LayerSummary(*fields) for fields in json.loads(layers_json)],
        )
    with use_true_float32():
        backbone = build_backbone(candidate, dataset.shards.shape)
    reference = compute_reference(backbone, candidate, images)
    # A Keras model has reference cycles, and its weights would stay in memory during the export.
    del backbone
    gc.collect()
    cache.put(key, json.dumps(reference.layers).encode() + b"\n" + reference.embeddings.tobytes())
    return reference
