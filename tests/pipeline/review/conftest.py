from pathlib import Path

import pytest
from ruamel.yaml import YAML

from serving.common.project import Project
from tests.support.images import TINY_NETWORK


@pytest.fixture
def create_project():
    """Write the files that `review` reads, without Git or DVC."""

    def write_project(**preprocess):
        Path("data").mkdir(exist_ok=True)
        Path("dvc.yaml").write_text("stages: {}\n")
        params = {"preprocess": {"size": 16, **preprocess}, "models": {"net": TINY_NETWORK}}
        YAML().dump(params, Path("params.yaml"))
        return Project(Path.cwd())

    return write_project
