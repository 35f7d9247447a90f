"""`facecli compare`"""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from serving.common.console import escape_control_characters
from serving.common.project import Project
from serving.errors import UserError, require_extra

if TYPE_CHECKING:
    from pipeline.tracking.comparison import RunComparison

logger = logging.getLogger(__name__)


def compare(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Runs, versions, aliases, DVC experiments, models:/ URIs or .onnx files.",
        ),
    ] = None,
    last: Annotated[
        int, typer.Option(min=1, help="Without RUN: the number of newest models to list.")
    ] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per run.")] = False,
) -> None:
    """Show runs' accuracy, latency and size. For named runs, add a paired significance test."""
    with require_extra("train"):
        from pipeline.params.loading import load_project_params
        from pipeline.tracking.comparison import RunComparison
        from serving.common.tables import format_table
        from serving.registry.store import translate_store_errors

    project = Project.find()
    params = load_project_params(project)
    with translate_store_errors():
        comparison = RunComparison(project, params, runs or [], last)
        mismatch = comparison.describe_data_mismatch()
        held_out = _compare_on_held_out(project, comparison) if runs and mismatch else {}
        if as_json:
            for record in comparison.build_records():
                print(json.dumps(record | {"held_out": held_out.get(record["run"])}))
        else:
            print(format_table(comparison.build_table()))
        if runs and not as_json:
            if len(differences := comparison.build_difference_table()) > 1:
                print("", format_table(differences), sep="\n")
            if verdicts := comparison.describe_paired_tests():
                print("", *map(escape_control_characters, verdicts), sep="\n")
            if held_out:
                print("", format_table(_build_held_out_table(held_out)), sep="\n")
    if mismatch:
        hint = "" if runs else " Name two runs to compare them on held-out images."
        logger.warning("%s%s", mismatch, " Use the HELD-OUT scores." if held_out else hint)


def _compare_on_held_out(
    project: Project, comparison: RunComparison
) -> dict[str, dict[str, float]]:
    """Return each run's score on images that no run trained on, tested against the best."""
    from pipeline.deployment.held_out import score_on_held_out
    from pipeline.evaluation.paired_tests import summarize_paired_test

    with TemporaryDirectory() as directory:
        try:
            paths = comparison.download_models(Path(directory))
            scores = score_on_held_out(project, list(paths.values()))
        except UserError as error:
            logger.warning("Not compared on held-out images: %s.", error)
            return {}
    best = max(scores, key=lambda score: score.value)
    return {
        name: {
            score.metric: score.value,
            "accuracy": float(score.is_correct.mean()),
            "images": len(score.is_correct),
            **summarize_paired_test(score, best),
        }
        for name, score in zip(paths, scores, strict=True)
    }


def _build_held_out_table(held_out: dict[str, dict[str, float]]) -> list[list[str]]:
    from serving.common.tables import format_score

    return [["RUN", "HELD-OUT", "IMAGES", "P-VALUE AGAINST THE BEST"]] + [
        [
            name,
            format_score(score["accuracy"], score.get("mean_average_precision")),
            str(score["images"]),
            f"{score['p_value']:.2g}",
        ]
        for name, score in held_out.items()
    ]
