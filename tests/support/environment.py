"""Subprocess helpers for the installed commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def skip_unless_required(reason):
    """Skip a test whose prerequisite is missing, or fail it in CI."""
    if os.environ.get("FACECLI_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def build_environment(**extra):
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **extra}


def run_command(*command, cwd=None, expect=0, stdin="", env=None):
    """Run a command as if the virtual environment were active, and check its exit code."""
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=build_environment(**(env or {})),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert result.returncode == expect, f"{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stderr, result.stderr
    return result
