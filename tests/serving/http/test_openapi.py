import re

from tests.support.color_model import encode_solid_image
from tests.support.environment import run_command

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_schemathesis_finds_no_server_error_or_undocumented_response(server, tmp_path):
    result = run_command(
        *("schemathesis", "run", f"{server.url}/openapi.json", "--checks", ",".join(CHECKS)),
        *("--phases", "coverage,fuzzing", "--max-examples", 15, "--seed", 0),
        *("--suppress-health-check", "all", "--no-color"),
        cwd=tmp_path,
    )

    operations = sum(map(len, server.client.get("/openapi.json").json()["paths"].values()))
    assert re.search(rf"Tested: {operations}\b", result.stdout), result.stdout
    assert server.get_metric("facecli_requests_total", status="500") == 0


def test_prediction_schema_requires_every_field_of_a_response(server):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    (prediction,) = server.predict(encode_solid_image("red")).json()["predictions"]

    assert schemas["Prediction"]["required"] == list(prediction)
    assert schemas["LabelScore"]["required"] == list(prediction["top"][0])
