"""A request with an Upgrade header is served as plain HTTP/1.1, including its body."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.color_model import encode_solid_image
from tests.support.environment import run_command, skip_unless_required
from tests.support.server import read_response

RED_IMAGE = encode_solid_image("red")


def build_request(body, *headers, is_chunked=False):
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(body)}"
    lines = ["POST /predict HTTP/1.1", "Host: localhost", *headers, framing, "", ""]
    if is_chunked:
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    return "\r\n".join(lines).encode() + body


@pytest.mark.parametrize(
    "options",
    [
        ["--data-binary", "@a.bmp"],
        ["--data-binary", "@a.bmp", "--header", "Expect: 100-continue"],
        ["--form", "file=@a.bmp"],
    ],
    ids=["raw", "100-continue", "multipart"],
)
def test_curl_http2_upload_is_classified(server, options):
    if not shutil.which("curl"):
        skip_unless_required("curl is not on PATH")
    Path("a.bmp").write_bytes(encode_solid_image("red", (500, 400), "BMP"))

    result = run_command("curl", "--http2", "--noproxy", "*", *options, f"{server.url}/predict")

    assert json.loads(result.stdout)["predictions"][0]["label"] == "red"
    assert "upgrade" not in server.log_file.read_text().lower()


@pytest.mark.parametrize("protocol", ["h2c", "websocket", "TLS/1.2"])
@pytest.mark.parametrize("connection_header", ["Upgrade", "close, upgrade"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_upgrade_header_is_ignored(server, protocol, connection_header, is_chunked):
    headers = f"Connection: {connection_header}", f"Upgrade: {protocol}"
    with server.connect() as connection:
        connection.sendall(build_request(RED_IMAGE, *headers, is_chunked=is_chunked))

        assert read_response(connection).json()["predictions"][0]["label"] == "red"


def test_pipelined_upgrade_requests_keep_their_framing(server):
    upgrade_headers = "Connection: Upgrade", "Upgrade: h2c"
    requests = [
        build_request(RED_IMAGE, *upgrade_headers),
        build_request(build_request(RED_IMAGE), *upgrade_headers),  # a body that parses as HTTP
        build_request(b"", *upgrade_headers),
        build_request(RED_IMAGE, "Connection: close"),
    ]
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(requests))

        assert re.findall(rb"HTTP/1.1 (\d+)", stream.read()) == [b"200", b"400", b"400", b"200"]


def test_upgrade_request_is_subject_to_body_limit(server):
    headers = "Connection: Upgrade", "Upgrade: h2c", f"Content-Length: {2**30}"
    with server.send_request_head(*headers) as connection:
        assert read_response(connection).status_code == 413
