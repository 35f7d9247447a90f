import base64
import hashlib
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from serving.http.forms import FormParser
from serving.http.schemas import PredictResponse
from tests.support.color_model import COLORS, encode_solid_image
from tests.support.environment import run_command
from tests.support.waiting import wait_until


@pytest.mark.parametrize("content_type", [None, "image/png", "application/x-www-form-urlencoded"])
def test_raw_body_format_is_detected_from_content(server, content_type):
    headers = {"Content-Type": content_type} if content_type else {}

    response = server.predict(encode_solid_image("blue"), headers=headers)

    (prediction,) = PredictResponse.model_validate_json(response.content).predictions
    assert (prediction.status, prediction.label, prediction.box) == ("ok", "blue", None)


def test_multipart_predictions_match_cli(server, model_path, tmp_path):
    files = {
        "<script>.png": encode_solid_image("red", format="PNG"),
        "dark.jpg": encode_solid_image((5, 9, 20)),
        "text.jpg": b"not an image",
        "truncated.jpg": encode_solid_image("green", (400, 400))[:1500],
        "empty.jpg": b"",
        "고양이, é.webp": encode_solid_image("green", format="WEBP"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    options = ["--model", model_path, "--format", "jsonl", "--device", "cpu"]
    cli_output = run_command("facecli", "predict", *files, *options, cwd=tmp_path, expect=1).stdout

    response = server.client.post("/predict", files=[("any", item) for item in files.items()])

    predictions = response.raise_for_status().json()["predictions"]
    assert predictions == [json.loads(line) for line in cli_output.splitlines()]
    assert [prediction["status"] for prediction in predictions] == [
        "ok",
        "unknown",
        "error",
        "error",
        "error",
        "ok",
    ]


def test_invalid_upload_does_not_affect_concurrent_requests(server):
    bodies = [encode_solid_image("red")] * 3 + [b"some text"] + [encode_solid_image("red")] * 4

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(server.predict, bodies))

    assert [response.status_code for response in responses] == [200] * 3 + [400] + [200] * 4
    assert "not an image" in responses[3].json()["error"]


def test_concurrent_requests_receive_their_own_predictions(server):
    names = random.Random(0).choices(list(COLORS), k=300)

    with ThreadPoolExecutor(16) as pool:
        labels = list(pool.map(server.predict_label, map(encode_solid_image, names)))

    assert labels == names


def test_previews_are_opt_in_bounded_and_null_for_unreadable_files(server):
    files = [("f", ("a.pgm", encode_solid_image("red", (5120, 400), "PPM"))), ("f", ("b", b"text"))]

    response = server.client.post("/predict?preview=true", files=files)

    preview, missing_preview = PredictResponse.model_validate_json(response.content).previews
    jpeg = base64.b64decode(preview.data_url.removeprefix("data:image/jpeg;base64,"))
    assert (Image.open(io.BytesIO(jpeg)).size, preview.full_size) == ((2560, 200), (5120, 400))
    assert missing_preview is None
    assert list(server.client.post("/predict", files=files).json()) == ["predictions"]


def test_form_without_readable_file_returns_400_with_predictions(server):
    response = server.client.post("/predict", files=[("f", ("a.jpg", b"")), ("f", ("b.jpg", b"x"))])

    assert (response.status_code, response.json()["error"]) == (400, "the file is empty")
    assert [prediction["path"] for prediction in response.json()["predictions"]] == [
        "a.jpg",
        "b.jpg",
    ]


_PART = (
    b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
    + encode_solid_image("red")
)


@pytest.mark.parametrize(
    ("content_type", "body", "message"),
    [
        ("multipart/form-data", _PART, "boundary"),
        ("multipart/form-data; boundary=b", b"--b\r\n(invalid)", "malformed"),
        ("multipart/form-data; boundary=b", _PART + b"\r\n" + _PART, "closing boundary"),
    ],
    ids=["no boundary", "invalid", "truncated"],
)
def test_malformed_form_is_rejected_with_reason(server, content_type, body, message):
    response = server.predict(body, headers={"Content-Type": content_type})

    assert response.status_code == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize(("count", "status"), [(64, 200), (65, 413)])
def test_form_accepts_64_files_and_ignores_other_fields(server, count, status):
    files = [("f", (f'{number};".jpg', encode_solid_image("red"))) for number in range(count)]

    response = server.client.post("/predict", files=files, data={"note": "text"})

    assert response.status_code == status
    assert len(response.json().get("predictions", [])) == (count if status == 200 else 0)


def test_form_parser_accepts_any_chunk_size():
    image = encode_solid_image("red")
    body = _PART + b"\r\n--bb\r\n" + _PART[:-1].replace(b'"a"', '"é"'.encode()) + b"\r\n--b--"
    for size in (1, 7, len(body)):
        parser = FormParser("multipart/form-data; boundary=b")
        for start in range(0, len(body), size):
            parser.write(body[start : start + size])

        assert parser.get_uploads() == [("a", image + b"\r\n--bb"), ("é", image[:-1])]


def test_path_in_request_is_never_opened(server, tmp_path):
    image = tmp_path / "red.jpg"
    image.write_bytes(encode_solid_image("red"))

    responses = [
        server.predict(str(image)),
        server.client.post("/predict", json={"url": image.as_uri(), "path": str(image)}),
        server.client.post("/predict", files={"file": (None, str(image))}),
        server.client.post("/predict", files={"file": (str(image), b"")}),
    ]

    assert [response.status_code for response in responses] == [400] * 4


def test_health_and_model_endpoints_describe_model(server, model_path):
    version = hashlib.sha256(model_path.read_bytes()).hexdigest()[:12]

    information = server.client.get("/model").json()

    assert server.client.get("/healthz").status_code == 200
    assert (information["version"], information["device"]) == (version, "cpu")
    assert information["card"]["labels"] == ["red", "green", "blue"]
    assert information["follows"] is False
    assert server.predict(encode_solid_image("red")).headers["X-Model-Version"] == version


def test_metrics_count_requests_and_predictions(server):
    def read_counters():
        return [
            server.get_metric("facecli_requests_total", route="/predict", status="200"),
            server.get_metric("facecli_requests_total", route="/predict", status="400"),
            server.get_metric("facecli_predictions_total", status="unknown"),
            server.get_metric("facecli_batch_size_sum"),
        ]

    before = read_counters()
    for body in (encode_solid_image("red"), encode_solid_image((0, 0, 0)), b"text"):
        server.predict(body)

    assert [
        current - previous for current, previous in zip(read_counters(), before, strict=True)
    ] == [2, 1, 1, 3]


def test_logs_and_metrics_exclude_client_data(server):
    server.client.get("/private-path?private-query")
    response = server.client.post("/predict", files={"f": ("private-name.jpg", b"private-bytes")})

    request_id = response.headers["X-Request-Id"]
    (entry,) = wait_until(
        lambda: [event for event in server.get_events("request") if event["id"] == request_id]
    )
    assert (entry["method"], entry["route"], entry["status"]) == ("POST", "/predict", 400)
    text = server.log_file.read_text()
    assert all(json.loads(line)["time"] for line in text.splitlines())
    assert "private-" not in text + server.client.get("/metrics").text
