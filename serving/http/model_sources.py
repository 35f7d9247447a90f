"""The sources of a served model, a file or a registry URI, and detection of their changes."""

from collections.abc import Hashable
from pathlib import Path
from typing import Protocol

from serving.common.files import compute_file_sha256, get_file_signature
from serving.common.project import Project
from serving.registry.locator import locate_model
from serving.runtime.model_card import DETECTOR_FILE


class ModelSource(Protocol):
    is_watched: bool

    def get_revision(self) -> Hashable:
        """Return a cheaply computed value that changes whenever the model does."""

    def fetch_model(self, revision: Hashable) -> tuple[Path, str]:
        """Return the local file of `revision`, and the version string reported to clients."""

    def has_changed(self, revision: Hashable) -> bool:
        """Return whether the file from `fetch_model` no longer contains `revision`."""


def open_model_source(project: Project, model: str | None, watch: bool) -> ModelSource:
    path = locate_model(model, project)  # It reports a missing file, registry or extra.
    if model is not None and model.startswith("models:/"):
        return _RegistrySource(project, model)
    return _FileSource(path, watch)


class _FileSource:
    def __init__(self, path: Path, watch: bool) -> None:
        self.is_watched = watch
        self._path = path

    def get_revision(self) -> Hashable:
        detector_path = self._path.with_name(DETECTOR_FILE)
        paths = [self._path, detector_path] if detector_path.exists() else [self._path]
        return tuple(map(get_file_signature, paths))

    def fetch_model(self, revision: Hashable) -> tuple[Path, str]:
        return self._path, compute_file_sha256(self._path)[:12]

    def has_changed(self, revision: Hashable) -> bool:
        return self.get_revision() != revision


class _RegistrySource:
    """Imports the registry modules lazily, because they need the `registry` extra."""

    def __init__(self, project: Project, uri: str) -> None:
        from serving.registry.store import open_store, translate_store_errors

        self.is_watched = "@" in uri
        self._project, self._uri = project, uri
        with translate_store_errors():
            self._client = open_store(project)

    def get_revision(self) -> Hashable:
        from serving.registry.store import translate_store_errors
        from serving.registry.versions import find_version

        with translate_store_errors():
            version = find_version(self._client, self._uri)
        return f"models:/{version.name}/{version.version}"

    def fetch_model(self, revision: Hashable) -> tuple[Path, str]:
        from serving.registry.download import download_model

        uri = str(revision)  # It has a version number, because the alias may have moved again.
        return download_model(uri, self._project), uri.rpartition("/")[2]

    def has_changed(self, revision: Hashable) -> bool:
        return False  # Registered versions are immutable.
