"""Removal of models, images and names from the project's own MLflow store."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow

from pipeline.datasets.editing import remove_empty_directories
from pipeline.erasure.mentions import NameMatcher
from pipeline.paths import METRICS
from pipeline.tracking.run import CORRECTNESS_FILE, JACKKNIFE_FILE
from serving.common.project import ARTIFACTS, MODEL_FILE, Project
from serving.registry.runs import MODEL_HASH, MODEL_ID
from serving.registry.store import (
    DATABASE,
    open_existing_store,
    paginate_results,
    to_sqlite_uri,
)
from serving.registry.versions import RegisteredModel

# Every other artifact can show images or labels. Users can log their own, so this is an allowlist.
_RETAINED_ARTIFACTS = (
    CORRECTNESS_FILE,
    JACKKNIFE_FILE,
    "layers.txt",
    "network.png",
    "candidates_curves.png",
)
_LABEL_PARAMS = "('preprocess.classes', 'preprocess.exclude')"
_TEXT_TAGS = "('error', 'chance_warning', 'mlflow.note.content')"
# The table, column and condition of every value that can hold a label or free text. Other values
# stay, because a label such as "1" or "train" would match unrelated parameters.
_TEXT_COLUMNS = (
    ("params", "value", f"key IN {_LABEL_PARAMS}"),
    ("logged_model_params", "param_value", f"param_key IN {_LABEL_PARAMS}"),
    ("tags", "value", f"key IN {_TEXT_TAGS}"),
    ("registered_models", "description", "description IS NOT NULL"),
)


def list_stored_models(project: Project) -> list[Path]:
    return sorted((project.root / ARTIFACTS).rglob(MODEL_FILE.name))


def erase_store(project: Project, matcher: NameMatcher) -> None:
    """Delete every model and figure. Runs keep their parameters and metrics."""
    if (database := project.root / DATABASE).exists():
        with project.lock("store"):
            _delete_models(mlflow.MlflowClient(to_sqlite_uri(database), to_sqlite_uri(database)))
            _redact_database(database, matcher)
    root = project.root / ARTIFACTS
    for directory, _, file_names in root.walk(top_down=False):
        for name in set(file_names).difference(_RETAINED_ARTIFACTS):
            (directory / name).unlink()
        remove_empty_directories(root, [directory])


def promote_current_model(project: Project, name: str) -> int | None:
    """Make the version of the last `dvc repro` the champion, unless it is at chance level."""
    metrics = json.loads((project.root / METRICS).read_bytes())
    if "chance_warning" in metrics:
        return None
    model = RegisteredModel(open_existing_store(project), name)
    versions = model.list_versions()
    version = next((v for v in versions if v.run_id == metrics["run_id"]), versions[0])
    model.promote_version(int(version.version))
    return int(version.version)


def _delete_models(client: mlflow.MlflowClient) -> None:
    """MLflow keeps a deleted version's number, so an old URI never names a new model."""
    for version in list(paginate_results(client.search_model_versions)):
        client.delete_model_version(version.name, version.version)
    experiment_ids = [entry.experiment_id for entry in paginate_results(client.search_experiments)]
    for model in list(paginate_results(client.search_logged_models, experiment_ids)):
        client.delete_logged_model(model.model_id)


def _redact_database(database: Path, matcher: NameMatcher) -> None:
    """Use SQL, because MLflow's parameters are immutable and its deletions keep the rows."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        connection.create_function("redact", 1, lambda text: text and matcher.redact(text))
        with connection:
            connection.execute("DELETE FROM tags WHERE key IN (?, ?)", (MODEL_ID, MODEL_HASH))
            for table, column, condition in _TEXT_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = redact({column}) WHERE {condition}"
                )
        connection.execute("VACUUM")  # Free pages keep the previous values.
