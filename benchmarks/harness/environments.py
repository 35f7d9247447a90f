"""Isolated Python environments for the peer libraries."""

import shutil
import sys
from pathlib import Path

from benchmarks.harness.paths import WORK_DIRECTORY
from benchmarks.harness.processes import run_command

PEERS_DIRECTORY = WORK_DIRECTORY / "peers"


def prepare_peer_python(name: str, *requirements: str, conda: bool = False) -> Path:
    """Return the interpreter of an environment with `requirements`, creating it if necessary.

    With `conda`, micromamba installs the requirements from conda-forge.
    """
    directory = PEERS_DIRECTORY / name
    python, manifest = directory / "bin/python", directory / "requirements.txt"
    expected = "\n".join(requirements)
    if not manifest.exists() or manifest.read_text() != expected:
        shutil.rmtree(directory, ignore_errors=True)
        if conda:
            options = ("--yes", "--prefix", directory, "--channel", "conda-forge")
            run_command("micromamba", "create", *options, *requirements)
        else:
            run_command(sys.executable, "-m", "venv", directory)
            run_command(python, "-m", "pip", "install", "--no-compile", *requirements)
        manifest.write_text(expected)
    return python
