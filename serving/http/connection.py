"""uvicorn's HTTP protocol, extended with connection limits and support for Upgrade requests."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, override

import httptools
from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from serving.limits import MAX_HEADER_BYTES

type _TimerName = Literal["headers", "write"]

_DISCONNECT_CHECK_KEY = "facecli.is_disconnected"


def get_disconnect_check(request: Request) -> Callable[[], bool]:
    """Return a thread-safe function that reports whether the client has disconnected."""
    return request.scope[_DISCONNECT_CHECK_KEY]


class UpgradeIgnoringProtocol(HttpToolsProtocol):
    """Serves a request that has an Upgrade header as plain HTTP/1.1, as RFC 9110 permits.

    httptools skips the body of such a request, so its head is parsed again without that header.
    uvicorn's WebSocket hooks report where the head ends.
    """

    _body_offset: int | None = None

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        while self._body_offset is not None:
            data, self._body_offset = memoryview(data)[self._body_offset :], None
            head = self._serialize_head_without_upgrade()
            # A new parser, because the old one discards all input after `Connection: close`.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            super().data_received(head)
            if not self.transport.is_closing():
                super().data_received(data)

    @override
    def _should_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    @override
    def handle_websocket_upgrade(self) -> None:
        """Record the offset from the `HttpParserUpgrade` exception that uvicorn is handling."""
        upgrade = sys.exception()
        assert isinstance(upgrade, httptools.HttpParserUpgrade)
        self._body_offset = upgrade.args[0]

    def _serialize_head_without_upgrade(self) -> bytes:
        http_version = self.parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, http_version)
        headers = (b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade")
        return b"\r\n".join([request_line, *headers, b"", b""])


class ConnectionLimitsProtocol(UpgradeIgnoringProtocol):
    """Closes a connection whose headers are slow or oversized, or whose client stops reading."""

    def __init__(self, *args: Any, timeout_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_seconds = timeout_seconds
        self._timers: dict[_TimerName, asyncio.TimerHandle] = {}
        self._header_bytes = 0
        self._pending_cycles: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer("headers")

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer("headers")
        self._cancel_timer("write")
        # uvicorn notifies only the last pipelined request, so others write to a closed socket.
        for cycle in self._pending_cycles:
            cycle.disconnected = True
        self._pending_cycles.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)  # The parser callbacks reset this once the headers end.
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(
                f"request headers of at least {self._header_bytes} bytes exceed the limit of "
                f"{MAX_HEADER_BYTES >> 10} KiB"
            )

    def on_headers_complete(self) -> None:
        if self._should_upgrade():  # Called again when the head is parsed without the header.
            return
        self._cancel_timer("headers")
        self._header_bytes = 0
        self.scope[_DISCONNECT_CHECK_KEY] = self.transport.is_closing  # type: ignore[literal-required]
        super().on_headers_complete()
        self._pending_cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._pending_cycles.popleft()
        if not self._pending_cycles:
            # This also bounds the rest of a rejected upload, which uvicorn reads indefinitely.
            self._start_timer("headers")
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start_timer("write")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._cancel_timer("write")
        super().resume_writing()

    def _start_timer(self, name: _TimerName) -> None:
        self._cancel_timer(name)
        self._timers[name] = self.loop.call_later(self._timeout_seconds, self.transport.abort)

    def _cancel_timer(self, name: _TimerName) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
