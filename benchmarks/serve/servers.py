"""The command of each compared server, and the same images encoded as its requests."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.environments import prepare_peer_python
from benchmarks.serve.client import encode_form_post, encode_post
from serving.common.parallel import get_cpu_count
from serving.media.resizing import load_tensor
from serving.runtime.model_card import METADATA_KEY

_LITSERVE_VERSION = "0.2.19"


@dataclass(frozen=True)
class ServerSpec:
    name: str
    command: list[object]
    health_path: str
    requests: list[bytes]  # one per image
    extract_label: Callable[[Any], str | None]  # from the JSON body of a response


def configure_facecli(model: Path, images: list[Path]) -> ServerSpec:
    def extract_label(body: Any) -> str | None:
        return next((score["label"] for score in body["predictions"][0]["top"]), None)

    command = ["facecli", "serve", "--model", model, "--device", "cpu"]
    return ServerSpec("facecli serve", command, "/healthz", _encode_uploads(images), extract_label)


def configure_litserve(model: Path, images: list[Path], *options: str) -> ServerSpec:
    libraries = ("onnxruntime", "pillow", "numpy", "python-multipart")
    python = prepare_peer_python("litserve", f"litserve=={_LITSERVE_VERSION}", *libraries)
    command = [python, Path(__file__).with_name("litserve_peer.py"), model, *options]
    name = " ".join(["LitServe", _LITSERVE_VERSION, *options])
    return ServerSpec(name, command, "/health", _encode_uploads(images), lambda b: b["label"])


def configure_mlflow(model: Path, images: list[Path], model_directory: Path) -> ServerSpec:
    """MLflow's server accepts no image files, so it receives tensors that are decoded untimed."""
    import mlflow.onnx
    import onnx
    from mlflow.models import infer_signature

    onnx_model = onnx.load(model)
    card = next(json.loads(p.value) for p in onnx_model.metadata_props if p.key == METADATA_KEY)
    shape = card["height"], card["width"], card["channels"]
    tensors = [load_tensor(path, shape, card["resize"])[np.newaxis] for path in images]
    mlflow.onnx.save_model(
        onnx_model,
        model_directory,
        signature=infer_signature({"images": tensors[0]}),
        pip_requirements=[],
        save_as_external_data=False,
        onnx_execution_providers=["CPUExecutionProvider"],
        onnx_session_options={"intra_op_num_threads": 1},
    )
    bodies = [
        json.dumps({"inputs": {"images": tensor.tolist()}}, separators=(",", ":")).encode()
        for tensor in tensors
    ]
    options = ["--env-manager", "local", "--host", "127.0.0.1", "--workers", get_cpu_count()]
    return ServerSpec(
        f"mlflow models serve {version('mlflow')}",
        ["mlflow", "models", "serve", "--model-uri", model_directory, *options],
        "/ping",
        [encode_post("/invocations", b, {"Content-Type": "application/json"}) for b in bodies],
        lambda body: card["labels"][np.argmax(body["predictions"]["probabilities"][0])],
    )


def _encode_uploads(images: list[Path]) -> list[bytes]:
    return [encode_form_post([(path.name, path.read_bytes())]) for path in images]
