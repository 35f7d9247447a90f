"""Resolution of face weights, thresholds and project settings."""

import http.server
import threading
from pathlib import Path

import pytest

from serving.common.project import Project
from serving.errors import UserError
from serving.faces.weights import (
    DEFAULT_DETECTOR,
    DEFAULT_EMBEDDER,
    FALLBACK_THRESHOLDS,
    SFACE_THRESHOLDS,
    FaceConfig,
    Thresholds,
    fetch_weights,
    get_min_unknown_threshold,
    get_thresholds,
    resolve_face_config,
)
from tests.support.environment import run_command

SFACE_FILE = "face_recognition_sface_2021dec.onnx"


@pytest.fixture
def create_project(tmp_path, monkeypatch):
    """Return a project factory. The working directory is a subdirectory of the project."""

    def create(settings=""):
        for name in ("detector.onnx", "embedder.onnx", "other.onnx"):
            (tmp_path / name).touch()
        (tmp_path / "params.yaml").write_text(
            f"faces: {{detector: detector.onnx, embedder: embedder.onnx, {settings}}}"
        )
        (tmp_path / "subdirectory").mkdir()
        monkeypatch.chdir(tmp_path / "subdirectory")
        return Project(tmp_path)

    return create


@pytest.fixture
def hub(tmp_path):
    """Return a mock hub on loopback that serves `hub.files`, keyed by reference."""

    class HubRequestHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, revision_and_file = self.path.partition("/resolve/")
            content = server.files.get(f"hf:/{repository}@{revision_and_file}")
            self.send_response(404 if content is None else 200)
            self.send_header("X-Repo-Commit", revision_and_file.partition("/")[0])
            self.send_header("ETag", f'"{len(content or b"")}"')
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.files = {}
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub/files"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",  # More than epoll accepts.
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_sface_is_identified_by_content(shared, tmp_path):
    (renamed := tmp_path / "embedder.onnx").symlink_to(shared / "models" / SFACE_FILE)

    assert get_thresholds(renamed) == SFACE_THRESHOLDS


def test_unrecognized_embedder_gets_stricter_thresholds_than_sface(tmp_path):
    (embedder := tmp_path / SFACE_FILE).write_bytes(b"other weights")

    assert all(a > b for a, b in zip(get_thresholds(embedder), SFACE_THRESHOLDS, strict=True))


def test_configured_min_unknown_threshold_overrides_the_default(tmp_path):
    (embedder := tmp_path / "embedder.onnx").touch()

    assert get_min_unknown_threshold(embedder, None) == FALLBACK_THRESHOLDS.min_unknown
    assert get_min_unknown_threshold(embedder, 0.3) == 0.3


@pytest.mark.parametrize("reference", ["missing.onnx", "hf://owner/repo", "."])
def test_invalid_reference_error_names_the_key_and_the_format(reference):
    with pytest.raises(UserError, match=r"faces\.embedder.*hf://OWNER/REPO@REVISION/FILE"):
        fetch_weights(reference, "faces.embedder")


def test_face_config_uses_project_settings_from_a_subdirectory(create_project):
    project = create_project(
        "confidence: 9e-1, min_size: 50, "
        "verify_threshold: 0.1, min_unknown_threshold: 0.2, cluster_threshold: 0.3"
    )

    assert resolve_face_config(project) == FaceConfig(
        detector=project.root / "detector.onnx",
        embedder=project.root / "embedder.onnx",
        confidence=0.9,
        min_size=50,
        thresholds=Thresholds(verify=0.1, min_unknown=0.2, cluster=0.3),
    )


def test_project_thresholds_apply_only_to_the_project_embedder(create_project):
    project = create_project("min_size: 50, verify_threshold: 0.1")

    other = resolve_face_config(project, embedder="../other.onnx")
    same = resolve_face_config(project, embedder="../embedder.onnx")

    assert (other.embedder, other.min_size) == (Path("../other.onnx"), 50)
    assert other.thresholds == FALLBACK_THRESHOLDS
    assert same.thresholds == FALLBACK_THRESHOLDS._replace(verify=0.1)


@pytest.mark.parametrize("params_text", [None, "", "name: pets", "faces:"])
def test_face_config_uses_defaults_without_a_faces_section(tmp_path, params_text):
    (path := tmp_path / "weights.onnx").touch()
    if params_text is not None:
        (tmp_path / "params.yaml").write_text(params_text)

    config = resolve_face_config(Project(tmp_path), str(path), str(path))

    assert config == FaceConfig(path, path, 0.7, 32, FALLBACK_THRESHOLDS)


@pytest.mark.parametrize(
    ("key", "value"), [("confidence", 70), ("min_size", 0), ("cluster_threshold", 1.5)]
)
def test_invalid_setting_error_names_the_key_and_the_value(create_project, key, value):
    with pytest.raises(UserError, match=rf"params\.yaml: faces\.{key}: .*, got {value}$"):
        resolve_face_config(create_project(f"{key}: {value}"))


def test_download_error_names_the_file_and_the_option(hub):
    result = run_command("facecli", "verify", "a.jpg", "b.jpg", expect=2, env=hub.env)

    (line,) = result.stderr.splitlines()
    assert "face_detection_yunet_2023mar.onnx" in line
    assert "opencv/face_detection_yunet" in line
    assert "set --detector" in line


def test_download_is_verified_by_checksum_and_cached(hub, weights, people):
    hub.files[DEFAULT_DETECTOR] = weights.detector.read_bytes()
    hub.files[DEFAULT_EMBEDDER] = b"corrupt weights"
    command = ("facecli", "verify", people.get_path(1, 0), people.get_path(1, 1))

    rejected = run_command(*command, expect=2, env=hub.env)
    hub.files.clear()
    accepted = run_command(*command, "--embedder", weights.embedder, env=hub.env)

    assert "checksum mismatch" in rejected.stderr
    assert SFACE_FILE in rejected.stderr
    assert accepted.stdout.startswith("same person")
