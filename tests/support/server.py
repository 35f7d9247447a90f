"""A real `facecli serve` process, and HTTP and socket clients for it."""

import http.client
import json
import socket
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.environment import BIN, build_environment
from tests.support.waiting import TIMEOUT_SECONDS, wait_until


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_file: Path
    url: str = ""
    client: httpx.Client | None = None

    def get_events(self, name):
        lines = self.log_file.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == name]

    def predict(self, content, **options):
        """Use a new client, because threads that share a pool can close each other's connection."""
        with self.create_client() as client:
            return client.post("/predict", content=content, **options)

    def create_client(self):
        headers = self.client and self.client.headers
        # The server has no TLS, and loading the CA certificates takes longer than a request.
        return httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
            verify=False,
        )

    def predict_label(self, content):
        return self.predict(content).raise_for_status().json()["predictions"][0]["label"]

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), TIMEOUT_SECONDS)

    def send_request_head(self, *headers):
        """Return a connection on which the head of a POST /predict has been sent."""
        connection = self.connect()
        lines = ["POST /predict HTTP/1.1", "Host: localhost", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode())
        return connection


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


@contextmanager
def start_server(working_directory, *options, env=None):
    log_file = working_directory / f"{uuid.uuid4().hex}.log"
    command = [BIN / "facecli", "serve", "--port", "0", "--device", "cpu", *map(str, options)]
    with log_file.open("w") as log:
        process = subprocess.Popen(
            command, cwd=working_directory, stderr=log, env=build_environment(**(env or {}))
        )
    server = ServerProcess(process, log_file)
    try:
        wait_until(lambda: process.poll() is not None or server.get_events("serving"))
        assert process.poll() is None, log_file.read_text()
        server.url = server.get_events("serving")[0]["url"]
        with server.create_client() as server.client:
            yield server
    finally:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)
    assert "Traceback" not in log_file.read_text(), log_file.read_text()
