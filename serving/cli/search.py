"""The `search` command."""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.exits import EXIT_BROKEN_PIPE, EXIT_PARTIAL_FAILURE
from serving.cli.options import (
    CacheOption,
    DeviceOption,
    InputPathsArgument,
    MinConfidenceOption,
    ModelOption,
)
from serving.common.console import escape_control_characters
from serving.errors import UserError

logger = logging.getLogger(__name__)

_DEFAULT_LIMIT = 20
# A library is a dozen objects per image, without cycles, which every collection would traverse.
_GC_THRESHOLD = 2_000_000


def search(
    paths: InputPathsArgument = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME", help="Require this label. Repeatable."),
    ] = None,
    example_path: Annotated[
        Path | None,
        typer.Option(
            "--like",
            metavar="IMAGE",
            help="Rank by similarity to this image, or to its primary face.",
            readable=False,
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            min=-1,
            max=1,
            help="Minimum cosine similarity for --like. [default: a face model's threshold]",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Maximum paths. [default: {_DEFAULT_LIMIT} for --like without a threshold]",
        ),
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = "auto",
    min_confidence: MinConfidenceOption = None,
    cache: CacheOption = True,
) -> None:
    """Print the images that have all the given labels, or are most like an example."""
    if not (labels or example_path):
        raise UserError("no query: pass --label NAME, --like IMAGE or both")
    if threshold is not None and not example_path:
        raise UserError("--threshold requires --like IMAGE")
    from serving.batch import search as queries
    from serving.batch.library import load_library_files
    from serving.batch.source_scanner import SourceImageScanner
    from serving.cli.inputs import find_inputs, parse_paths
    from serving.common.project import Project
    from serving.predictor import Predictor
    from serving.registry.locator import locate_model

    gc.set_threshold(_GC_THRESHOLD)
    project, scanner = Project.find(), SourceImageScanner()
    inputs, _ = find_inputs(parse_paths(paths), scanner, count=False)
    model_path = locate_model(model, project)
    predictor = Predictor(model_path, device, min_confidence=min_confidence, is_lazy=True)
    card = predictor.card
    queries.validate_labels(labels or (), card.labels)
    index_project = project if cache else None
    example = None
    if example_path:
        example = queries.embed_example(predictor, example_path, index_project)
    library = load_library_files(predictor, inputs, index_project)
    candidates = queries.filter_by_labels(library, predictor, labels) if labels else library
    matches = candidates.image_paths
    if example is not None:
        if threshold is None and card.faces:
            threshold = card.unknown_threshold
        if threshold is None:
            threshold, limit = float("-inf"), limit or _DEFAULT_LIMIT
        min_face_size = card.faces.min_size if card.faces else 0
        matches = queries.rank_by_similarity(candidates, example, threshold, min_face_size)
    matches = matches[:limit]
    try:
        _print_paths(matches)
    except BrokenPipeError:
        raise typer.Exit(EXIT_BROKEN_PIPE) from None
    logger.info("Found %d of %d images.", len(matches), len(library.image_paths))
    for note in scanner.format_notes():
        logger.info("%s", note)
    if library.errors:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def _print_paths(paths: list[Path]) -> None:
    """Write file system bytes, so that a name that is not UTF-8 stays usable in a pipe."""
    with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.writelines(os.fsencode(escape_control_characters(str(p))) + b"\n" for p in paths)
