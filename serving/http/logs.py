"""JSON Lines logging to stderr. Images, file names, labels and API keys are never logged."""

import json
import logging
import random
import sys
import time
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.http import metrics


def log_event(event: str, level: str = "info", **fields: object) -> None:
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    record = {"time": timestamp, "level": level, "event": event, **fields}
    sys.stderr.write(json.dumps(record) + "\n")


class JsonLogHandler(logging.Handler):
    """Writes `logging` records, such as uvicorn's tracebacks, as JSON events."""

    def emit(self, record: logging.LogRecord) -> None:
        log_event(record.name, record.levelname.lower(), message=self.format(record))


class RequestLoggingMiddleware:
    """Assigns each request an id, records its metrics and logs it."""

    def __init__(self, app: ASGIApp, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        request_id = f"{random.getrandbits(64):016x}"
        status_code = 500

        async def send_with_request_id(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        finally:
            seconds = time.perf_counter() - start_time
            # The route template, because the actual path is client-controlled.
            route = getattr(scope.get("route"), "path", "other")
            metrics.REQUESTS.labels(route, status_code).inc()
            metrics.REQUEST_SECONDS.labels(route).observe(seconds)
            if self._access_log:
                log_event(
                    "request",
                    id=request_id,
                    client=scope["client"] and scope["client"][0],
                    method=scope["method"],
                    route=route,
                    status=status_code,
                    milliseconds=round(seconds * 1000, 1),
                )
