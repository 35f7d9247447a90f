"""`serve --workers`: several HTTP processes in front of one model."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.color_model import COLORS, encode_solid_image, write_color_model
from tests.support.server import start_server
from tests.support.waiting import TIMEOUT_SECONDS, wait_until


def list_frontends(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "--pipe" in child.cmdline()]


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_frontends_share_predictions_metrics_and_model_reloads(tmp_path):
    path = write_color_model(tmp_path / "models/model.onnx")
    colors = list(COLORS) * 10

    with start_server(tmp_path, "--workers=2", "--watch", "--poll=0.05") as server:
        frontends = list_frontends(server)
        # Suspending each process in turn forces the other to accept the connections.
        for frontend in frontends:
            frontend.suspend()
            with ThreadPoolExecutor(4) as pool:
                labels = list(pool.map(server.predict_label, map(encode_solid_image, colors)))
            frontend.resume()
            assert labels == colors
        assert server.predict(b"not an image").status_code == 400
        assert server.get_metric("facecli_predictions_total", status="ok") == 60

        write_color_model(tmp_path / "new.onnx", ("rouge", "vert", "bleu"), size=24).replace(path)
        wait_until(lambda: server.get_metric("facecli_model_updates_total", outcome="loaded"))
        for frontend in frontends:
            frontend.suspend()
            wait_until(lambda: server.predict_label(encode_solid_image("red")) == "rouge")
            frontend.resume()

    assert len(frontends) == 2
    assert server.process.returncode == 0
    assert not any(map(is_running, frontends))


@pytest.mark.parametrize("killed", ["frontend", "main"])
def test_killed_process_stops_all_others(tmp_path, killed):
    write_color_model(tmp_path / "models/model.onnx")

    with start_server(tmp_path, "--workers=2") as server:
        frontends = list_frontends(server)
        (frontends[0] if killed == "frontend" else server.process).kill()
        exit_code = server.process.wait(TIMEOUT_SECONDS)
        wait_until(lambda: not any(map(is_running, frontends)))

    assert exit_code == (2 if killed == "frontend" else -signal.SIGKILL)
    assert ("a server process died" in server.log_file.read_text()) == (killed == "frontend")
