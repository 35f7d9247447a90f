import contextlib
import select
import socket

import psutil
import pytest

from tests.support.color_model import encode_solid_image
from tests.support.server import read_response, start_server
from tests.support.waiting import wait_until

MIB = 1024**2


@pytest.fixture(scope="module")
def strict_server(model_path):
    limits = ["--max-body-mib", 1, "--max-megapixels", 1, "--client-timeout", 1.5]
    with start_server(model_path.parent, "--model", model_path, *limits) as running_server:
        yield running_server


@pytest.fixture
def small_body_server(model_path):
    limits = ["--max-body-mib", 1]
    with start_server(model_path.parent, "--model", model_path, *limits) as running_server:
        yield running_server


def send_slowly_until_response(connection):
    """Send one byte per poll until the server responds or closes the connection."""

    def has_response():
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"a")
        return select.select([connection], [], [], 0)[0]

    wait_until(has_response)


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def test_oversized_content_length_is_rejected_before_body(strict_server):
    with strict_server.send_request_head(f"Content-Length: {MIB + 1}") as connection:
        response = read_response(connection)
        send_slowly_until_response(connection)

        assert is_closed(connection)
    assert response.status_code == 413
    assert "1 MiB" in response.json()["error"]


def test_oversized_chunked_body_is_rejected_while_streaming(strict_server):
    with strict_server.send_request_head("Transfer-Encoding: chunked") as connection:
        connection.sendall(b"%x\r\n" % (100 * MIB) + bytes(MIB + 1))

        assert read_response(connection).status_code == 413


def test_image_above_max_pixels_is_rejected_with_limit(strict_server):
    response = strict_server.predict(encode_solid_image("red", (1001, 1000), "PNG"))

    assert response.status_code == 413
    assert "1 megapixels" in response.json()["error"]
    assert strict_server.predict_label(encode_solid_image("red", (1000, 1000), "PNG")) == "red"


def test_compressed_body_is_rejected(strict_server):
    assert strict_server.predict(b"x", headers={"Content-Encoding": "gzip"}).status_code == 415


def test_idle_connection_is_closed(strict_server):
    with strict_server.connect() as connection:
        assert is_closed(connection)


def test_slow_headers_close_connection(strict_server):
    with strict_server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
        send_slowly_until_response(connection)

        assert is_closed(connection)


def test_oversized_headers_are_rejected(server):
    with server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: " + b"a" * 65536)

        assert read_response(connection).status_code == 400


def test_slow_body_times_out_with_408(strict_server):
    with strict_server.send_request_head(f"Content-Length: {MIB}") as connection:
        send_slowly_until_response(connection)

        assert read_response(connection).status_code == 408


def test_client_that_never_reads_is_disconnected(strict_server):
    request = b"GET /docs-files/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with strict_server.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sendall(request * 20)
        connection.recv(1)

        def list_peers():
            return [
                server_socket.raddr
                for server_socket in psutil.Process(strict_server.process.pid).net_connections()
            ]

        wait_until(lambda: connection.getsockname() not in list_peers())
    assert strict_server.predict_label(encode_solid_image("red")) == "red"


def test_body_memory_is_bounded_and_released(small_body_server):
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            connection = stack.enter_context(
                small_body_server.send_request_head(f"Content-Length: {MIB}")
            )
            connection.sendall(bytes(MIB - 1))
        wait_until(lambda: small_body_server.get_metric("facecli_body_bytes") == 8 * (MIB - 1))

        response = small_body_server.predict(encode_solid_image("red"))

        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    wait_until(lambda: small_body_server.get_metric("facecli_body_bytes") == 0)
    assert small_body_server.predict_label(encode_solid_image("red")) == "red"


def test_sigterm_completes_in_flight_request(small_body_server):
    image = encode_solid_image("green")

    def is_port_closed():
        with contextlib.suppress(ConnectionError), small_body_server.connect():
            return False
        return True

    with small_body_server.send_request_head(f"Content-Length: {len(image)}") as connection:
        connection.sendall(image[:100])
        wait_until(lambda: small_body_server.get_metric("facecli_body_bytes") == 100)
        small_body_server.process.terminate()
        wait_until(is_port_closed)
        connection.sendall(image[100:])

        assert read_response(connection).json()["predictions"][0]["label"] == "green"
    assert small_body_server.process.wait(60) == 0
