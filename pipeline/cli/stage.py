"""`facecli stage`, which a project's dvc.yaml calls."""

from typing import Annotated

import typer

from serving.errors import require_extra


def stage(name: str, candidate: Annotated[str | None, typer.Argument()] = None) -> None:
    """Run one stage of dvc.yaml."""
    with require_extra("train"):
        from pipeline.stages import run_stage

        run_stage(name, candidate)
