"""Each endpoint compared with a no-op server. The model is tiny, so HTTP overhead dominates."""

import json
import sys
from functools import partial

import numpy as np

from benchmarks.harness.paths import CIFAR
from benchmarks.harness.processes import start_server
from benchmarks.harness.projects import prepare_model
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.serve import noop_server
from benchmarks.serve.client import (
    encode_binary_infer,
    encode_files_infer,
    encode_form_post,
    encode_post,
    generate_load,
)
from serving.media.resizing import load_tensor

_SAMPLE_SECONDS = 1.0
_GET_PATHS = ("/healthz", "/model", "/metrics", "/", "/v2/health/ready", "/v2/models/model")
_LIMIT_NAME = "limit: uvicorn with a no-op application"


def measure_endpoints(settings: RunSettings) -> list[Comparison]:
    command = ["facecli", "serve", "--model", prepare_model("small"), "--device", "cpu"]
    requests, seconds = _encode_requests(), settings.select_size(_SAMPLE_SECONDS, 0.1)

    def measure_rate(port: int, request: bytes) -> float:
        return generate_load(port, [(request, None)], seconds)[0]

    with (
        start_server(command, "/healthz") as server,
        start_server([sys.executable, noop_server.__file__], "/") as noop,
    ):
        rates = settings.measure_interleaved(
            {_LIMIT_NAME: partial(measure_rate, noop.port, next(iter(requests.values())))}
            | {job: partial(measure_rate, server.port, r) for job, r in requests.items()}
        )
    limit_rates = rates[_LIMIT_NAME]
    return [Comparison(job, _LIMIT_NAME, rates[job], limit_rates, "requests/s") for job in requests]


def _encode_requests() -> dict[str, bytes]:
    path = min(CIFAR.rglob("*.png"))
    content, pixels = path.read_bytes(), load_tensor(path, (32, 32, 3), "stretch")[np.newaxis]
    tensor = {"name": "images", "datatype": "UINT8", "shape": pixels.shape}
    json_body = json.dumps({"inputs": [tensor | {"data": pixels.ravel().tolist()}]}).encode()
    return {
        "`POST /predict`, raw body": encode_post("/predict", content),
        "`POST /predict`, multipart form": encode_form_post([(path.name, content)]),
        "`POST /v2/models/photos/infer`": encode_files_infer([content]),
        "`POST /v2/models/model/infer`, binary": encode_binary_infer(
            "model", tensor, pixels.tobytes()
        ),
        "`POST /v2/models/model/infer`, JSON": encode_post("/v2/models/model/infer", json_body),
        **{
            f"`GET {route}`": f"GET {route} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
            for route in _GET_PATHS
        },
    }
