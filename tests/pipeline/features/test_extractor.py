from pathlib import Path

import numpy as np
import pytest

from pipeline.features.extractor import compute_extractor_id, load_frozen_extractor
from pipeline.params.candidate import Candidate
from serving.runtime.session import Session
from tests.support.checkpoints import write_transformer_checkpoint
from tests.support.images import preprocess_dataset, write_color_dataset


def test_extractor_reuses_cached_features():
    write_color_dataset(Path("data"), red=4, blue=4)
    dataset = preprocess_dataset()
    tensors = [entry.tensor for entry in dataset.entries]
    first = load_frozen_extractor(Candidate(backbone="resnet18", size=32), dataset)
    second = load_frozen_extractor(
        Candidate(backbone="resnet18", size=32, learning_rate=0.5), dataset
    )

    initial_embeddings, all_embeddings = (
        first.embed(dataset.shards, tensors[:5]),
        second.embed(dataset.shards, tensors),
    )

    assert (second.reused, second.computed) == (5, 3)
    assert (all_embeddings[:5] == initial_embeddings).all()


@pytest.mark.parametrize(
    ("candidate", "version_1_id"),
    [
        (Candidate(backbone="resnet18", size=32), "517e0bdf7b4a5b6ff9528a0c"),
        (Candidate(backbone="dinov2_small"), "0d74e8d92835d28911f3d605"),
    ],
)
def test_extractor_id_matches_heads_trained_by_version_1(candidate, version_1_id):
    assert compute_extractor_id(candidate, (16, 16, 3)) == version_1_id


def test_corrupt_cached_graph_is_converted_again(monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.features.extractor.user_cache_path", lambda *_, **__: tmp_path)
    write_color_dataset(Path("data"), red=4, blue=4)
    dataset = preprocess_dataset()
    candidate = Candidate(backbone=write_transformer_checkpoint(Path("checkpoint"), "vit"))
    images = dataset.shards.read(dataset.get_examples("train").tensors)
    expected = Session(load_frozen_extractor(candidate, dataset).graph, "cpu").run(images)
    (path,) = tmp_path.glob("*.zip")
    corrupt_bytes = path.read_bytes()[:5000] + bytes(1000) + path.read_bytes()[6000:]
    path.write_bytes(corrupt_bytes)

    graph = load_frozen_extractor(candidate, dataset).graph

    assert path.read_bytes() != corrupt_bytes
    np.testing.assert_allclose(Session(graph, "cpu").run(images), expected, atol=1e-5)
