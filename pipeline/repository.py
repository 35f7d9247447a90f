"""The Git and DVC commands that version a project's data and results."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from pipeline.paths import DATA, DATA_POINTER, LOCK_FILE, METRICS, PARAMS, SPLITS
from serving.common.project import STAGES_FILE
from serving.errors import UserError

DVC_COMMAND = (sys.executable, "-m", "dvc")

# If inherited, these would redirect Git or DVC to another repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "DVC_ROOT")
_RESULT_PATHS = (DATA_POINTER, LOCK_FILE, METRICS, PARAMS, SPLITS, STAGES_FILE)


def build_environment() -> dict[str, str]:
    """Return the environment for Git and DVC. Stages then run in this Python environment."""
    environment = {
        key: value for key, value in os.environ.items() if key not in _REPOSITORY_VARIABLES
    }
    search_path = (str(Path(sys.executable).parent), environment.get("PATH", os.defpath))
    return environment | {"PATH": os.pathsep.join(search_path)}


def run_command(directory: Path, *command: str | Path, check: bool = True) -> str:
    """Return the command's stdout. With `check`, raise `UserError` if it fails."""
    result = subprocess.run(
        command,
        cwd=directory,
        env=build_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if check and result.returncode:
        name = shlex.join(map(str, command)).removeprefix(f"{shlex.quote(sys.executable)} -m ")
        output = " ".join((result.stderr or result.stdout).split())
        raise UserError(f"`{name}` exited with status {result.returncode}: {output}")
    return result.stdout


def version_data(directory: Path) -> None:
    """Copy new images to DVC's cache, and update data.dvc. It writes no file in data/."""
    run_command(directory, *DVC_COMMAND, "add", "--no-relink", DATA)


def commit_paths(directory: Path, paths: Iterable[Path], message: str) -> None:
    """Commit any changes to `paths`, which need not exist. Other staged changes stay staged."""
    deleted = run_command(directory, "git", "ls-files", "--deleted").splitlines()
    existing: list[str | Path] = [
        "--",
        *(x for x in paths if (directory / x).exists() or x.as_posix() in deleted),
    ]
    if not run_command(directory, "git", "status", "--porcelain", "-uall", *existing):
        return
    identity_options = []
    for key, value in (("user.name", "facecli"), ("user.email", "facecli@localhost")):
        if not run_command(directory, "git", "config", key, check=False):
            identity_options += ["-c", f"{key}={value}"]
    run_command(directory, "git", "add", "--all", *existing)
    run_command(directory, "git", *identity_options, "commit", "--quiet", "-m", message, *existing)


def commit_results(directory: Path, message: str) -> None:
    """Commit the files that record a run of `dvc repro`."""
    commit_paths(directory, _RESULT_PATHS, message)
