"""A minimal HTTP load generator. Requests are encoded in advance to leave the CPU to the server."""

import asyncio
import json
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, takewhile
from typing import Any

import httptools
import uvloop

CLIENT_COUNT = 16
_BOUNDARY = "facecli-benchmark-boundary"
FORM_HEADERS = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}


@dataclass
class TimedResponse:
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes = b""
    latency_seconds: float = 0.0


def encode_post(path: str, body: bytes, headers: dict[str, str] | None = None) -> bytes:
    fields = {"Host": "localhost", "Content-Length": str(len(body)), **(headers or {})}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def encode_form_post(files: Sequence[tuple[str, bytes]]) -> bytes:
    header = '--{}\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    parts = [header.format(_BOUNDARY, name).encode() + content + b"\r\n" for name, content in files]
    return encode_post("/predict", b"".join(parts) + f"--{_BOUNDARY}--\r\n".encode(), FORM_HEADERS)


def encode_binary_infer(model: str, tensor: dict[str, Any], data: bytes) -> bytes:
    """Encode a v2 inference request that uses the binary tensor extension."""
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return encode_post(f"/v2/models/{model}/infer", header.encode() + data, headers)


def encode_files_infer(files: Sequence[bytes]) -> bytes:
    tensor = {"name": "photos", "datatype": "BYTES", "shape": [len(files)]}
    data = b"".join(struct.pack("<I", len(content)) + content for content in files)
    return encode_binary_infer("photos", tensor, data)


def send_requests[Tag](
    port: int,
    requests: Iterable[tuple[bytes, Tag]],
    on_response: Callable[[Tag, TimedResponse], None],
) -> None:
    """Send the requests in a closed loop, over `CLIENT_COUNT` persistent connections."""

    async def run_client(queue: Iterator[tuple[bytes, Tag]]) -> None:
        loop = asyncio.get_running_loop()
        transport, protocol = await loop.create_connection(_ResponseProtocol, "127.0.0.1", port)
        for request, tag in queue:
            start_time = time.perf_counter()
            future = protocol.expect_response()
            transport.write(request)
            response = await future
            response.latency_seconds = time.perf_counter() - start_time
            on_response(tag, response)
        transport.close()

    async def run_clients() -> None:
        queue = iter(requests)
        await asyncio.gather(*(run_client(queue) for _ in range(CLIENT_COUNT)))

    uvloop.run(run_clients())


def generate_load[Tag](
    port: int, requests: Sequence[tuple[bytes, Tag]], seconds: float
) -> tuple[float, list[tuple[Tag, TimedResponse]]]:
    """Cycle through `requests` for `seconds`. Return the rate in requests/s and the responses."""
    responses: list[tuple[Tag, TimedResponse]] = []
    start_time = time.perf_counter()
    timed = takewhile(lambda _: time.perf_counter() < start_time + seconds, cycle(requests))
    send_requests(port, timed, lambda *pair: responses.append(pair))
    rate = len(responses) / (time.perf_counter() - start_time)
    for _, response in responses:
        if response.status != 200:
            raise SystemExit(f"expected status 200, got {response.status}: {response.body[:500]!r}")
    return rate, responses


class _ResponseProtocol(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._future: asyncio.Future[TimedResponse] | None = None

    def expect_response(self) -> asyncio.Future[TimedResponse]:
        self._response = TimedResponse()
        self._future = asyncio.get_running_loop().create_future()
        return self._future

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._future and not self._future.done():
            self._future.set_exception(exc or ConnectionError("the server closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._response.body += body

    def on_message_complete(self) -> None:
        assert self._future
        self._response.status = self._parser.get_status_code()
        self._future.set_result(self._response)
