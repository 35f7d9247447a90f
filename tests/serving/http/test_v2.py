"""Tests of the Open Inference Protocol with Triton's client."""

import base64
import json
import struct
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.color_model import encode_solid_image

PIXELS = np.random.default_rng(0).integers(256, size=(37, 16, 16, 3), dtype=np.uint8)
PIXELS[::2, ..., 0] //= 3


@pytest.fixture
def client(server):
    with closing(triton.InferenceServerClient(server.url.removeprefix("http://"))) as triton_client:
        yield triton_client


def create_image_input(files, binary=True):
    tensor = triton.InferInput("photos", [len(files)], "BYTES")
    files = files if binary else map(base64.b64encode, files)
    return tensor.set_data_from_numpy(np.array(list(files), object), binary_data=binary)


def test_health_and_metadata_endpoints_follow_protocol(client):
    metadata = client.get_model_metadata("model")
    (version,) = metadata["versions"]

    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert metadata["inputs"] == [{"name": "images", "datatype": "UINT8", "shape": [-1, 16, 16, 3]}]
    assert client.is_model_ready("photos", version)
    assert not client.is_model_ready("photos", "0")
    assert not client.is_model_ready("other")


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [None, (True, False), (False, False)])
def test_tensor_outputs_match_onnxruntime(client, model_path, binary_in, binary_out):
    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    names = ["familiarity", "probabilities"]
    tensor = triton.InferInput("images", list(PIXELS.shape), "UINT8")
    tensor.set_data_from_numpy(PIXELS, binary_data=binary_in)
    outputs = binary_out and list(map(triton.InferRequestedOutput, names, binary_out, strict=False))

    result = client.infer("model", [tensor], outputs=outputs, request_id="é42")

    assert result.get_response()["id"] == "é42"
    expected = session.run(names, {"images": PIXELS})
    for name, values, binary in zip(names, expected, binary_out or (True, True), strict=True):
        np.testing.assert_allclose(result.as_numpy(name), values, atol=1e-6, strict=True)
        assert ("data" not in result.get_output(name)) == binary


@pytest.mark.parametrize("binary", [True, False])
def test_encoded_images_match_predict_endpoint(client, server, binary):
    files = [encode_solid_image("red"), b"text", encode_solid_image("blue", format="PNG")]
    form = [("f", (str(index), file)) for index, file in enumerate(files)]
    expected = server.client.post("/predict", files=form).json()["predictions"]
    output = triton.InferRequestedOutput("predictions", binary_data=binary)

    result = client.infer("photos", [create_image_input(files, binary)], outputs=[output])

    assert [json.loads(text) for text in result.as_numpy("predictions")] == [
        [prediction] for prediction in expected
    ]
    assert [prediction["label"] for prediction in expected] == ["red", None, "blue"]


@pytest.mark.parametrize(
    ("model", "body", "output"),
    [
        ("model", PIXELS[0].tobytes(), "familiarity"),
        ("photos", encode_solid_image("red"), "predictions"),
    ],
    ids=["pixels", "encoded image"],
)
def test_raw_binary_request_has_batch_size_1(server, model, body, output):
    header = "Inference-Header-Content-Length"

    response = server.client.post(f"/v2/models/{model}/infer", content=body, headers={header: "0"})

    result = triton.InferResult.from_response_body(
        response.content, header_length=int(response.headers[header])
    )
    (value,) = result.as_numpy(output)
    if model == "photos":
        assert json.loads(value)[0]["label"] == "red"
    else:
        assert value == pytest.approx(PIXELS[0].mean((0, 1)).max() / 255, abs=1e-5)


def test_triton_client_raises_server_error_message(client):
    with pytest.raises(InferenceServerException, match=r"400.*not an image"):
        client.infer("photos", [create_image_input([b"text"])])
    with pytest.raises(InferenceServerException, match=r"404.*no such version"):
        client.infer("photos", [create_image_input([encode_solid_image("red")])], model_version="0")


def create_tensor_request(**overrides):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, 16, 16, 3], "data": [0] * 768}
    return {"inputs": [tensor | overrides]}


def test_nested_and_flat_data_give_equal_responses(server):
    nested, flat = (
        create_tensor_request(data=data.tolist()) for data in (PIXELS[:1], PIXELS[0].ravel())
    )

    responses = [server.client.post("/v2/models/model/infer", json=body) for body in (nested, flat)]

    assert responses[0].raise_for_status().json() == responses[1].json()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            create_tensor_request(shape=[1, 3, 16, 16]),
            "expected input 'images', UINT8 [-1, 16, 16, 3]",
        ),
        (create_tensor_request(datatype="FP32"), "expected input 'images'"),
        (create_tensor_request(shape=[]), "expected input 'images'"),
        (create_tensor_request(shape=[2**62, 16, 16, 3]), "from 1 to 64"),
        (create_tensor_request(shape=[0, 16, 16, 3], data=[]), "from 1 to 64"),
        (create_tensor_request(data=[0] * 767), "767 values"),
        (create_tensor_request(data=[256] * 768), "from 0 to 255"),
        (create_tensor_request(data=[0.5] * 768), "from 0 to 255"),
        (create_tensor_request(data=None), "either data or binary_data_size"),
        (create_tensor_request(data=None, parameters={"binary_data_size": 768}), "0 bytes follow"),
        (create_tensor_request() | {"outputs": [{"name": "logits"}]}, "probabilities, familiarity"),
        (
            create_tensor_request()
            | {"outputs": [{"name": "familiarity", "parameters": {"classification": 2}}]},
            "classification",
        ),
        ({"inputs": []}, "inputs"),
        ([], "request body"),
    ],
)
def test_invalid_request_is_rejected_with_reason(server, body, message):
    response = server.client.post("/v2/models/model/infer", json=body)

    assert response.status_code == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize(
    ("binary", "json_length", "message"),
    [
        (struct.pack("<I", 2**32 - 1) + b"abc", None, "does not match shape"),
        (struct.pack("<I", 1) + b"abc", None, "does not match shape"),
        (b"ab", None, "does not match shape"),
        (b"", "-1", "must be an integer"),
        (b"", "9" * 5000, "must be an integer"),
    ],
    ids=["too long", "too short", "no length", "negative", "huge"],
)
def test_invalid_binary_lengths_are_rejected(server, binary, json_length, message):
    tensor = {"name": "photos", "datatype": "BYTES", "shape": [1]}
    json_text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(binary)}}]})

    response = server.client.post(
        "/v2/models/photos/infer",
        content=json_text.encode() + binary,
        headers={"Inference-Header-Content-Length": json_length or str(len(json_text))},
    )

    assert response.status_code == 400
    assert message in response.json()["error"]
