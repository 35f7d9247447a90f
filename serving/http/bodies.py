"""Streaming of request bodies, with limits on size, time and total memory."""

import asyncio
import io
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import Request

from serving.http import metrics
from serving.http.forms import FormParser, Upload
from serving.http.responses import create_overload_error
from serving.limits import MAX_BUFFERED_BODIES, MIN_UPLOAD_BYTES_PER_SECOND

RAW_BODY_NAME = "upload"


@dataclass
class BodyBudget:
    """The limits and the memory usage that all requests share. Use only on the event loop."""

    max_body_bytes: int
    timeout_seconds: float
    buffered_bytes: int = 0

    def add_bytes(self, byte_count: int) -> None:
        self.buffered_bytes += byte_count
        metrics.BODY_BYTES.set(self.buffered_bytes)


class RequestBody:
    """One request's body. Its bytes count against the budget until the `with` block exits."""

    def __init__(self, request: Request, budget: BodyBudget) -> None:
        self._request = request
        self._budget = budget
        self._received_bytes = 0

    def __enter__(self) -> Self:
        headers = self._request.headers
        self._check_size(int(headers.get("content-length", 0)))  # validated by the HTTP parser
        if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
            message = f"unsupported Content-Encoding {encoding!r}: expected 'identity'"
            raise HTTPException(415, message)
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._budget.add_bytes(-self._received_bytes)

    async def read_bytes(self) -> bytes:
        buffer = io.BytesIO()
        await self._receive_chunks(buffer.write)
        return buffer.getvalue()

    async def read_uploads(self) -> list[Upload]:
        """Return the files of a multipart body. Any other body is a single file."""
        content_type = self._request.headers.get("content-type", "")
        if not content_type.lower().startswith("multipart/form-data"):
            return [Upload(RAW_BODY_NAME, await self.read_bytes())]
        with closing(FormParser(content_type)) as parser:
            await self._receive_chunks(parser.write)
            return parser.get_uploads()

    async def _receive_chunks(self, write: Callable[[bytes], object]) -> None:
        loop, timeout_seconds = asyncio.get_running_loop(), self._budget.timeout_seconds
        deadline = loop.time() + timeout_seconds
        has_more_body = True
        while has_more_body:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await self._request.receive()
            except TimeoutError:
                detail = (
                    f"request body timed out after {self._received_bytes} bytes: it was idle or "
                    f"below {MIN_UPLOAD_BYTES_PER_SECOND} bytes/s for {timeout_seconds:g} s"
                )
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise HTTPException(400, f"client disconnected after {self._received_bytes} bytes")
            chunk, has_more_body = message.get("body", b""), message.get("more_body", False)
            self._reserve_bytes(len(chunk))
            # The extension is capped, so that an initial burst does not permit a long stall.
            extension_seconds = len(chunk) / MIN_UPLOAD_BYTES_PER_SECOND
            deadline = min(deadline + extension_seconds, loop.time() + timeout_seconds)
            write(chunk)

    def _reserve_bytes(self, byte_count: int) -> None:
        self._check_size(self._received_bytes + byte_count)
        max_bytes = MAX_BUFFERED_BODIES * self._budget.max_body_bytes
        if self._budget.buffered_bytes + byte_count > max_bytes:
            raise create_overload_error(
                f"buffered request bodies exceed the limit of {max_bytes >> 20} MiB"
            )
        self._received_bytes += byte_count
        self._budget.add_bytes(byte_count)

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._budget.max_body_bytes:
            raise HTTPException(
                413,
                f"request body of at least {byte_count:,} bytes exceeds the limit of "
                f"{self._budget.max_body_bytes >> 20} MiB",
            )
