"""`facecli review`"""

from pathlib import Path
from typing import Annotated

import typer

from serving.common.project import Project
from serving.errors import UserError, require_extra


def review_labels(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Unlabelled images and directories. [default: review only data/]",
            readable=False,
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8050,
) -> None:
    """Label images, correct predictions and retrain, on a local page."""
    project = Project.find()
    if not project.is_initialized:
        raise UserError("not in a project: run this in one, or create one with `facecli init`")
    for path in paths or ():
        if not path.exists():
            raise UserError(f"{path}: no such file or directory")
    with require_extra("train"):
        from pipeline.review.server import run_review_server

    run_review_server(project, paths or [], port)
