"""`facecli forget`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from serving.common.console import escape_control_characters
from serving.common.project import Project
from serving.errors import UserError, require_extra

if TYPE_CHECKING:
    from pipeline.erasure.plan import ErasurePlan

_MAX_LISTED_PATHS = 20


def forget_label(
    label: Annotated[str, typer.Argument(metavar="LABEL", help="A person or class.")],
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask to confirm.")] = False,
) -> None:
    """Erase a person or class from the data, caches, reports and stored models, and retrain."""
    from pipeline.params.loading import load_project_params

    project = Project.find()
    params = load_project_params(project)
    with require_extra("train"):
        from pipeline.datasets.editing import lock_data
        from pipeline.erasure import steps
        from pipeline.erasure.dvc_store import check_no_stage_runs
        from pipeline.erasure.mentions import find_mentions
        from pipeline.erasure.plan import ErasurePlan, create_plan

    with lock_data(project):
        check_no_stage_runs(project)
        if plan := ErasurePlan.read_journal(project):
            if not plan.is_for(label):
                raise UserError(
                    f"forgetting {plan.label!r} is incomplete: run `facecli forget` for it first"
                )
            print("Resuming an interrupted run.")
        else:
            plan = create_plan(project, params, label)
            _print_plan(plan, steps.describe_derived_files(project))
            if not is_confirmed:
                typer.confirm("This cannot be undone. Continue?", abort=True)
            check_no_stage_runs(project)
        steps.execute_plan(project, plan)
    print(escape_control_characters(f"Erased {plan.label}."))
    mentions = list(find_mentions(project, plan.matcher))
    _print_list("The name still occurs in these, which were not changed:", _truncate(mentions))
    _print_list("Delete these copies separately:", steps.describe_external_copies(project))


def _print_plan(plan: ErasurePlan, derived_files: Sequence[str]) -> None:
    # The label's own images are expected. Every other file is listed, however many there are.
    for title, paths, limit in (
        (f"Images labelled {plan.label}", plan.labelled_paths, _MAX_LISTED_PATHS),
        ("Images with other labels, or none, that show it", plan.other_image_paths, None),
        ("Sidecars and other files", plan.companion_paths, None),
    ):
        lines = [f"data/{path}" for path in paths]
        _print_list(f"{title}, to delete ({len(paths)}):", _truncate(lines) if limit else lines)
    _print_list("Also to delete:", ["its rows in the tables in data/", *derived_files])


def _truncate(lines: Sequence[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_LISTED_PATHS
    return [*lines[:_MAX_LISTED_PATHS], *[f"and {omitted_count} more"] * (omitted_count > 0)]


def _print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        for line in (title, *(f"  {line}" for line in lines)):
            print(escape_control_characters(line))
