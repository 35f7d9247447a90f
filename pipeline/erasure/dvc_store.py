"""Removal of stage outputs, experiments and earlier data versions from DVC."""

from pathlib import Path
from typing import NamedTuple

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.rwlock import rwlock

from pipeline.paths import DATASET, LOCK_FILE, METRICS, REPORTS
from pipeline.repository import DVC_COMMAND, run_command, version_data
from serving.common.files import remove_path
from serving.common.project import MODEL_FILE, Project
from serving.errors import UserError, format_error

_OUTPUTS = (DATASET.parent, MODEL_FILE.parent, REPORTS, METRICS, LOCK_FILE)


class DvcLocations(NamedTuple):
    cache: Path
    is_cache_shared: bool  # `dvc gc` would delete the files of other projects
    site_cache: Path  # DVC's index of file names, outside the project
    remote_names: list[str]


def get_dvc_locations(project: Project) -> DvcLocations:
    with Repo(str(project.root)) as repository:
        cache = Path(repository.cache.local_cache_dir)
        return DvcLocations(
            cache,
            not cache.resolve().is_relative_to(project.root.resolve()),
            Path(repository.site_cache_dir),
            list(repository.config["remote"]),
        )


def check_no_stage_runs(project: Project) -> None:
    """Raise `UserError` if a DVC stage is running: it would write the label back."""
    try:
        with (
            Repo(str(project.root)) as repository,
            repository.lock,
            rwlock(repository.tmp_dir, repository.fs, "facecli", [], [str(project.root)], False),
        ):
            pass
    except DvcException as error:
        raise UserError(f"DVC is unavailable: {format_error(error)}") from error


def erase_dvc_history(project: Project) -> None:
    """Leave only the current data/ in DVC's cache."""
    root, locations = project.root, get_dvc_locations(project)
    # `dvc exp remove` leaves the references of the last run and of failed ones.
    for name in run_command(
        root, "git", "for-each-ref", "--format=%(refname)", "refs/exps"
    ).split():
        run_command(root, "git", "update-ref", "--no-deref", "-d", name)
    for path in _OUTPUTS:
        remove_path(root / path)
    version_data(root)
    if not locations.is_cache_shared:
        run_command(root, *DVC_COMMAND, "gc", "--workspace", "--force")
        for path in (locations.cache / "runs", *locations.cache.rglob("*.tmp")):
            remove_path(path)
    remove_path(locations.site_cache)
    remove_path(root / ".dvc/tmp")  # Queued experiments keep logs and copies of the project there.
