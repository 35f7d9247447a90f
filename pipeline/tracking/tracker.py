"""The project's MLflow experiment: creation and lookup of runs, and model registration."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.params.candidate import Candidate
from pipeline.params.schema import Params
from pipeline.tracking.leases import find_expired_leases, hold_lease
from pipeline.tracking.run import Run
from pipeline.tracking.run_metadata import (
    build_run_params,
    build_run_tags,
    flatten_mapping,
    format_param,
    get_dvc_experiment,
)
from pipeline.tracking.views import EXPERIMENT_KIND_TAGS, build_view_tags
from serving.common.files import compute_cache_key
from serving.common.project import Project
from serving.registry.runs import COPY_OF, DATA_HASH, build_version_tags
from serving.registry.store import (
    get_artifact_location,
    get_database_path,
    ignore_already_exists,
    is_missing,
    open_store,
    paginate_results,
)
from serving.registry.versions import CHAMPION, RegisteredModel

# The parts of a run's name. Tags survive a rename, and MLflow's UI hides this prefix.
_SERIES_TAG, _NUMBER_TAG = "mlflow.facecli.series", "mlflow.facecli.number"
_SWEEP_KEY_TAG = "sweep_key"
_RUNNING_FILTER = "attributes.status = 'RUNNING'"


class _PendingCallsError(Exception):
    """Keeps a run's lease, so that a later stage terminates the run."""


