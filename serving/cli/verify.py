"""The `verify` command."""

import json
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from serving.cli.options import DetectorOption, DeviceOption, EmbedderOption, ThresholdOption

logger = logging.getLogger(__name__)

EXIT_DIFFERENT_PEOPLE = 1


def verify(
    first_path: Annotated[Path, typer.Argument(metavar="A", help="First image.", readable=False)],
    second_path: Annotated[Path, typer.Argument(metavar="B", help="Second image.", readable=False)],
    detector: DetectorOption = None,
    embedder: EmbedderOption = None,
    threshold: ThresholdOption = None,
    output_format: Annotated[Literal["table", "jsonl"], typer.Option("--format")] = "table",
    device: DeviceOption = "auto",
) -> None:
    """Test whether two images show the same person. Exit code 0: same; 1: different; 2: error."""
    from serving.common.project import Project
    from serving.engine.face_reader import FaceReader
    from serving.faces.weights import resolve_face_config

    config = resolve_face_config(Project.find(), detector, embedder)
    if threshold is None:
        threshold = config.thresholds.verify
    reader = FaceReader(config.detector, config.embedder, device, confidence=config.confidence)
    first_face = reader.read_primary_face(first_path, config.min_size)
    second_face = reader.read_primary_face(second_path, config.min_size)
    for path, face in ((first_path, first_face), (second_path, second_face)):
        if face.face_count > 1:
            logger.info(
                "%s has %d faces: using the primary face at %s.",
                path,
                face.face_count,
                list(face.box),
            )
    similarity = float(first_face.embedding @ second_face.embedding)
    is_same_person = similarity >= threshold
    if output_format == "jsonl":
        result = {
            "same": is_same_person,
            "similarity": round(similarity, 4),
            "threshold": threshold,
            "boxes": [first_face.box, second_face.box],
        }
        print(json.dumps(result))
    else:
        decision = "same person" if is_same_person else "different people"
        print(f"{decision} (similarity {similarity:.3f}, threshold {threshold:g})")
    if not is_same_person:
        raise typer.Exit(EXIT_DIFFERENT_PEOPLE)
