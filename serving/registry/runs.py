"""Run tags, and lookup of runs by user-supplied references."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from serving.common.names import format_names
from serving.errors import UserError
from serving.registry.store import paginate_results
from serving.registry.versions import find_version

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# Tags of a run.
CANDIDATE = "candidate"
COMMIT = "mlflow.source.git.commit"
COPY_OF = "copy_of_run"
DATA_HASH = "data_hash"
DVC_EXPERIMENT = "dvc_experiment"
MODEL_HASH = "model_sha256"
MODEL_ID = "model_id"
SELECTED_BY = "selected_by"  # space-separated DVC experiments that selected the run
VALIDATION_SET = "validation_set"

_MIN_ID_PREFIX_LENGTH = 6


def search_runs(client: MlflowClient, experiment_name: str, query: str = "") -> Iterator[Run]:
    """Return the runs that match `query`, newest first."""
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment is None:
        names = format_names(entry.name for entry in paginate_results(client.search_experiments))
        raise UserError(f"{experiment_name}: no such MLflow experiment; available: {names}")
    return paginate_results(client.search_runs, [experiment.experiment_id], query, max_results=200)


def find_run(client: MlflowClient, experiment_name: str, reference: str) -> Run | None:
    """Find a run by name, id prefix, registry URI, model SHA-256 or DVC experiment."""
    if reference.startswith("models:/"):
        run_id = find_version(client, reference).run_id
        return client.get_run(run_id) if run_id else None
    # `reference` is compared in Python, because MLflow's filter syntax has no escapes.
    for run in search_runs(client, experiment_name):
        tags = run.data.tags
        if reference in (
            run.info.run_name,
            tags.get(MODEL_HASH),
            *tags.get(SELECTED_BY, "").split(),
        ):
            return run
        if len(reference) >= _MIN_ID_PREFIX_LENGTH and run.info.run_id.startswith(reference):
            return run
    # A model file names the run that trained it, which may be in another store.
    copied_runs = search_runs(client, experiment_name, f"tags.{COPY_OF} != ''")
    return next((run for run in copied_runs if run.data.tags[COPY_OF] == reference), None)


def describe_known_runs(client: MlflowClient, experiment_name: str) -> str:
    """List the runs that have a model and the DVC experiments, for an error message."""
    runs = list(search_runs(client, experiment_name, f"tags.{MODEL_ID} != ''"))
    dvc_experiments = (name for run in runs for name in run.data.tags.get(SELECTED_BY, "").split())
    return (
        f"the runs with a model are {format_names(run.info.run_name for run in runs)}; "
        f"the DVC experiments are {format_names(dict.fromkeys(dvc_experiments))}"
    )


def build_version_tags(run: Run) -> dict[str, str]:
    """Return the tags that MLflow's list of versions displays."""
    tags = {key: run.data.tags[key] for key in (CANDIDATE, DATA_HASH) if key in run.data.tags}
    for key in ("validation.accuracy", "test.accuracy"):
        if key in run.data.metrics:
            tags[key] = f"{run.data.metrics[key]:.4f}"
    return tags
