import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import serving  # noqa: F401 (turns telemetry off before anything else is imported)
from serving.cli.terminal import configure_terminal
from tests.support.environment import REPOSITORY, skip_unless_required

pytest_plugins = ["tests.support.browser", "tests.support.cli", "tests.support.face_fixtures"]

configure_terminal()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Inherited from a shell, these would point the tests at someone's real project or server.
for name in list(os.environ):
    if name.startswith(("DVC_ROOT", "DVC_EXP", "DVC_STAGE", "MLFLOW_TRACKING", "MLFLOW_REGISTRY")):
        del os.environ[name]

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    """Commands and stages write to the working directory, which must not be the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared() -> Path:
    """Real images and face models, which are kept outside the repository."""
    directory = REPOSITORY.parent / "shared"
    if not (directory / "data").is_dir():
        skip_unless_required("../shared is missing")
    return directory
