import httpx
import psutil
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from serving.http.access import AccessControlMiddleware, is_loopback
from tests.support.color_model import encode_solid_image
from tests.support.environment import run_command

AUTHORIZATION = {"Authorization": "Bearer open-sesame"}


def test_server_listens_on_loopback_by_default(server):
    sockets = psutil.Process(server.process.pid).net_connections()

    assert [
        connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
    ] == ["127.0.0.1"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "0"])
def test_is_loopback_rejects_other_addresses(host):
    assert not is_loopback(host)


def test_non_loopback_host_requires_non_empty_api_key(tmp_path):
    command = ["facecli", "serve", "--host", "0.0.0.0"]

    rejected = run_command(*command, cwd=tmp_path, env={"FACECLI_API_KEY": ""}, expect=2)
    # With the flag, start-up fails later on the missing model, before a port is bound.
    allowed = run_command(*command, "--no-auth", cwd=tmp_path, expect=2)

    assert "FACECLI_API_KEY" in rejected.stderr
    assert "no such model" in allowed.stderr


def test_host_with_port_reports_port_option(tmp_path):
    result = run_command("facecli", "serve", "--host", "127.0.0.1:8000", cwd=tmp_path, expect=2)

    assert "the port as --port" in result.stderr


def test_port_in_use_reports_usage_error(server, model_path):
    port = httpx.URL(server.url).port

    result = run_command("facecli", "serve", "--model", model_path, "--port", port, expect=2)

    assert "--port" in result.stderr


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1234", 200),
        ("LOCALHOST", 200),
        ("[::1]:8000", 200),
        ("[::1]", 200),
        ("images.example", 400),
        ("localhost.images.example", 400),
        ("localhost:80@images.example", 400),
        ("", 400),
    ],
)
def test_host_header_is_validated(server, host, status):
    assert server.client.get("/healthz", headers={"Host": host}).status_code == status


def test_allowed_host_is_accepted(authenticated_server):
    response = authenticated_server.client.get("/healthz", headers={"Host": "images.example:443"})

    assert response.status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("192.0.2.7:8000", 200), ("[2001:db8::7]:8000", 200), ("192.0.2.7.example", 400)],
)
def test_non_loopback_server_accepts_ip_address_as_host(host, status):
    app = AccessControlMiddleware(Response(), "0.0.0.0", ["images.example"])
    client = TestClient(app)  # It opens no socket.

    assert client.get("/healthz", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://images.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_cross_site_post_is_rejected(server, headers, status):
    assert server.predict(encode_solid_image("red"), headers=headers).status_code == status


def test_api_key_protects_all_routes_except_health_checks(authenticated_server):
    document = authenticated_server.client.get("/openapi.json").json()

    public_paths = {
        path
        for path, methods in document["paths"].items()
        for method in methods
        if authenticated_server.client.request(method, path).status_code != 401
    }

    assert public_paths == {"/healthz", "/v2/health/live", "/v2/health/ready"}
    assert document["security"] == [{"key": []}]


@pytest.mark.parametrize(
    "authorization", [b"Bearer open", b"open-sesame", b"Basic open-sesame", b"\xff"]
)
def test_invalid_api_key_is_rejected(authenticated_server, authorization):
    response = authenticated_server.predict(
        encode_solid_image("red"), headers={"Authorization": authorization}
    )

    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_valid_api_key_is_accepted_and_not_logged(authenticated_server):
    assert (
        authenticated_server.predict(encode_solid_image("red"), headers=AUTHORIZATION).status_code
        == 200
    )
    assert "open-sesame" not in authenticated_server.log_file.read_text()


@pytest.mark.parametrize("path", ["/page/..%2Fapp.py", "/page/%00", "/page/" + "a" * 300])
def test_static_route_serves_only_page_files(server, path):
    assert server.client.get(path).status_code == 404
