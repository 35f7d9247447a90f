"""The native endpoints and the upload page."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST

from serving.http.responses import FastJsonResponse, get_status_code
from serving.http.schemas import (
    UPLOAD_ERROR_CODES,
    HealthResponse,
    ModelInformation,
    PredictResponse,
    describe_errors,
)
from serving.http.service import InferenceService
from serving.limits import MAX_IMAGES_PER_REQUEST
from serving.media.discovery import IGNORED_NAMES, IMAGE_SUFFIXES

PREDICT_PATH = "/predict"

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
}
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {
    "type": "object",
    "properties": {
        "files": {
            "type": "array",
            "items": _FILE_SCHEMA,
            "minItems": 1,
            "maxItems": MAX_IMAGES_PER_REQUEST,
        }
    },
    "required": ["files"],
}
_PREDICT_OPERATION = {
    "parameters": [
        {
            "name": "preview",
            "in": "query",
            "description": "Also return an upright JPEG preview of each file.",
            "schema": {"type": "boolean", "default": False},
        }
    ],
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _FORM_SCHEMA},
            "application/octet-stream": {"schema": _FILE_SCHEMA},
        },
    },
}


def add_routes(app: FastAPI, service: InferenceService) -> None:
    # `name` fixes a route's OpenAPI operationId, from which generated clients name their methods.
    @app.post(
        PREDICT_PATH,
        name="predict",
        response_model=PredictResponse,
        responses=describe_errors(*UPLOAD_ERROR_CODES),
        openapi_extra=_PREDICT_OPERATION,
    )
    async def predict_uploads(request: Request) -> Response:
        """Classify one image sent as the body, or several in a multipart form with any field names.

        An unreadable file gets a prediction with status `error`. If every file is unreadable, the
        HTTP status is 400 or 413.
        """
        content: dict[str, Any] = {}
        with service.admit_request(request) as body:
            uploads = await body.read_uploads()
            model = service.models.current_model
            results, error = await service.predict_uploads(request, model, uploads)
            content["predictions"] = [
                prediction.as_dict() for predictions in results for prediction in predictions
            ]
            if error:
                content = {"error": str(error), **content}
                return FastJsonResponse(content, get_status_code(error), model.headers)
            if request.scope["query_string"] and request.query_params.get("preview") == "true":
                content["previews"] = await service.render_previews(request, uploads)
        return FastJsonResponse(content, headers=model.headers)

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", name="health")
    async def get_health() -> HealthResponse:
        """Report readiness. The port opens only after model warm-up, so this always succeeds."""
        return HealthResponse()

    @app.get("/model", name="model_information")
    async def get_model_information() -> ModelInformation:
        """Describe the current model and its device."""
        model, status = service.models.current_model, service.models.get_status()
        return ModelInformation(
            version=model.version,
            device=status.device,
            precision=status.precision,
            follows=status.is_watching,
            update_problem=status.update_error,
            card=model.task.card,
        )

    @app.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return metrics in the Prometheus text format."""
        return Response(await service.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    @app.get("/page/discovery.json", include_in_schema=False)
    async def get_discovery_rules() -> dict[str, list[str]]:
        """Return the rules by which the page selects the files of a dropped directory."""
        return {"suffixes": sorted(IMAGE_SUFFIXES), "ignoredNames": sorted(IGNORED_NAMES)}

    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
