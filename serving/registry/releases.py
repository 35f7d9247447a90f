"""The operations behind `facecli models list`, `promote` and `rollback`."""

import filecmp
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from mlflow.exceptions import MlflowException

from serving.common.names import format_names
from serving.common.project import Project
from serving.common.tables import format_accuracy
from serving.common.yaml_files import read_yaml
from serving.errors import UserError
from serving.registry.download import download_model
from serving.registry.locator import locate_model
from serving.registry.runs import (
    COMMIT,
    DATA_HASH,
    MODEL_ID,
    build_version_tags,
    describe_known_runs,
    find_run,
)
from serving.registry.store import is_missing, open_existing_store, paginate_results
from serving.registry.versions import CHAMPION, RegisteredModel, find_version, get_existing_model
from serving.runtime.model_card import read_model_card


class RegistryClient:
    """Manages the versions of one registered model, by default the project's."""

    def __init__(self, project: Project, name: str | None) -> None:
        self._project = project
        self._client = open_existing_store(project)
        self.name = name or self._get_default_name()

    def build_table(self) -> list[list[str]]:
        model = get_existing_model(self._client, self.name)
        aliases = model.get_aliases()
        rows = [["VERSION", "ALIASES", "RUN", "VALIDATION", "TEST", "DATA", "COMMIT", "REGISTERED"]]
        for version in model.list_versions():
            names = ", ".join(name for name in aliases if aliases[name] == int(version.version))
            created_at = datetime.fromtimestamp(version.creation_timestamp / 1000)
            run_cells = self._build_run_cells(version.run_id)
            rows.append([str(version.version), names, *run_cells, f"{created_at:%Y-%m-%d %H:%M}"])
        return rows

    def promote_version(
        self, target: str, alias: str, check_challenger: Callable[[Path, Path], None] | None = None
    ) -> str:
        """Move `alias` to `target`, and return a description of the change.

        `check_challenger` receives the new and the current champion's files, and may raise.
        """
        _validate_alias(alias)
        version = self._resolve_version(target)
        model = get_existing_model(self._client, self.name)
        old_version = model.get_aliases().get(alias)
        path = self._download_version(version)
        if check_challenger and alias == CHAMPION and old_version not in (None, version):
            check_challenger(path, self._download_version(old_version))
        model.promote_version(version, alias)
        return self._describe_change(alias, version, old_version)

    def roll_back_alias(self, alias: str) -> str:
        """Move `alias` to its previous version, and return a description of the change."""
        model = get_existing_model(self._client, self.name)
        old_version, version = model.get_aliases().get(alias), model.get_previous_version(alias)
        self._download_version(version)
        model.roll_back_alias(alias)
        return self._describe_change(alias, version, old_version)

    def _resolve_version(self, target: str) -> int:
        """Return the version number for `target`, registering a run that has no version."""
        if target.startswith("models:/"):
            version = find_version(self._client, target)
            self.name = version.name
            return int(version.version)
        model = RegisteredModel(self._client, self.name)
        if model_version := model.resolve_version(target):
            return int(model_version.version)
        if target.endswith(".onnx"):
            return self._find_file_version(model, locate_model(target, self._project))
        if self._client.get_experiment_by_name(self.name) is None:
            versions = get_existing_model(self._client, self.name).describe_versions()
            raise UserError(f"{target}: no such version: {versions}")
        run = find_run(self._client, self.name, target)
        if run is None or MODEL_ID not in run.data.tags:
            reason = "the run has no logged model" if run else "no such version or run"
            known_runs = describe_known_runs(self._client, self.name)
            raise UserError(f"{target}: {reason}: {model.describe_versions()}; {known_runs}")
        return model.add_version(run.data.tags[MODEL_ID], run.info.run_id, build_version_tags(run))

    def _find_file_version(self, model: RegisteredModel, path: Path) -> int:
        """Return the version that has the same content as `path`."""
        run_id = read_model_card(path).run_id
        # The file's own run comes first, so that usually only one version is downloaded.
        for entry in sorted(model.list_versions(), key=lambda entry: entry.run_id != run_id):
            if filecmp.cmp(path, self._download_version(int(entry.version)), shallow=False):
                return int(entry.version)
        raise UserError(f"{path}: not a registered version: {model.describe_versions()}")

    def _download_version(self, version: int | None) -> Path:
        """Reject a missing or corrupt file, because servers load whatever an alias names."""
        read_model_card(path := download_model(f"models:/{self.name}/{version}", self._project))
        return path

    def _describe_change(self, alias: str, version: int, old_version: int | None) -> str:
        uri = f"models:/{self.name}@{alias}"
        if old_version == version:
            return f"{uri} is version {version} already."
        suffix = f"; it was version {old_version}" if old_version else ""
        return f"{uri} is now version {version}{suffix}."

    def _build_run_cells(self, run_id: str | None) -> list[str]:
        try:
            run = self._client.get_run(run_id or "none")
        except MlflowException as error:
            if not is_missing(error):
                raise
            return ["-"] * 5
        scores = [format_accuracy(run.data.metrics, split) for split in ("validation", "test")]
        hashes = [run.data.tags.get(key, "-")[:8] for key in (DATA_HASH, COMMIT)]
        return [run.info.run_name, *scores, *hashes]

    def _get_default_name(self) -> str:
        """Return `name` from params.yaml, or else the name of the only registered model."""
        with suppress(OSError, UserError):
            return str(read_yaml(self._project.params_path).get("name", "facecli"))
        names = [model.name for model in paginate_results(self._client.search_registered_models)]
        if len(names) != 1:
            raise UserError(f"--name is required; registered models: {format_names(names)}")
        return str(names[0])


def _validate_alias(alias: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,200}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise UserError(
            f"invalid alias {alias!r}: expected 1 to 200 letters, digits, - or _; "
            "MLflow reserves latest and v<number>"
        )
