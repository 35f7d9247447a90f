"""Interpreter selection in `make setup`, with a PATH that holds only what each test adds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environment import BIN, REPOSITORY, run_command

VERSION = (REPOSITORY / ".python-version").read_text().strip()
INTERPRETER = Path(sys.executable).resolve()


@pytest.fixture
def create_venv(tmp_path):
    """Return a function that runs the script with failing shims ahead of `commands` on PATH."""
    shims, tools = tmp_path / "shims", tmp_path / "tools"
    shims.mkdir()
    tools.mkdir()
    for name in ("python3", f"python{VERSION}"):
        (shims / name).write_text("#!/bin/sh\necho 'command not found' >&2\nexit 127\n")
        (shims / name).chmod(0o755)
    for name in ("rm", "mktemp"):
        (tools / name).symlink_to(shutil.which(name))

    def run_script(commands):
        for name, target in commands.items():
            (tools / name).symlink_to(target)
        environment = os.environ | {
            "PATH": f"{shims}:{tools}",
            "PYTHON": "",
            "UV_PYTHON_DOWNLOADS": "never",
        }
        command = [REPOSITORY / "scripts/create-venv", "venv", VERSION]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_script


@pytest.mark.parametrize(
    "commands",
    [{f"python{VERSION}": INTERPRETER}, {"uv": BIN / "uv", "python": INTERPRETER}],
    ids=["found on PATH", "found by uv"],
)
def test_create_venv_skips_failing_shims_and_replaces_stale_environment(create_venv, commands):
    Path("venv").mkdir()
    Path("venv/stale").touch()

    result = create_venv(commands)

    assert result.returncode == 0, result.stderr
    assert f"(python {VERSION})" in run_command("venv/bin/pip", "--version").stdout
    assert not Path("venv/stale").exists()
    Path("venv/installed").touch()
    assert create_venv({}).returncode == 0
    assert Path("venv/installed").exists()


def test_create_venv_prints_one_line_without_interpreter_or_uv(create_venv):
    result = create_venv({})

    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    assert line.startswith(f"Python {VERSION} is not installed")
