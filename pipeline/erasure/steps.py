"""The steps of `forget`. Each can be repeated, and all but the last two work without training."""

import logging
import subprocess
import sys
from collections.abc import Callable

from pipeline.datasets.editing import declare_multi_label
from pipeline.datasets.subset import resolve_class_names
from pipeline.erasure.data_files import remove_data_files
from pipeline.erasure.dvc_store import erase_dvc_history, get_dvc_locations
from pipeline.erasure.mlflow_store import erase_store, list_stored_models, promote_current_model
from pipeline.erasure.plan import JOURNAL_DIRECTORY, ErasurePlan
from pipeline.params.editing import edit_params
from pipeline.params.loading import load_project_params
from pipeline.paths import DATA
from pipeline.repository import DVC_COMMAND, build_environment, commit_results
from serving.batch.library import erase_label
from serving.common.files import remove_path
from serving.common.project import MODEL_FILE, STATE_DIRECTORY, Project
from serving.errors import UserError
from serving.index.store import INDEX_FILE
from serving.predictor import Predictor
from serving.registry.store import DATABASE, get_database_path, translate_store_errors
from serving.runtime.model_card import read_model_card

logger = logging.getLogger(__name__)

# These hold locks, and the parameters and scores of sweeps.
_RETAINED_STATE = (".gitignore", "locks", "claims", "sweeps", "cache", JOURNAL_DIRECTORY)
_COMMIT_MESSAGE = "Forget a label"


def execute_plan(project: Project, plan: ErasurePlan) -> None:
    """Run the steps that `plan` has not completed. The erasure does not depend on retraining."""
    for name, (description, run_step) in _STEPS.items():
        if name not in plan.completed_steps:
            plan.write_journal(project)
            logger.info("%s.", description)
            with translate_store_errors():
                run_step(project, plan)
            plan.completed_steps.append(name)
    remove_path(project.get_state_directory(JOURNAL_DIRECTORY))


def describe_derived_files(project: Project) -> list[str]:
    lines = [
        "build/, models/, reports/, checkpoints, caches, and the label's entries in the index",
        f"every model and image in {DATABASE} and mlruns/ ({len(list_stored_models(project))} "
        "models), with their aliases; runs keep their parameters and scores",
        "every DVC experiment",
    ]
    if not get_dvc_locations(project).is_cache_shared:
        lines.append("every earlier data version in DVC's cache, including those of other branches")
    return lines


def describe_external_copies(project: Project) -> list[str]:
    """List the copies that `forget` cannot remove, with the remedy for each."""
    locations = get_dvc_locations(project)
    lines = [
        f"DVC remote {name}: run `dvc gc --workspace --cloud --remote {name}`, and delete its "
        "runs directory"
        for name in locations.remote_names
    ]
    if locations.is_cache_shared:
        lines.append(
            f"the shared DVC cache {locations.cache}: run `dvc gc --workspace --projects ...` "
            "with every project that uses it, and delete its runs directory"
        )
    if get_database_path(project) != project.root / DATABASE:
        lines.append(
            "the store at MLFLOW_TRACKING_URI: delete the earlier model versions and runs, run "
            "`mlflow gc`, and delete facecli/models in each user's cache directory"
        )
    return [
        *lines,
        "the original images and their XMP sidecars",
        "the output of predict, explain, embed and cluster",
        "clones, backups, copies of a model or report, and a running `facecli serve`",
    ]


def erase_data(project: Project, plan: ErasurePlan) -> None:
    if plan.is_multi_label:
        declare_multi_label(project)
    params = load_project_params(project)
    remove_data_files(project.root / DATA, plan.paths, plan.matcher, params.preprocess)
    # A name in these lists is an error once the data lacks it.
    classes, excluded = (
        tuple(name for name in names or () if _is_remaining(name, plan))
        for names in (params.preprocess.classes, params.preprocess.exclude)
    )
    update = {"classes": classes if len(classes) > 1 else None, "exclude": excluded or None}
    if params.preprocess.classes and len(classes) < 2:
        # Without the list, the classes that it left out would be trained on.
        included = resolve_class_names(classes, set(plan.remaining_labels))
        update["exclude"] = tuple(x for x in plan.remaining_labels if x not in included) or None
    if (preprocess := params.preprocess.model_copy(update=update)) != params.preprocess:
        edit_params(project.params_path, params.model_copy(update={"preprocess": preprocess}))


def _is_remaining(name: str, plan: ErasurePlan) -> bool:
    try:
        return bool(resolve_class_names([name], set(plan.remaining_labels)))
    except UserError:
        return False


def _erase_caches(project: Project, plan: ErasurePlan) -> None:
    model_path = project.root / MODEL_FILE
    knows_label = model_path.is_file() and plan.label in read_model_card(model_path).labels
    erase_label(project, plan.label, Predictor(model_path) if knows_label else None, plan.sha256s)
    for path in (project.root / STATE_DIRECTORY).iterdir():
        if path.name not in _RETAINED_STATE:
            remove_path(path)
    for path in project.get_state_directory("cache").iterdir():
        if not path.name.startswith(INDEX_FILE):
            remove_path(path)


def _erase_dvc_history(project: Project, _plan: ErasurePlan) -> None:
    erase_dvc_history(project)


def _erase_store(project: Project, plan: ErasurePlan) -> None:
    erase_store(project, plan.matcher)


def _retrain_model(project: Project, plan: ErasurePlan) -> None:
    params = load_project_params(project)
    labels = set(params.preprocess.classes or plan.remaining_labels)
    if len(labels.difference(params.preprocess.exclude or ())) < 2:
        logger.warning("The project has no model now: training requires two labels.")
        return
    command = [*DVC_COMMAND, "repro"]
    sys.stdout.flush()
    if subprocess.run(command, cwd=project.root, env=build_environment()).returncode:
        raise UserError(
            "the label is erased, but `dvc repro` failed: correct the error above, and run the "
            "same command again"
        )
    if version := promote_current_model(project, params.name):
        logger.info("models:/%s@champion is version %d.", params.name, version)


def _commit_results(project: Project, _plan: ErasurePlan) -> None:
    commit_results(project.root, _COMMIT_MESSAGE)


# The index is erased with the help of the model, which the `dvc` step deletes.
_STEPS: dict[str, tuple[str, Callable[[Project, ErasurePlan], None]]] = {
    "data": ("Removing the images", erase_data),
    "caches": ("Erasing the caches and the index", _erase_caches),
    "dvc": ("Erasing DVC's outputs and history", _erase_dvc_history),
    "mlflow": ("Erasing MLflow's models and images", _erase_store),
    "train": ("Retraining", _retrain_model),
    "commit": ("Committing the result", _commit_results),
}