class Tracker:
    def __init__(self, params: Params, project: Project) -> None:
        self._project = project = project
        self.client = open_store(project)
        self._params = params
        self._experiment_id = self._open_experiment()
        self._lock = project.lock("runs")
        is_local = get_database_path(project) is not None
        # Any dataset may show people, whether or not `faces.enabled` is set.
        self._accepts_images = is_local or params.select.upload_images
        # Run ids are specific to a store, and so are their leases.
        self._lease_kind = (
            "run" if is_local else f"run-{compute_cache_key(self.client.tracking_uri)}"
        )
        self._terminate_killed_runs()

    def start_run(
        self, name: str, candidate: Candidate, dataset: Dataset, commit: str | None
    ) -> AbstractContextManager[Run]:
        tags = build_run_tags(self._params, name, dataset, commit)
        run_id = self._create_numbered_run(name, tags)
        return self._manage_run(run_id, tags, build_run_params(self._params, candidate))

    def start_evaluation_run(
        self, data_hash: str, values: Mapping[str, Any]
    ) -> AbstractContextManager[Run]:
        tags = {DATA_HASH: data_hash}
        return self._manage_run(self._create_numbered_run("evaluation", tags), tags, values)

    def start_parent_run(
        self, series: str, key: str, tags: Mapping[str, str], values: Mapping[str, Any]
    ) -> AbstractContextManager[Run]:
        """Start or resume the single run tagged with `key`, which all machines share."""
        query = f"tags.{_SWEEP_KEY_TAG} = '{key}'"
        with self._lock:
            if not self._search_runs(query):
                created_id = self._create_numbered_run(series, {**tags, _SWEEP_KEY_TAG: key})
                if (
                    self._search_runs(query)[0].info.run_id != created_id
                ):  # Another machine created one first.
                    self.client.delete_run(created_id)
        run_id = self._search_runs(query)[0].info.run_id
        self.client.update_run(run_id, "RUNNING")
        return self._manage_run(run_id, tags, values)

    def start_child_run(
        self, parent: Run, number: int, tags: Mapping[str, str]
    ) -> AbstractContextManager[Run]:
        name = f"{self.client.get_run(parent.id).info.run_name}.{number}"
        tags = {**tags, "mlflow.parentRunId": parent.id}
        # A previous attempt may have been killed on another machine, which holds its lease.
        for previous_run in self._search_runs(
            f"tags.`mlflow.parentRunId` = '{parent.id}' and {_RUNNING_FILTER}"
        ):
            if previous_run.info.run_name == name:
                self.client.set_terminated(previous_run.info.run_id, "KILLED")
        run_id = self.client.create_run(self._experiment_id, None, tags, name).info.run_id
        return self._manage_run(run_id, tags, {})

    def get_run(self, trained: TrainingRecord, dataset: Dataset) -> Run:
        """Return the run for `trained` and the current `export` parameters.

        That is the training run, or a copy of it if it is in another store or already
        has metrics for other export parameters.
        """
        export_params = flatten_mapping(self._params.model_dump(mode="json", include={"export"}))
        with self._lock:
            queries = (
                f"{key} = '{trained.run_id}'" for key in ("attributes.run_id", f"tags.{COPY_OF}")
            )
            runs = (run for query in queries for run in self._search_runs(query))
            matching_runs = (
                run
                for run in runs
                if all(
                    run.data.params.get(key, format_param(value)) == format_param(value)
                    for key, value in export_params.items()
                )
            )
            stored_run = next(matching_runs, None) or self._copy_run(trained, dataset)
            run = self._open_run(stored_run.info.run_id, is_training=False)
            run.log_params(export_params)
        if stored_run.info.status != "FINISHED":
            self._backfill_run(run, trained)
        return run

    def register_model(
        self, logged_model_id: str, run: Run, *, can_be_champion: bool = True
    ) -> tuple[int, int | None]:
        """Add a version, and return its number and the champion's."""
        model = RegisteredModel(self.client, self._params.name)
        version = model.add_version(
            logged_model_id,
            run.id,
            build_version_tags(self.client.get_run(run.id)),
            can_be_champion=can_be_champion,
        )
        return version, model.get_aliases().get(CHAMPION)

    register = register_model

    def _open_run(self, run_id: str, *, is_training: bool) -> Run:
        return Run(
            self._project,
            self.client,
            run_id,
            is_training=is_training,
            accepts_images=self._accepts_images,
        )

    @contextmanager
    def _manage_run(
        self, run_id: str, tags: Mapping[str, str], values: Mapping[str, Any]
    ) -> Iterator[Run]:
        run = self._open_run(run_id, is_training=True)
        with suppress(_PendingCallsError), hold_lease(self._project, self._lease_kind, run_id):
            try:
                run.log_params(values)
                run.log_dataset(self._params.name, tags[DATA_HASH])
                yield run
            except KeyboardInterrupt:
                run.status = "KILLED"
                raise
            except Exception as error:
                run.mark_failed(str(error))
                raise
            finally:
                is_flushed = run.finish_run()
            if not is_flushed:
                raise _PendingCallsError

    def _create_numbered_run(self, series: str, tags: Mapping[str, str]) -> str:
        with self._lock:
            latest_runs = self.client.search_runs(
                [self._experiment_id],
                f"tags.`{_SERIES_TAG}` = '{series}'",
                mlflow.entities.ViewType.ALL,
                max_results=1,
            )
            number = str(int(latest_runs[0].data.tags[_NUMBER_TAG]) + 1 if latest_runs else 1)
            name = "-".join(filter(None, (series, number, get_dvc_experiment())))
            tags = {**tags, _SERIES_TAG: series, _NUMBER_TAG: number}
            return str(self.client.create_run(self._experiment_id, None, tags, name).info.run_id)

    def _copy_run(self, trained: TrainingRecord, dataset: Dataset) -> mlflow.entities.Run:
        tags = build_run_tags(self._params, trained.name, dataset, trained.git_commit)
        run_id = self._create_numbered_run(trained.name, {**tags, COPY_OF: trained.run_id})
        return self.client.get_run(run_id)

    def _backfill_run(self, run: Run, trained: TrainingRecord) -> None:
        """Log the data that the store lacks, from the training record."""
        run.log_params(build_run_params(self._params, trained.candidate))
        run.log_dataset(self._params.name, self.client.get_run(run.id).data.tags[DATA_HASH])
        logged_epochs = {
            point.step for point in self.client.get_metric_history(run.id, "epoch/train_loss")
        }
        for epoch, metrics in enumerate(trained.history, start=1):
            if epoch not in logged_epochs:
                run.log_epoch(epoch, metrics)
        run.log_metrics({"train_seconds": trained.seconds})
        run.log_text(trained.layer_table, "layers.txt")
        run.finish_run()

    def _search_runs(self, query: str) -> list[mlflow.entities.Run]:
        """Return the runs that match `query`, oldest first."""
        order = ["attributes.start_time ASC"]
        return list(
            paginate_results(self.client.search_runs, [self._experiment_id], query, order_by=order)
        )

    def _open_experiment(self) -> str:
        name = self._params.name
        if self.client.get_experiment_by_name(name) is None:
            with ignore_already_exists():
                created_id = self.client.create_experiment(
                    name, get_artifact_location(self._project, name), EXPERIMENT_KIND_TAGS
                )
                for key, value in build_view_tags(created_id).items():
                    self.client.set_experiment_tag(created_id, key, value)
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _terminate_killed_runs(self) -> None:
        for run_id in find_expired_leases(self._project, self._lease_kind):
            try:
                if self.client.get_run(run_id).info.status == "RUNNING":
                    self.client.set_terminated(run_id, "KILLED")
            except MlflowException as error:
                if not is_missing(error):  # It may have been deleted since.
                    raise
