"""The v2 endpoints. The served model is exposed under two names: `model` and `photos`."""

import asyncio
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from serving.common.vectors import Vectors
from serving.http.forms import Upload
from serving.http.schemas import UPLOAD_ERROR_CODES, describe_errors
from serving.http.served_model import ServedModel
from serving.http.service import InferenceService
from serving.http.v2.messages import (
    InferenceRequest,
    InferenceResponse,
    ModelMetadata,
    ServerMetadata,
    TensorMetadata,
)
from serving.http.v2.serialization import JSON_LENGTH_HEADER, build_response, parse_request
from serving.runtime.model_card import INPUT, PROBABILITIES, SIMILARITY

TENSOR_MODEL = "model"  # the ONNX graph's inputs and outputs
IMAGE_MODEL = "photos"  # encoded images to predictions; also the name of its input
PREDICTIONS_OUTPUT = "predictions"

_REQUEST_BODY = {
    "required": True,
    "content": {
        "application/json": {
            "schema": {"$ref": f"#/components/schemas/{InferenceRequest.__name__}"}
        }
    },
}
ModelName = Annotated[str, Path(json_schema_extra={"enum": [TENSOR_MODEL, IMAGE_MODEL]})]


def add_routes(app: FastAPI, service: InferenceService) -> None:
    options: dict[str, Any] = {"tags": ["Open Inference Protocol"]}

    # `name` fixes a route's OpenAPI operationId, from which generated clients name their methods.
    @app.get("/v2", name="server_metadata", **options)
    async def get_server_metadata() -> ServerMetadata:
        return ServerMetadata(
            name=app.title, version=app.version, extensions=["binary_tensor_data"]
        )

    @app.get("/v2/health/live", name="server_live", **options)
    async def get_server_liveness() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready", name="server_ready", **options)
    async def get_server_readiness() -> dict[str, bool]:
        return {"live": True, "ready": True}

    async def get_model_metadata(name: ModelName, request: Request) -> ModelMetadata:
        return _describe_model(service.models.current_model, name, request)

    async def get_model_readiness(name: ModelName, request: Request) -> dict[str, str | bool]:
        metadata = await get_model_metadata(name, request)
        return {"name": metadata.name, "ready": True}

    async def run_inference(name: ModelName, request: Request) -> Response:
        """Run inference. In requests and responses, tensors may follow the JSON as binary data."""
        with service.admit_request(request) as body:
            content = await body.read_bytes()
            model = service.models.current_model
            metadata = _describe_model(model, name, request)
            inference_request, images = await asyncio.to_thread(
                parse_request, content, request.headers.get(JSON_LENGTH_HEADER), metadata
            )
            results: dict[str, Vectors | list[str]]
            if isinstance(images, list):
                results = {
                    PREDICTIONS_OUTPUT: await _predict_files(service, request, model, images)
                }
            else:
                probabilities, similarities = await service.score_tensors(request, model, images)
                results = {PROBABILITIES: probabilities, SIMILARITY: similarities}
        response = build_response(inference_request, metadata, results)
        response.headers.update(model.headers)
        return response

    version_parameter = {
        "name": "version",
        "in": "path",
        "required": True,
        "schema": {"type": "string"},
    }
    for prefix, openapi_extra in (
        ("/v2/models/{name}", {}),
        ("/v2/models/{name}/versions/{version}", {"parameters": [version_parameter]}),
    ):
        for suffix, route_name, endpoint in (
            ("", "model_metadata", get_model_metadata),
            ("/ready", "model_ready", get_model_readiness),
        ):
            app.get(
                prefix + suffix,
                name=route_name,
                responses=describe_errors(404),
                openapi_extra=openapi_extra,
                **options,
            )(endpoint)
        app.post(
            f"{prefix}/infer",
            name="infer",
            response_model=InferenceResponse,
            responses=describe_errors(404, *UPLOAD_ERROR_CODES)
            | {200: {"content": {"application/octet-stream": {}}}},
            openapi_extra={**openapi_extra, "requestBody": _REQUEST_BODY},
            **options,
        )(run_inference)


async def _predict_files(
    service: InferenceService, request: Request, model: ServedModel, files: list[bytes]
) -> list[str]:
    """Return a JSON list of predictions for each file, with its tensor index as `path`."""
    uploads = [Upload(str(index), file) for index, file in enumerate(files)]
    results, error = await service.predict_uploads(request, model, uploads)
    if error:
        raise error
    return [
        to_json([prediction.as_dict() for prediction in predictions]).decode()
        for predictions in results
    ]


def _describe_model(model: ServedModel, name: str, request: Request) -> ModelMetadata:
    if (version := request.path_params.get("version", model.version)) != model.version:
        raise HTTPException(404, f"no such version {version!r}: expected {model.version!r}")
    card = model.task.card
    if name == TENSOR_MODEL:
        platform = "onnx_onnxv1"
        inputs = [TensorMetadata(name=INPUT, datatype="UINT8", shape=[-1, *card.shape])]
        outputs = [
            TensorMetadata(name=PROBABILITIES, datatype="FP32", shape=[-1, len(card.labels)]),
            TensorMetadata(name=SIMILARITY, datatype="FP32", shape=[-1]),
        ]
    elif name == IMAGE_MODEL:
        platform = "facecli_photos"
        inputs = [TensorMetadata(name=IMAGE_MODEL, datatype="BYTES", shape=[-1])]
        outputs = [TensorMetadata(name=PREDICTIONS_OUTPUT, datatype="BYTES", shape=[-1])]
    else:
        raise HTTPException(
            404, f"no such model {name!r}: expected {TENSOR_MODEL!r} or {IMAGE_MODEL!r}"
        )
    return ModelMetadata(
        name=name, versions=[model.version], platform=platform, inputs=inputs, outputs=outputs
    )
