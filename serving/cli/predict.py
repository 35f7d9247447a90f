"""The `predict` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from serving.cli.exits import EXIT_BROKEN_PIPE, EXIT_PARTIAL_FAILURE
from serving.cli.options import (
    CacheOption,
    DeviceOption,
    InputPathsArgument,
    MinConfidenceOption,
    ModelOption,
    UnknownOption,
)


def predict(
    paths: InputPathsArgument = None,
    model: ModelOption = None,
    output_format: Annotated[
        Literal["table", "csv", "jsonl", "parquet"] | None,
        typer.Option("--format", help="[default: from the suffix of --output, else table]"),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write predictions to this file instead of stdout."),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Fail instead of restarting if an interrupted --output is from a different job. "
            "The same job always resumes.",
        ),
    ] = False,
    sort_into: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Symlink each image into one directory per label."),
    ] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Sort copies instead of symlinks.")] = False,
    annotate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write copies with boxes and labels drawn.")
    ] = None,
    xmp: Annotated[
        bool,
        typer.Option("--xmp", help="Write face regions and keywords to a sidecar of each image."),
    ] = False,
    device: DeviceOption = "auto",
    unknown: UnknownOption = True,
    min_confidence: MinConfidenceOption = None,
    cache: CacheOption = True,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run on this Ray cluster. Enables s3:// inputs."),
    ] = None,
) -> None:
    """Classify images, or identify the faces in them."""
    from serving.cli.inputs import parse_paths
    from serving.cli.predict_job import PredictJob
    from serving.common.project import Project
    from serving.media import s3

    job = PredictJob(
        project=Project.find(),
        paths=parse_paths(paths),
        model=model,
        output_format=output_format,
        output=None if output is None else s3.parse_path(output),
        resume=resume,
        sort_directory=sort_into,
        copy=copy,
        annotation_directory=annotate,
        xmp=xmp,
        device=device,
        unknown=unknown,
        min_confidence=min_confidence,
        cache=cache,
        ray_address=ray,
    )
    try:
        error_count = job.run()
    except BrokenPipeError:
        raise typer.Exit(EXIT_BROKEN_PIPE) from None
    if error_count:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)
