"""`facecli init`"""

from pathlib import Path
from typing import Annotated

import typer

from pipeline import DEFAULT_RECIPE
from serving.errors import require_extra


def init_project(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The project directory to create.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A directory or archive of labelled images, a label table, or a public data set. "
            "[default: no images; label them with `facecli review`]",
        ),
    ] = None,
    recipe: Annotated[
        str,
        typer.Option(metavar="NAME", help="A name from `facecli recipes`, or a recipe file."),
    ] = DEFAULT_RECIPE,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key of params.yaml."),
    ] = None,
) -> None:
    """Create a Git and DVC project from labelled images. The source files are not modified."""
    with require_extra("train"):
        from pipeline.scaffold.project import create_project

    create_project(directory, data, recipe, overrides or [])
