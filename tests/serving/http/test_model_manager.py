"""Tests of model reloading: valid models are swapped in without downtime, invalid ones are not."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from serving.common.project import Project
from serving.http.model_manager import ModelManager
from serving.http.model_sources import open_model_source
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.server import start_server
from tests.support.waiting import wait_until

RED_IMAGE = encode_solid_image("red")
FRENCH_LABELS = ("rouge", "vert", "bleu")


def test_watched_file_is_reloaded_under_load(tmp_path):
    path = write_color_model(tmp_path / "models/model.onnx")
    replacement = write_color_model(tmp_path / "new.onnx", FRENCH_LABELS, size=24)
    observed_results, stop_event = set(), threading.Event()

    with start_server(tmp_path, "--watch", "--poll", 0.05) as server, ThreadPoolExecutor(4) as pool:

        def send_requests():
            while not stop_event.is_set():
                response = server.predict(RED_IMAGE).raise_for_status()
                observed_results.add(
                    (
                        response.headers["X-Model-Version"],
                        response.json()["predictions"][0]["label"],
                    )
                )

        old_version = server.client.get("/model").json()["version"]
        clients = [pool.submit(send_requests) for _ in range(4)]
        try:
            wait_until(lambda: observed_results)
            (tmp_path / "truncated.onnx").write_bytes(replacement.read_bytes()[:200])
            (tmp_path / "truncated.onnx").replace(path)
            wait_until(lambda: server.get_events("model_refused"))
            assert "not an ONNX file" in server.client.get("/model").json()["update_problem"]
            assert server.predict_label(RED_IMAGE) == "red"
            replacement.replace(path)
            wait_until(lambda: len(observed_results) > 1)
        finally:
            stop_event.set()
        for client in clients:
            client.result()
        information = server.client.get("/model").json()

    assert observed_results == {(old_version, "red"), (information["version"], "rouge")}
    assert information["update_problem"] is None


def write_model_with_extra_label(path):
    write_color_model(path, (*FRENCH_LABELS, "noir"))


def write_model_with_wrong_height(path):
    write_color_model(path, FRENCH_LABELS, height=8)


def write_model_with_nan_weights(path):
    model = onnx.load(write_color_model(path, FRENCH_LABELS))
    model.graph.initializer[1].float_data[0] = float("nan")
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("write_invalid_model", "message"),
    [
        (write_model_with_extra_label, "expected output shapes"),
        (write_model_with_wrong_height, "inference failed"),
        (write_model_with_nan_weights, "expected probabilities in [0, 1]"),
        (lambda path: None, "No such file"),
    ],
)
def test_invalid_model_is_rejected_and_later_valid_model_is_loaded(
    tmp_path, write_invalid_model, message
):
    path = write_color_model(tmp_path / "model.onnx")
    manager = ModelManager(
        open_model_source(Project(tmp_path), str(path), watch=True), "cpu", unknown=True
    )
    initial_model = manager.current_model

    path.unlink()
    write_invalid_model(path)
    manager.reload_model()

    assert manager.current_model is initial_model
    assert message in manager.update_error

    write_color_model(tmp_path / "new.onnx", FRENCH_LABELS).replace(path)
    manager.reload_model()

    assert manager.predictor.predict_image(RED_IMAGE)[0].label == "rouge"
    assert manager.update_error is None


def test_file_replaced_during_load_is_served_with_correct_version(tmp_path, monkeypatch):
    path = write_color_model(tmp_path / "model.onnx")
    manager = ModelManager(
        source := open_model_source(Project(tmp_path), str(path), watch=True), "cpu", unknown=True
    )
    initial_model, fetch_model = manager.current_model, source.fetch_model
    write_color_model(tmp_path / "second.onnx", size=24).replace(path)

    def fetch_and_replace(revision):
        fetched = fetch_model(revision)
        write_color_model(tmp_path / "third.onnx", FRENCH_LABELS).replace(path)
        return fetched

    with monkeypatch.context() as patch:
        patch.setattr(source, "fetch_model", fetch_and_replace)
        manager.reload_model()
    assert manager.current_model is initial_model
    manager.reload_model()

    assert manager.predictor.card.labels == list(FRENCH_LABELS)
    assert manager.current_model.version == hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def test_server_tracks_registry_alias(tmp_path):
    from serving.registry.store import open_store

    store = open_store(Project(tmp_path))
    store.create_registered_model("colors")
    write_color_model(tmp_path / "1/model.onnx")
    write_color_model(tmp_path / "2/model.onnx", FRENCH_LABELS)
    write_color_model(tmp_path / "3/model.onnx").write_text("corrupt")
    for version in "123":
        store.create_model_version("colors", (tmp_path / version).as_uri())
    store.set_registered_model_alias("colors", "champion", "1")

    with start_server(tmp_path, "--model", "models:/colors@champion", "--poll", 0.05) as server:
        assert server.predict_label(RED_IMAGE) == "red"

        store.set_registered_model_alias("colors", "champion", "2")
        wait_until(lambda: server.predict_label(RED_IMAGE) == "rouge")

        store.set_registered_model_alias("colors", "champion", "3")
        wait_until(lambda: server.get_events("model_refused"))
        store.delete_registered_model_alias("colors", "champion")
        wait_until(lambda: server.get_events("model_unreachable"))
        assert server.predict(RED_IMAGE).headers["X-Model-Version"] == "2"

        store.set_registered_model_alias("colors", "champion", "1")
        wait_until(lambda: server.predict_label(RED_IMAGE) == "red")
        assert server.get_metric("facecli_model_updates_total", outcome="refused") == 1
