"""`facecli sweep`"""

import warnings
from contextlib import chdir
from typing import Annotated

import typer

from serving.common.project import Project
from serving.errors import require_extra


def sweep(
    apply: Annotated[
        bool, typer.Option("--apply", help="Write the best trial's values into params.yaml.")
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete this sweep's previous trials first.")
    ] = False,
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="OPTUNA_STORAGE",
            help="A database through which several machines share the search.",
        ),
    ] = None,
) -> None:
    """Search the values under `sweep:` in params.yaml. Rerun to resume."""
    with require_extra("train"):
        import optuna

        from pipeline.sweeps.command import run_sweep
        from serving.common.tables import format_table

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    project = Project.find()
    with chdir(project.root):
        run_sweep(
            project, storage, lambda rows: print(format_table(rows)), fresh=fresh, apply=apply
        )
