"""The `embed` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.exits import EXIT_PARTIAL_FAILURE
from serving.cli.options import DeviceOption, InputPathsArgument, ModelOption

logger = logging.getLogger(__name__)


def embed(
    output: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A .parquet file, or a .npy file with its index in FILE.jsonl."
        ),
    ],
    paths: InputPathsArgument = None,
    model: ModelOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Write one embedding per image, or per face."""
    from serving.batch.embeddings import select_embedding_writer, write_embeddings
    from serving.cli.inputs import find_inputs, parse_paths
    from serving.common.project import Project
    from serving.media.discovery import ImageScanner
    from serving.predictor import Predictor
    from serving.registry.locator import locate_model

    writer, scanner = select_embedding_writer(output), ImageScanner()
    inputs, _ = find_inputs(parse_paths(paths), scanner)
    predictor = Predictor(locate_model(model, Project.find()), device, with_embeddings=True)
    counts = write_embeddings(predictor.embed_files(inputs), output, writer)
    logger.info("Wrote %d embeddings to %s.", counts["written"], output)
    for note in scanner.format_notes():
        logger.info("%s", note)
    if counts["failed"]:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)
