"""One process's HTTP event loop."""

import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from serving.http.app import create_app
from serving.http.connection import ConnectionLimitsProtocol
from serving.http.logs import JsonLogHandler
from serving.http.served_model import ModelProvider
from serving.http.service import InferenceService
from serving.http.settings import ServerSettings
from serving.limits import SHUTDOWN_TIMEOUT_SECONDS


def exit_on_sigterm() -> None:
    """uvicorn re-raises the signal after a graceful shutdown, which must exit with code 0."""
    signal.signal(signal.SIGTERM, lambda _number, _frame: sys.exit(0))


def create_server_config(
    app: ASGIApp, headers: Sequence[tuple[str, str]] = (), **options: Any
) -> uvicorn.Config:
    """Return the settings that every facecli server has, with extra response `headers`."""
    return uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        headers=[*headers, ("X-Content-Type-Options", "nosniff")],
        **options,
    )


def run_event_loop(
    models: ModelProvider,
    listener: socket.socket,
    settings: ServerSettings,
    thread_count: int,
    on_ready: Callable[[], None],
) -> None:
    """Serve until SIGTERM or SIGINT, and then complete the in-flight requests."""
    exit_on_sigterm()
    service = InferenceService(models, settings, thread_count)
    logging.basicConfig(level=logging.WARNING, handlers=[JsonLogHandler()], format="%(message)s")
    # Its warnings contain bytes of the request body, and the response already reports the error.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    timeout_seconds = settings.client_timeout_seconds
    config = create_server_config(
        create_app(service, settings),
        http=partial(ConnectionLimitsProtocol, timeout_seconds=timeout_seconds),
        timeout_keep_alive=math.ceil(timeout_seconds),
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    gc.freeze()  # Otherwise each full collection stalls requests to scan import-time objects.
    on_ready()
    with closing(service):
        uvicorn.Server(config).run([listener])
