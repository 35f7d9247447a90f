"""The run, data and commits behind an exported file. MLflow is not required."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from serving.common.files import compute_file_sha256
from serving.common.project import Project
from serving.runtime.model_card import read_model_card


def describe_provenance(path: Path, project: Project) -> dict[str, Any]:
    card = read_model_card(path)
    return {
        "file": str(path),
        "sha256": compute_file_sha256(path),
        "candidate": card.candidate,
        "run_id": card.run_id,
        "git_commit": card.git_commit,
        "data_hash": card.data_hash,
        "recorded_in": _find_recording_commit(project, card.run_id),
        "labels": card.labels,
        "input": list(card.shape),
    }


def _find_recording_commit(project: Project, run_id: str) -> str | None:
    """Return the first commit whose metrics.json contains `run_id`.

    The card has only the commit that training began from. Parameters and images that changed
    before `dvc repro` are committed later.
    """
    if not shutil.which("git"):
        return None
    git_log = ["git", "log", "--reverse", "--format=%H", f"-S{run_id}"]
    # Search branches first, and then the refs of DVC experiments.
    for revisions in (["HEAD", "--branches", "--remotes", "--tags"], ["--all"]):
        command = [*git_log, *revisions, "--", "metrics.json"]
        result = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
        if commits := result.stdout.split():
            return commits[0]
    return None
