"""`facecli models`"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import JsonOption
from serving.common.console import escape_control_characters
from serving.common.project import Project
from serving.errors import require_extra
from serving.registry.locator import locate_model

if TYPE_CHECKING:
    from serving.registry.releases import RegistryClient

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="List, promote and roll back registered models, and trace a model file.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

NameOption = Annotated[
    str | None, typer.Option(help="The registered model. [default: name in params.yaml]")
]
AliasOption = Annotated[str, typer.Option(help="The alias to move.")]

_MAX_LISTED_LABELS = 8


@app.command("list")
def list_versions(name: NameOption = None) -> None:
    """Show each version, with its aliases, scores, data and commit."""
    from serving.common.tables import format_table

    with _open_registry(name) as registry:
        print(format_table(registry.build_table()))


@app.command("promote")
def promote_version(
    target: Annotated[
        str,
        typer.Argument(metavar="VERSION", help="A version, alias, run, DVC experiment or file."),
    ],
    alias: AliasOption = "champion",
    name: NameOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote it even if it is worse than the champion.")
    ] = False,
) -> None:
    """Make a version the champion, unless it is significantly worse on held-out images."""
    with _open_registry(name) as registry:
        check = None if force else _check_challenger
        logger.info("%s", registry.promote_version(target, alias, check))


@app.command("rollback")
def roll_back_alias(alias: AliasOption = "champion", name: NameOption = None) -> None:
    """Move the champion alias back to its previous version."""
    with _open_registry(name) as registry:
        logger.info("%s", registry.roll_back_alias(alias))


@app.command("show")
def show_provenance(
    model: Annotated[
        str | None, typer.Argument(metavar="[FILE|URI]", help="[default: models/model.onnx]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the run, commit and data version that produced a model."""
    from serving.registry.provenance import describe_provenance

    project = Project.find()
    provenance = describe_provenance(locate_model(model, project), project)
    if as_json:
        print(json.dumps(provenance))
        return
    labels, commit = provenance["labels"], provenance["recorded_in"]
    suffix = ", ..." if len(labels) > _MAX_LISTED_LABELS else ""
    fields = {
        "Model": model or provenance["file"],
        "SHA-256": provenance["sha256"],
        "Candidate": provenance["candidate"],
        "MLflow run": provenance["run_id"],
        "Data version": provenance["data_hash"],
        "Trained from": provenance["git_commit"] or "no commit",
        "Recorded in": commit or "no commit in this repository",
        "Classes": f"{len(labels)}: {', '.join(labels[:_MAX_LISTED_LABELS])}{suffix}",
        "Input": " x ".join(map(str, provenance["input"])),
    }
    for field, value in fields.items():
        print(escape_control_characters(f"{field:<13} {value}"))


def _check_challenger(challenger: Path, champion: Path) -> None:
    try:
        from pipeline.deployment.held_out import NotComparableError, check_promotion
    except ModuleNotFoundError:
        logger.warning("Not compared with the champion: that requires the 'train' extra.")
        return
    try:
        logger.info("%s", check_promotion(Project.find(), challenger, champion))
    except NotComparableError as error:
        logger.warning("Not compared with the champion: %s.", error)


@contextmanager
def _open_registry(name: str | None) -> Iterator[RegistryClient]:
    with require_extra("registry"):
        from serving.registry.releases import RegistryClient
        from serving.registry.store import translate_store_errors

    with translate_store_errors():
        yield RegistryClient(Project.find(), name)
