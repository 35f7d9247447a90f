"""JSON responses. Every error is `{"error": message}`, as the Open Inference Protocol requires."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from serving.errors import ImageError, ImageTooLargeError


class FastJsonResponse(JSONResponse):
    """Serializes with pydantic-core, and writes non-finite numbers as null."""

    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


def create_error_response(
    status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> FastJsonResponse:
    return FastJsonResponse({"error": message}, status_code, headers)


def create_overload_error(reason: str) -> HTTPException:
    return HTTPException(503, f"{reason}: retry after 1 s", {"Retry-After": "1"})


def get_status_code(error: ImageError) -> int:
    return 413 if isinstance(error, ImageTooLargeError) else 400
