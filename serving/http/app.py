"""The ASGI application: routes, exception handlers, the OpenAPI document and middleware."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.errors import ImageError
from serving.http import routes
from serving.http.access import AccessControlMiddleware
from serving.http.logs import RequestLoggingMiddleware
from serving.http.responses import create_error_response, get_status_code
from serving.http.schemas import describe_errors
from serving.http.service import InferenceService
from serving.http.settings import ServerSettings
from serving.http.v2 import routes as v2_routes
from serving.http.v2.messages import InferenceRequest


def create_app(service: InferenceService, settings: ServerSettings) -> ASGIApp:
    app = FastAPIOffline(
        title="facecli",
        version=version("facecli"),
        redoc_url=None,
        static_url="/docs-files",
        # By default, Swagger UI sends the document's URL to an external validator.
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        responses=describe_errors(400, 401),
    )
    routes.add_routes(app, service)
    v2_routes.add_routes(app, service)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(ImageError)
    async def handle_image_error(request: Request, error: ImageError) -> Response:
        return create_error_response(get_status_code(error), str(error))

    @app.exception_handler(Exception)
    async def handle_internal_error(request: Request, error: Exception) -> Response:
        return create_error_response(500, "internal server error: see the server log")

    _extend_openapi(app, requires_api_key=bool(settings.api_key))
    (predict_route,) = (
        route
        for route in app.routes
        if isinstance(route, APIRoute) and route.path == routes.PREDICT_PATH
    )

    async def call_predict_endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"], request = predict_route, Request(scope, receive)
        try:
            response = await predict_route.endpoint(request)
        except HTTPException as error:
            response = await handle_http_error(request, error)
        await response(scope, receive, send)

    predict_app = ServerErrorMiddleware(call_predict_endpoint, handle_internal_error)

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Bypass FastAPI for /predict, because its overhead equals a small model's latency."""
        is_predict = scope["path"] == predict_route.path and scope["method"] == "POST"
        await (predict_app if is_predict else app)(scope, receive, send)

    guarded_app = AccessControlMiddleware(
        dispatch_request, settings.host, settings.allowed_hosts, settings.api_key
    )
    return RequestLoggingMiddleware(guarded_app, settings.access_log)


def _extend_openapi(app: FastAPI, requires_api_key: bool) -> None:
    """Add what FastAPI cannot infer: the manually parsed v2 body and the security scheme."""
    document = app.openapi()  # FastAPI caches this dictionary and serves it.
    components = document["components"]
    schema = InferenceRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    components["schemas"] |= schema.pop("$defs") | {InferenceRequest.__name__: schema}
    if requires_api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
