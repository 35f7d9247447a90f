"""A backbone as an ONNX graph from uint8 images to embeddings, with its feature cache."""

import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import onnx
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from pipeline.artifacts.dataset import EMBEDDER_FILE, Dataset
from pipeline.artifacts.shards import Shards
from pipeline.features.concatenation import concatenate_embeddings, concatenate_graphs
from pipeline.models.backbones import PretrainedBackbone, fetch_backbone
from pipeline.params.backbones import EMBEDDER
from pipeline.params.candidate import Candidate
from serving.common.cache import Cache
from serving.common.files import compute_cache_key, write_atomically
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.progress import track_progress
from serving.common.project import Project
from serving.faces.embedder import build_embedder_graph
from serving.runtime.model_parts import compute_body_id
from serving.runtime.session import Session

logger = logging.getLogger(__name__)

type Embeddings = NDArray[np.float32]

# Increment when a backbone's output changes. This invalidates cached features and trained heads.
_FEATURE_VERSION = 1
# Increment when the converted graph changes but its output does not, beyond rounding.
_GRAPH_VERSION = 2
_GRAPH_ENTRY = "backbone.onnx"
_CPU_BATCH_SIZE = 2
_GPU_BATCH_SIZE = 32
_MAX_MEMORY_BYTES = 1 << 30


class FeatureExtractor:
    """Embeds stored images. `load_graph` is called only if an embedding is not in the cache."""

    def __init__(
        self,
        identity: str,
        load_graph: Callable[[], bytes],
        project: Project,
        *,
        cached: bool,
    ) -> None:
        self.id = identity
        self.computed = self.reused = 0
        self.block_widths: list[int] = []  # per concatenated backbone, once `embed` has run
        self._load_graph = load_graph
        self._project = project
        self._cache = Cache(self._get_cache_directory(), "features") if cached else None

    @classmethod
    def from_graph(cls, graph: onnx.ModelProto, project: Project, *, cached: bool) -> Self:
        graph_bytes = graph.SerializeToString()
        return cls(compute_body_id(graph_bytes), lambda: graph_bytes, project, cached=cached)

    of = from_graph

    @cached_property
    def graph(self) -> bytes:
        return self._load_graph()

    @cached_property
    def _session(self) -> Session:
        return Session(self.graph)

    def embed(self, shards: Shards, tensors: Sequence[str]) -> Embeddings:
        """Return one row per tensor id. A result above `_MAX_MEMORY_BYTES` is memory-mapped."""
        matrix = _LazyMatrix(len(tensors), self._get_cache_directory)
        missing_indices = []
        for index, tensor in enumerate(tensors):
            if self._cache and (cached_bytes := self._cache.get(f"{self.id}/{tensor}")):
                matrix.set_row(index, np.frombuffer(cached_bytes, np.float32))
            else:
                missing_indices.append(index)
        self.reused += len(tensors) - len(missing_indices)
        self.computed += len(missing_indices)
        if not missing_indices:
            return matrix.array

        session = self._session

        def embed_batch(indices: Sequence[int]) -> tuple[Sequence[int], Embeddings]:
            return indices, session.run(shards.read([tensors[index] for index in indices]))[0]

        batch_size = _GPU_BATCH_SIZE if session.device.accelerators else _CPU_BATCH_SIZE
        batches = batched(missing_indices, batch_size)
        with track_progress("Computing features", len(missing_indices)) as advance:
            for indices, embeddings in map_in_order(embed_batch, batches, get_cpu_count()):
                for index, embedding in zip(indices, embeddings, strict=True):
                    matrix.set_row(index, embedding)
                    if self._cache:
                        self._cache.put(f"{self.id}/{tensors[index]}", embedding.tobytes())
                advance(len(indices))
        return matrix.array

    def log_usage(self, purpose: str) -> None:
        if self._cache and self.computed + self.reused:
            logger.info(
                "Features %s: %d computed, %d from the cache.", purpose, self.computed, self.reused
            )

    report = log_usage

    def _get_cache_directory(self) -> Path:
        return self._project.get_state_directory("cache")


