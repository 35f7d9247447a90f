"""Face embeddings from a detector and an embedder alone, for `cluster` and `verify`."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from serving.common.files import compute_file_sha256
from serving.common.geometry import Box
from serving.common.vectors import Vectors
from serving.engine.face_encoder import EmbeddedFaces, FaceEncoder
from serving.engine.inputs import ImageInput, to_image_input
from serving.engine.networks import Engine
from serving.errors import ImageError, UserError
from serving.faces.boxes import get_face_size, select_primary_face
from serving.faces.detection import DEFAULT_CONFIDENCE, FaceDetector
from serving.faces.embedder import build_embedder_graph
from serving.faces.quality import MIN_QUALITY, format_low_quality
from serving.media.discovery import InputFile
from serving.runtime.model_parts import compute_body_id
from serving.runtime.providers import Device, DeviceName, select_device


class PrimaryFace(NamedTuple):
    box: Box
    embedding: Vectors
    face_count: int  # in the whole image


class FaceReader:
    """Detects and embeds the faces in image files. It is thread-safe."""

    def __init__(
        self,
        detector: Path,
        embedder: Path,
        device: DeviceName | Device = "auto",
        confidence: float = DEFAULT_CONFIDENCE,
    ) -> None:
        graph = build_embedder_graph(embedder).SerializeToString()
        self.engine = Engine.from_face_models(detector, graph, select_device(device))
        # A model trained on this embedder has the same `body_id`, so `predict` shares the index.
        self.encoder = FaceEncoder(
            FaceDetector(confidence),
            compute_file_sha256(detector),
            compute_body_id(graph),
        )

    def read_files(
        self, files: Iterable[InputFile]
    ) -> Iterator[tuple[Path, EmbeddedFaces | ImageError]]:
        """Yield each file's path with its faces or its error, in order, using every core."""
        files, pending_files = tee(files)
        inputs = map(to_image_input, pending_files)
        for result, file in zip(self.engine.map(self.encoder, inputs), files, strict=True):
            yield file.path, result

    def read(self, path: Path) -> EmbeddedFaces:
        """Return one file's faces. Raise `ImageError` if it cannot be decoded."""
        (result,) = self.encoder(self.engine, [ImageInput(str(path))])
        if isinstance(result, ImageError):
            raise result
        return result

    def read_primary_face(self, path: Path, min_size: int) -> PrimaryFace:
        """Return the subject's face. Raise `UserError` if there is none, or it is not usable."""
        try:
            faces = self.read(path)
        except ImageError as error:
            raise UserError(f"{path}: {error}") from error
        if not faces.boxes:
            raise UserError(f"{path}: no face found")
        index = select_primary_face(faces.boxes, faces.image_size)
        if (size := get_face_size(faces.boxes[index])) < min_size:
            raise UserError(f"{path}: the face is {size} pixels, below faces.min_size={min_size}")
        if faces.qualities[index] < MIN_QUALITY:
            raise UserError(f"{path}: {format_low_quality(faces.qualities[index])}")
        return PrimaryFace(faces.boxes[index], faces.embeddings[index], len(faces.boxes))
