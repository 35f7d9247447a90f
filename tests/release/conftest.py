import os
import shutil

import pytest

from tests.support.environment import BIN, REPOSITORY, run_command


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Copy the checkout's files into a new repository that has no ../shared beside it."""
    directory = tmp_path_factory.mktemp("home") / "facecli"
    file_list = run_command(
        "git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY
    ).stdout
    for name in filter(lambda name: (REPOSITORY / name).is_file(), file_list.split("\0")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, directory / name)
    run_command("git", "init", "--quiet", cwd=directory)
    run_command("git", "add", "--all", cwd=directory)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run_command("git", *identity, "commit", "--quiet", "--message", "Start", cwd=directory)
    yield directory
    shutil.rmtree(directory.parent)


@pytest.fixture
def user_environment():
    """Return the environment variables without those that the test process itself added."""
    path_entries = (entry for entry in os.environ["PATH"].split(os.pathsep) if entry != str(BIN))
    excluded_names = ("VIRTUAL_ENV", "PYENV_VERSION", "MLFLOW_DISABLE_TELEMETRY")
    environment = {name: value for name, value in os.environ.items() if name not in excluded_names}
    return environment | {"PATH": os.pathsep.join(path_entries)}
