"""The HTTP interface of the page. It listens on the loopback address only."""

import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from pipeline.datasets.editing import lock_data
from pipeline.review import pages
from pipeline.review.decisions import Decision
from pipeline.review.items import Item
from pipeline.review.session import ConflictError, ReviewSession
from pipeline.review.thumbnails import render_preview, render_thumbnail
from pipeline.review.views import ViewName
from serving.common.project import Project
from serving.errors import UserError
from serving.http.access import AccessControlMiddleware, open_listener
from serving.http.event_loop import create_server_config, exit_on_sigterm
from serving.http.responses import FastJsonResponse, create_error_response

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_PAGE_DIRECTORY = Path(__file__).with_name("page")
_CACHED_THUMBNAIL_COUNT = 4000
_RESPONSE_HEADERS = [
    # A browser's cache is beyond the reach of `facecli forget`.
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
]

type Revision = Annotated[str, Body(embed=True)]


def run_review_server(project: Project, paths: Sequence[Path], port: int) -> None:
    """Serve until SIGINT or SIGTERM, and then version the remaining decisions."""
    exit_on_sigterm()
    with (
        lock_data(project),
        open_listener(_HOST, port, "--port") as listener,
        closing(ReviewSession(project, paths)) as session,
    ):
        config = create_server_config(create_app(session), _RESPONSE_HEADERS)
        gc.freeze()  # Otherwise each full collection stalls a request to scan every item.
        logger.info("Open http://%s:%d/ to review. Ctrl-C stops.", _HOST, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def create_app(session: ReviewSession) -> ASGIApp:
    app = FastAPI(
        openapi_url=None,
        default_response_class=FastJsonResponse,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    _add_routes(app, session)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))

    @app.exception_handler(UserError)
    async def handle_user_error(request: Request, error: UserError) -> Response:
        return create_error_response(409 if isinstance(error, ConflictError) else 400, str(error))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_request(request: Request, error: RequestValidationError) -> Response:
        detail = error.errors()[0]
        return create_error_response(400, f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}")

    return AccessControlMiddleware(app, _HOST)


def _add_routes(app: FastAPI, session: ReviewSession) -> None:
    render_cached_thumbnail = lru_cache(_CACHED_THUMBNAIL_COUNT)(render_thumbnail)

    def find_item(generation: str, item_id: int) -> Item:
        with session.lock:
            if generation != session.generation or not 0 <= item_id < len(session.data.items):
                raise HTTPException(404, f"no such item: {item_id}")
            return session.data.items[item_id]

    @app.get("/")
    async def get_index() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @app.get("/api/status")
    async def get_status() -> dict[str, Any]:
        return pages.build_status(session)

    @app.get("/api/page")
    def get_page(
        view: ViewName,
        group: str | None = None,
        index: int = 0,
        offset: Annotated[int, Query(ge=0)] = 0,
        query: str = "",
    ) -> dict[str, Any]:
        return pages.build_page(session, view, group, index, offset, query)

    @app.get("/api/similar-clusters")
    def get_similar_clusters(group: str) -> list[dict[str, Any]]:
        return pages.list_similar_clusters(session, group)

    @app.get("/items/{generation}/{item_id}/thumbnail")
    def get_thumbnail(generation: str, item_id: int) -> Response:
        content = render_cached_thumbnail(find_item(generation, item_id))
        return Response(content, media_type="image/jpeg")

    @app.get("/items/{generation}/{item_id}/preview")
    def get_preview(generation: str, item_id: int) -> Response:
        return Response(render_preview(find_item(generation, item_id)), media_type="image/jpeg")

    @app.post("/api/decisions")
    def post_decision(decision: Decision) -> dict[str, str]:
        return {"message": session.apply_decision(decision)}

    @app.post("/api/undo")
    def post_undo(revision: Revision) -> dict[str, str]:
        return {"message": session.undo_decision(revision)}

    @app.post("/api/train")
    def post_training(revision: Revision) -> dict[str, str]:
        session.start_training(revision)
        return {"message": "Training"}
