"""Streaming of embeddings to a Parquet or .npy file, which appears only when it is complete."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from serving.batch.formats import encode_utf8
from serving.common.files import write_atomically
from serving.common.progress import track_progress
from serving.errors import UserError, require_extra
from serving.predictor import Embedding

logger = logging.getLogger(__name__)

type EmbeddingWriter = Callable[[Iterator[Embedding], int, Path], None]

_ROW_GROUP_VALUES = 1 << 22


def select_embedding_writer(path: Path) -> EmbeddingWriter:
    match path.suffix.lower():
        case ".npy":
            return _write_npy
        case ".parquet":
            with require_extra("registry"):
                import pyarrow  # noqa: F401 (fails before the model runs)
            return _write_parquet
    raise UserError(f"{path}: unsupported suffix {path.suffix!r}: expected .parquet or .npy")


def write_embeddings(
    embeddings: Iterable[Embedding], path: Path, writer: EmbeddingWriter
) -> Counter[str]:
    """Return the counts of "written" embeddings and of "failed" files, which are logged."""
    counts: Counter[str] = Counter()

    def skip_errors() -> Iterator[Embedding]:
        with track_progress("Embedding", None) as advance:
            for embedding in embeddings:
                advance(1)
                counts["failed" if embedding.error else "written"] += 1
                if embedding.error:
                    logger.warning("%s: %s", embedding.path, embedding.error)
                else:
                    yield embedding

    valid_embeddings = skip_errors()
    first = next(valid_embeddings, None)
    if first is None or first.vector is None:
        raise UserError("no readable image or face was found, so nothing was written")
    writer(chain([first], valid_embeddings), len(first.vector), path)
    return counts


def _write_npy(embeddings: Iterator[Embedding], width: int, path: Path) -> None:
    with (
        write_atomically(path) as array_path,
        write_atomically(path.with_name(f"{path.name}.jsonl")) as index_path,
        array_path.open("wb") as array_file,
        index_path.open("w") as index_file,
    ):
        # NumPy pads the header so that the row count can grow without moving the data.
        header = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        write_array_header_1_0(array_file, header)
        row_count = 0
        for embedding in embeddings:
            array_file.write(np.asarray(embedding.vector, "<f4").tobytes())
            print(json.dumps({"path": embedding.path, "box": embedding.box}), file=index_file)
            row_count += 1
        array_file.seek(0)
        write_array_header_1_0(array_file, header | {"shape": (row_count, width)})


def _write_parquet(embeddings: Iterator[Embedding], width: int, path: Path) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    vector_type = pa.list_(pa.float32(), width)
    schema = pa.schema({"path": pa.string(), "box": pa.list_(pa.int32()), "embedding": vector_type})
    with write_atomically(path) as temporary_path, ParquetWriter(temporary_path, schema) as writer:
        for batch in batched(embeddings, max(1, _ROW_GROUP_VALUES // width)):
            paths, boxes, vectors, _ = zip(*batch, strict=True)
            columns = [list(map(encode_utf8, paths)), boxes, pa.array(vectors, vector_type)]
            writer.write_table(pa.table(columns, schema=schema))
