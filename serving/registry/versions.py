"""The versions and aliases of a registered model."""

import json
import re
from typing import TYPE_CHECKING

from mlflow.entities import Metric
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from serving.common.names import format_names
from serving.errors import UserError
from serving.registry.store import ignore_already_exists, is_missing, paginate_results

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

CHAMPION = "champion"
EPOCH_METRIC_PREFIX = "epoch/"

_URI_PATTERN = re.compile(
    r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[^/@]+)|/(?P<version>[0-9]{1,9}))"
)
_HISTORY_TAG = "{alias}_history"


class RegisteredModel:
    """One name in the registry, which need not exist yet."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self.name = name
        self._client = client

    def list_versions(self) -> list[ModelVersion]:
        """Return all versions, newest first."""
        # MLflow's filter syntax has no escapes, so use the quote character that `name` lacks.
        query = f'name = "{self.name}"' if "'" in self.name else f"name = '{self.name}'"
        versions = paginate_results(self._client.search_model_versions, query, max_results=1000)
        return sorted(versions, key=lambda version: -int(version.version))

    def get_aliases(self) -> dict[str, int]:
        """Return the version number of each alias. Search results do not include aliases."""
        aliases = self._client.get_registered_model(self.name).aliases
        # A database returns integers, and a server returns strings.
        return {alias: int(version) for alias, version in aliases.items()}

    def resolve_version(self, reference: str) -> ModelVersion | None:
        """Return the version for a number, an alias or `@alias`, or None."""
        versions = {str(version.version): version for version in self.list_versions()}
        key = reference.removeprefix("@")
        if not versions or key in versions:
            return versions.get(key)
        return versions.get(str(self.get_aliases().get(key)))

    def add_version(
        self, model_id: str, run_id: str, tags: dict[str, str], *, can_be_champion: bool = True
    ) -> int:
        """Register a logged model once, and return its version number.

        With `can_be_champion`, it becomes the champion if there has never been one.
        """
        with ignore_already_exists():
            self._client.create_registered_model(self.name)
        source = f"models:/{model_id}"
        version = next((entry for entry in self.list_versions() if entry.source == source), None)
        if version is None:
            version = self._client.create_model_version(
                self.name, source, run_id, tags, model_id=model_id
            )
        number = int(version.version)
        self._link_logged_model(model_id, number)
        copy_run_data_to_model(self._client, run_id, model_id)
        if can_be_champion and not self._get_alias_history(CHAMPION):
            self.promote_version(number)
        return number

    def promote_version(self, version: int, alias: str = CHAMPION) -> None:
        history = self._get_alias_history(alias)
        self._set_alias(alias, history if history[-1:] == [version] else [*history, version])

    def get_previous_version(self, alias: str) -> int:
        """Return the version that had `alias` before the current one, skipping deleted ones."""
        return self._get_rollback_history(alias)[-1]

    def roll_back_alias(self, alias: str) -> None:
        self._set_alias(alias, self._get_rollback_history(alias))

    def describe_versions(self) -> str:
        if not (versions := self.list_versions()):
            return f"{self.name} has no versions"
        aliases = [f"@{alias} (version {number})" for alias, number in self.get_aliases().items()]
        numbers = format_names(str(version.version) for version in versions)
        return f"{self.name} has {', '.join([*aliases, f'versions {numbers}'])}"

    def _link_logged_model(self, model_id: str, version: int) -> None:
        """Set the tag from which MLflow's UI reads a logged model's registered versions."""
        tags = self._client.get_logged_model(model_id).tags
        links = json.loads(tags.get(MLFLOW_MODEL_VERSIONS, "[]"))
        if (self.name, version) not in [(link["name"], int(link["version"])) for link in links]:
            links.append({"name": self.name, "version": version})
            self._client.set_logged_model_tags(model_id, {MLFLOW_MODEL_VERSIONS: json.dumps(links)})

    def _get_alias_history(self, alias: str) -> list[int]:
        """Return the versions that had `alias`, ending with the current one, whoever set it."""
        tags = self._client.get_registered_model(self.name).tags
        numbers = re.findall("[0-9]+", tags.get(_HISTORY_TAG.format(alias=alias), ""))
        history, current = list(map(int, numbers)), self.get_aliases().get(alias)
        return history if current is None or history[-1:] == [current] else [*history, current]

    def _get_rollback_history(self, alias: str) -> list[int]:
        """Return the history of `alias` as it will be after a rollback."""
        history, current = self._get_alias_history(alias), self.get_aliases().get(alias)
        if not history:
            raise UserError(f"no such alias {alias!r}: {self.describe_versions()}")
        other_versions = {int(version.version) for version in self.list_versions()} - {current}
        while history and history[-1] not in other_versions:
            history.pop()
        if not history:
            raise UserError(
                f"no other version has been {alias}: select one with `facecli models promote`; "
                f"{self.describe_versions()}"
            )
        return history

    def _set_alias(self, alias: str, history: list[int]) -> None:
        self._client.set_registered_model_alias(self.name, alias, str(history[-1]))
        self._client.set_registered_model_tag(
            self.name, _HISTORY_TAG.format(alias=alias), " ".join(map(str, history))
        )


def copy_run_data_to_model(client: MlflowClient, run_id: str, model_id: str) -> None:
    """Give a logged model those parameters and final metrics of its run that it lacks."""
    run_data, model = client.get_run(run_id).data, client.get_logged_model(model_id)
    if params := {key: value for key, value in run_data.params.items() if key not in model.params}:
        client.log_model_params(model_id, params)
    model_values = {(metric.key, metric.value) for metric in model.metrics or []}
    metrics = []
    for key, value in run_data.metrics.items():
        if not key.startswith(EPOCH_METRIC_PREFIX) and (key, value) not in model_values:
            # With the same timestamp and step, the run's own history gains no second point.
            point = max(client.get_metric_history(run_id, key), key=lambda entry: entry.timestamp)
            metrics.append(Metric(key, value, point.timestamp, point.step, model_id=model_id))
    client.log_batch(run_id, metrics)


def get_existing_model(client: MlflowClient, name: str) -> RegisteredModel:
    try:
        client.get_registered_model(name)
    except MlflowException as error:
        if not is_missing(error):
            raise
        names = (model.name for model in paginate_results(client.search_registered_models))
        raise UserError(f"{name}: not in the registry, which has: {format_names(names)}") from error
    return RegisteredModel(client, name)


def find_version(client: MlflowClient, uri: str) -> ModelVersion:
    """Return the version that `models:/NAME@ALIAS` or `models:/NAME/VERSION` names."""
    match = _URI_PATTERN.fullmatch(uri)
    if not match:
        raise UserError(f"{uri}: invalid URI: expected models:/NAME@ALIAS or models:/NAME/VERSION")
    try:
        if match["alias"]:
            return client.get_model_version_by_alias(match["name"], match["alias"])
        return client.get_model_version(match["name"], match["version"])
    except MlflowException as error:
        if not is_missing(error):
            raise
        versions = get_existing_model(client, match["name"]).describe_versions()
        raise UserError(f"{uri}: not in the registry: {versions}") from error
