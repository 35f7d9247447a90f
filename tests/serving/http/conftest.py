import pytest

from tests.support.color_model import write_color_model
from tests.support.server import start_server


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return write_color_model(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def server(model_path):
    """A server with default options."""
    with start_server(model_path.parent, "--model", model_path) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def authenticated_server(model_path):
    options = ["--model", model_path, "--allow-host", "Images.example:8443"]
    with start_server(
        model_path.parent, *options, env={"FACECLI_API_KEY": "open-sesame\n"}
    ) as running_server:
        yield running_server
