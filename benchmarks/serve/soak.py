"""A soak test: mixed requests, 10% invalid, while the model file is corrupted and then replaced.

Each response is compared with `predict` for the model version that the response reports.
"""

import json
import math
import random
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import onnx
import psutil
import typer

from benchmarks.harness.paths import CATS_AND_DOGS, LFW
from benchmarks.harness.processes import start_server
from benchmarks.harness.projects import prepare_model
from benchmarks.serve.client import (
    FORM_HEADERS,
    TimedResponse,
    encode_files_infer,
    encode_form_post,
    encode_post,
    send_requests,
)
from serving.common.files import compute_file_sha256
from serving.predictor import Predictor
from serving.runtime.model_card import METADATA_KEY

type ImagePredictions = list[dict[str, Any]]
# The status code for an invalid request, or the index and upload name of each image of a valid one.
type Expectation = int | list[tuple[int, str]]

_IMAGE_COUNT = 200
_MAX_MEMORY_GROWTH = 1.05
# Batching changes the order of summation, which can change a confidence's fourth decimal.
_CONFIDENCE_TOLERANCE = 1.5e-4


def run_soak_test(
    name: Literal["small", "catsdogs", "faces"] = "small", requests: int = 20_000
) -> None:
    model = prepare_model(name)
    paths = sorted((LFW if name == "faces" else CATS_AND_DOGS).rglob("*.jpg"))
    files = [path.read_bytes() for path in random.Random(0).sample(paths, _IMAGE_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        served_model = shutil.copytree(model.parent, Path(directory, "models")) / model.name
        replacement_model = _write_relabeled_copy(served_model)
        predictions_by_version = {
            compute_file_sha256(path)[:12]: _predict_files(path, files)
            for path in (served_model, replacement_model)
        }
        outcomes: Counter[str] = Counter()
        max_latency_seconds, memory_mb = 0.0, []

        def check_response(expected: Expectation, response: TimedResponse) -> None:
            nonlocal max_latency_seconds
            max_latency_seconds = max(max_latency_seconds, response.latency_seconds)
            version = response.headers.get(b"x-model-version", b"").decode()
            is_correct = _is_expected(response, expected, predictions_by_version.get(version))
            result = "correct" if is_correct else "INCORRECT"
            outcomes[f"{result} {response.status} {version if response.status == 200 else ''}"] += 1
            response_count = outcomes.total()
            if response_count == requests * 4 // 10:
                served_model.write_bytes(b"not a model")
            if response_count == requests // 2:
                replacement_model.replace(served_model)
            if response_count % (requests // 10) == 0:
                process = psutil.Process(server.pid)
                tree = [process, *process.children(recursive=True)]
                memory_mb.append(round(sum(member.memory_info().rss for member in tree) / 1e6))

        command = ["facecli", "serve", "--model", served_model, "--watch", "--poll", 0.2]
        with start_server([*command, "--device", "cpu"], "/healthz") as server:
            send_requests(server.port, _generate_requests(files, requests), check_response)
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:>7} {outcome}")
    print(f"Maximum latency: {max_latency_seconds * 1000:.0f} ms")
    print("Memory in MB, after every 10% of the requests:", *memory_mb)
    # A reload briefly holds two models, so growth is measured within each half.
    has_leak = any(memory_mb[b] > _MAX_MEMORY_GROWTH * memory_mb[a] for a, b in ((0, 3), (5, 9)))
    has_reloaded = all(outcomes[f"correct 200 {version}"] for version in predictions_by_version)
    if has_leak or not has_reloaded or any(key.startswith("INCORRECT") for key in outcomes):
        raise typer.Exit(1)


def _write_relabeled_copy(path: Path) -> Path:
    """Write a copy of the model in which every label differs from the original's."""
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    card = json.loads(metadata[METADATA_KEY])
    card["labels"] = [f"new {label}" for label in card["labels"]]
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: json.dumps(card)})
    copy_path = path.with_name("replacement.onnx")
    onnx.save(model, copy_path)
    return copy_path


def _predict_files(model: Path, files: list[bytes]) -> list[ImagePredictions]:
    predictor = Predictor(model, "cpu")
    return [[p.as_dict() for p in predictor.predict_image(content)] for content in files]


def _generate_requests(files: list[bytes], count: int) -> Iterator[tuple[bytes, Expectation]]:
    rng = random.Random(1)
    for request_index in range(count):
        indices = rng.sample(range(len(files)), rng.randint(1, 3))
        if request_index % 10 == 0:
            yield rng.choice(_encode_invalid_requests(files[indices[0]]))
        elif request_index % 3 == 0:
            yield encode_post("/predict", files[indices[0]]), [(indices[0], "upload")]
        elif request_index % 3 == 1:
            expected = [(index, f"{request_index}-{index}") for index in indices]
            yield encode_form_post([(name, files[index]) for index, name in expected]), expected
        else:
            expected = [(index, str(position)) for position, index in enumerate(indices)]
            yield encode_files_infer([files[index] for index in indices]), expected


def _encode_invalid_requests(image: bytes) -> list[tuple[bytes, Expectation]]:
    return [
        (encode_post("/predict", b"plain text"), 400),
        (encode_post("/predict", b""), 400),
        (encode_post("/predict", image[: len(image) * 6 // 10]), 400),
        (encode_post("/predict", b"P6 90000 90000 255 "), 413),  # declares 8 billion pixels
        (encode_post("/predict", image, FORM_HEADERS), 400),
        (encode_post("/v2/models/photos/infer", b'{"inputs": 1}'), 400),
        (encode_files_infer([b"plain text"]), 400),
    ]


def _is_expected(
    response: TimedResponse, expected: Expectation, predictions: list[ImagePredictions] | None
) -> bool:
    body = json.loads(response.body)
    if isinstance(expected, int):
        return response.status == expected and bool(body["error"])
    if response.status != 200 or predictions is None:
        return False
    if "outputs" in body:
        actual = [row for text in body["outputs"][0]["data"] for row in json.loads(text)]
    else:
        actual = body["predictions"]
    return _is_close(
        actual, [row | {"path": name} for index, name in expected for row in predictions[index]]
    )


def _is_close(actual: Any, expected: Any) -> bool:
    match actual, expected:
        case float(), float():
            return math.isclose(actual, expected, abs_tol=_CONFIDENCE_TOLERANCE)
        case dict(), dict():
            return actual.keys() == expected.keys() and all(
                _is_close(actual[key], expected[key]) for key in actual
            )
        case list(), list():
            return len(actual) == len(expected) and all(
                map(_is_close, actual, expected, strict=True)
            )
    return actual == expected


if __name__ == "__main__":
    typer.run(run_soak_test)
