"""Connection to the MLflow store, and translation of its errors."""

import logging
import os
import re
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import mlflow
import requests
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from serving.common.project import ARTIFACTS, Project
from serving.errors import UserError, format_error, require_extra

if TYPE_CHECKING:
    from mlflow.store.entities import PagedList

DATABASE = "mlflow.db"

_ENVIRONMENT_DEFAULTS = {
    # With MLflow's defaults, a request to an unreachable server retries for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TEAM_MODULES = ("boto3", "botocore", "psycopg")
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_CONNECT_TIMEOUT_SECONDS = 5
# Every column in which MLflow stores an absolute path to artifacts.
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class StoreError(UserError):
    """The store is unreachable, or rejected a request."""

    def __init__(self, reason: str, hint: str = "") -> None:
        self.reason = redact_passwords(reason)
        super().__init__(f"{self.reason}: {hint}" if hint else self.reason)


def get_database_path(project: Project) -> Path | None:
    """Return the store's SQLite file, or None for a remote store."""
    uri = _get_tracking_uri()
    path = uri.removeprefix("sqlite:///")
    return project.root / unquote(path) if path != uri else None


def to_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


def get_artifact_location(project: Project, experiment: str) -> str | None:
    """Return a location beside a local database. MLflow's default is the working directory."""
    database = get_database_path(project)
    return (database.parent / ARTIFACTS / experiment).as_uri() if database else None


def open_store(project: Project) -> mlflow.MlflowClient:
    """Open the store at MLFLOW_TRACKING_URI, or the project's mlflow.db, creating it if needed."""
    # MLflow logs a traceback for each database error that it also raises.
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    database = get_database_path(project)
    if database is None:
        return _connect_to_server()
    # Concurrent schema migrations fail.
    with project.lock("store"):
        if not database.exists():
            _create_database(database)
        client = mlflow.MlflowClient(to_sqlite_uri(database), to_sqlite_uri(database))
        if database == project.root / DATABASE:
            _relocate_artifact_paths(database)
    return client


def open_existing_store(project: Project) -> mlflow.MlflowClient:
    """Open the store without creating an empty one, for commands that only read it."""
    if (database := get_database_path(project)) and not database.exists():
        raise UserError(
            f"{database} does not exist: run `dvc repro` in a project, or set MLFLOW_TRACKING_URI"
        )
    return open_store(project)


@contextmanager
def translate_store_errors() -> Iterator[None]:
    try:
        yield
    # Artifact transfers and database connections raise errors that MLflow does not wrap.
    except (MlflowException, requests.RequestException, SQLAlchemyError, sqlite3.Error) as error:
        raise _to_store_error(error) from error
    except ImportError as error:
        # Optuna wraps the error that names the module.
        if getattr(error.__cause__ or error, "name", None) not in _TEAM_MODULES:
            raise
        with require_extra("team"):
            raise error.__cause__ or error from None


def is_missing(error: MlflowException) -> bool:
    # The registry returns the second code for an alias that is not set.
    return error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


@contextmanager
def ignore_already_exists() -> Iterator[None]:
    """Suppress the error raised when another process created the resource first."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def paginate_results(
    search: Callable[..., PagedList], *arguments: Any, **options: Any
) -> Iterator[Any]:
    """Yield the results of a client search method from all pages."""
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def redact_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _get_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{DATABASE}"


def _create_database(database: Path) -> None:
    """Create `database` atomically: an interrupted migration leaves an unusable file."""
    temporary_path = database.with_name(f"{database.name}.{uuid.uuid4().hex[:8]}")
    try:
        mlflow.MlflowClient(to_sqlite_uri(temporary_path))._tracking_client.store.engine.dispose()
        temporary_path.rename(database)
    finally:
        temporary_path.unlink(missing_ok=True)


def _connect_to_server() -> mlflow.MlflowClient:
    """Connect with a short timeout for the first request. Later requests use MLflow's default."""
    uri = os.environ["MLFLOW_TRACKING_URI"]
    if "://" not in uri and uri != "databricks":  # MLflow would treat it as a directory.
        raise UserError(
            "MLFLOW_TRACKING_URI has no scheme: expected http://HOST:PORT or sqlite:///FILE, "
            f"got {uri.rpartition('@')[2]!r}"
        )
    user_timeout = os.environ.get(_TIMEOUT_VARIABLE)
    os.environ[_TIMEOUT_VARIABLE] = user_timeout or str(_CONNECT_TIMEOUT_SECONDS)
    try:
        client = mlflow.MlflowClient()
        client.search_experiments(max_results=1)
        return client
    finally:
        if user_timeout is None:
            del os.environ[_TIMEOUT_VARIABLE]


def _to_store_error(error: Exception) -> StoreError:
    location = _get_tracking_uri().removeprefix("sqlite:///")
    cause = error.__cause__ or error.__context__
    connection_errors = (requests.ConnectionError, requests.Timeout, requests.exceptions.RetryError)
    if not isinstance(cause, requests.exceptions.SSLError) and any(
        isinstance(exception, connection_errors) for exception in (error, cause)
    ):
        return StoreError(
            f"the MLflow server at {location} is unreachable",
            "retry when it is available, "
            f"or unset MLFLOW_TRACKING_URI to use the project's own {DATABASE}",
        )
    message = getattr(error, "orig", None) or getattr(cause, "orig", None) or error
    return StoreError(f"MLflow ({location}): {format_error(message)[:400]}")


def _relocate_artifact_paths(database: Path) -> None:
    """Point the store's absolute artifact paths at the project, after it was moved or copied."""
    current_uri = (database.parent / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        rows = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        matches = (re.fullmatch(rf"(file:.*/{ARTIFACTS})/[^/]+", row[0] or "") for row in rows)
        for old_uri in {match[1] for match in matches if match} - {current_uri}:
            for table, column in _PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": f"{old_uri}/", "new": f"{current_uri}/"},
                )
