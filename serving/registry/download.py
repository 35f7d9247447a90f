"""Download of registered models."""

import shutil
import tempfile
from pathlib import Path

import mlflow
from filelock import FileLock
from platformdirs import user_cache_path

from serving.common.files import compute_cache_key
from serving.common.project import MODEL_FILE, Project
from serving.errors import UserError
from serving.registry.store import get_database_path, open_existing_store, translate_store_errors
from serving.registry.versions import find_version


def download_model(uri: str, project: Project) -> Path:
    """Return the local file for a registry URI, downloading each version once."""
    with translate_store_errors():
        client = open_existing_store(project)
        version = find_version(client, uri)
        # Models from a local store are cached in the project, so that deleting it deletes them.
        cache_directory = (
            project.get_state_directory("models")
            if get_database_path(project)
            else user_cache_path("facecli/models", ensure_exists=True)
        )
        directory = cache_directory / compute_cache_key(
            version.name, version.version, version.creation_timestamp
        )
        with (
            FileLock(f"{directory}.lock"),
            tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory,
        ):
            if not (directory / MODEL_FILE.name).exists():
                source = client.get_model_version_download_uri(version.name, version.version)
                download_path = mlflow.artifacts.download_artifacts(
                    source,
                    dst_path=f"{temporary_directory}/model",
                    tracking_uri=client.tracking_uri,
                )
                if not Path(download_path, MODEL_FILE.name).is_file():
                    raise UserError(f"{uri}: contains no {MODEL_FILE.name}: use another version")
                shutil.rmtree(directory, ignore_errors=True)
                Path(download_path).rename(directory)
    return directory / MODEL_FILE.name