class _ConcatenatedExtractor(FeatureExtractor):
    """Embeds through each member's cache, which other candidates share.

    A member's extractor exists only during a call, so at most one session is in memory.
    """

    def __init__(self, members: Sequence[Candidate], dataset: Dataset) -> None:
        self._members, self._dataset = members, dataset
        identity = compute_cache_key([extractor.id for extractor in self._iterate_extractors()])
        super().__init__(identity, self._concatenate_graphs, dataset.project, cached=True)

    def embed(self, shards: Shards, tensors: Sequence[str]) -> Embeddings:
        blocks = []
        for extractor in self._iterate_extractors():
            blocks.append(extractor.embed(shards, tensors))
            self.computed += extractor.computed
            self.reused += extractor.reused
        self.block_widths = [block.shape[1] for block in blocks]
        embeddings = concatenate_embeddings(blocks)
        # Later stages have only the exported file, and look its features up by its id.
        assert self._cache
        for tensor, embedding in zip(tensors, embeddings, strict=True):
            self._cache.put(f"{self.id}/{tensor}", embedding.tobytes())
        return embeddings

    @property
    def graph(self) -> bytes:
        """Not cached: it has hundreds of megabytes, and takes a second to rebuild."""
        return self._concatenate_graphs()

    def _iterate_extractors(self) -> Iterator[FeatureExtractor]:
        return (load_frozen_extractor(member, self._dataset) for member in self._members)

    def _concatenate_graphs(self) -> bytes:
        graphs = (onnx.load_from_string(member.graph) for member in self._iterate_extractors())
        return bytes(concatenate_graphs(graphs).SerializeToString())


class _LazyMatrix:
    """A matrix that is allocated when its first row gives its width."""

    def __init__(self, row_count: int, get_spill_directory: Callable[[], Path]) -> None:
        self.array: Embeddings = np.empty((row_count, 0), np.float32)
        self._get_spill_directory = get_spill_directory

    def set_row(self, index: int, values: Embeddings) -> None:
        if not self.array.size:
            shape = (len(self.array), len(values))
            if len(self.array) * values.nbytes <= _MAX_MEMORY_BYTES:
                self.array = np.empty(shape, np.float32)
            else:
                # The system's temporary directory is often a RAM disk.
                with tempfile.TemporaryFile(dir=self._get_spill_directory()) as file:
                    self.array = np.memmap(file, np.float32, "w+", shape=shape)
        self.array[index] = values


def load_face_extractor(path: Path, project: Project) -> FeatureExtractor:
    return FeatureExtractor.from_graph(build_embedder_graph(path), project, cached=True)


def load_frozen_extractor(candidate: Candidate, dataset: Dataset) -> FeatureExtractor:
    """Return the extractor of a candidate that caches features."""
    assert candidate.backbone and candidate.caches_features  # noqa: PT018
    if candidate.backbone == EMBEDDER:
        return load_face_extractor(dataset.directory / EMBEDDER_FILE, dataset.project)
    if len(members := candidate.members) > 1:
        return _ConcatenatedExtractor(members, dataset)
    shape = dataset.shards.shape
    identity = compute_extractor_id(candidate, shape)
    return FeatureExtractor(
        identity, lambda: _load_graph(identity, candidate, shape), dataset.project, cached=True
    )


def compute_extractor_id(candidate: Candidate, shape: tuple[int, int, int]) -> str:
    """Hash what a frozen backbone's output depends on. Training records store it as `body_id`."""
    backbone = fetch_backbone(str(candidate.backbone))
    # First, so that an invalid size is rejected before the weights are downloaded.
    input_size = backbone.resolve_input_size(candidate.size, shape[:2])

    mean, std = (
        (backbone.mean, backbone.std) if isinstance(backbone, PretrainedBackbone) else ([], [])
    )
    return compute_cache_key(
        _FEATURE_VERSION,
        (backbone.sha256, mean, std),
        (shape, input_size),
        (candidate.backbone_output, candidate.pooling),
    )


def _load_graph(identity: str, candidate: Candidate, shape: tuple[int, int, int]) -> bytes:
    """Return the converted backbone from the user's cache, converting it if it is not there."""
    # A zip file has a checksum, and no 1 GB limit as an SQLite value has.
    directory = user_cache_path("facecli/backbones", ensure_exists=True)
    path = directory / f"{identity}.v{_GRAPH_VERSION}.zip"
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.read(_GRAPH_ENTRY)
        logger.info("Converting %s to ONNX, once per machine and input size.", candidate.backbone)
        from pipeline.models.conversion import convert_backbone
        from pipeline.models.network import build_backbone

        graph_bytes = convert_backbone(build_backbone(candidate, shape)).SerializeToString()
        with (
            write_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            archive.writestr(_GRAPH_ENTRY, graph_bytes)
        return graph_bytes
