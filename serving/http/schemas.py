"""The response schemas of the OpenAPI document."""

from dataclasses import fields
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, Field, create_model

from serving.common.predictions import LabelScore, Prediction
from serving.runtime.model_card import ModelCard


def _create_prediction_schema() -> type[BaseModel]:
    """Derive the schema of `Prediction.as_dict()`, in which every field is required."""
    score_schema = create_model(
        LabelScore.__name__, __doc__=LabelScore.__doc__, **get_type_hints(LabelScore)
    )
    field_types = get_type_hints(Prediction) | {"top": list[score_schema]}
    definitions: dict[str, Any] = {
        field.name: (field_types[field.name], Field(description=field.doc))
        for field in fields(Prediction)
    }
    return create_model(
        Prediction.__name__,
        __doc__=Prediction.__doc__,
        __config__={"extra": "forbid"},
        **definitions,
    )


_PredictionSchema = _create_prediction_schema()


class ImagePreview(BaseModel):
    """An image as the server decoded it: upright, in sRGB, and possibly downscaled."""

    data_url: str = Field(description="A JPEG as a data: URL.")
    full_size: tuple[int, int] = Field(description="The width and height that boxes refer to.")


class PredictResponse(BaseModel):
    predictions: list[_PredictionSchema]  # type: ignore[valid-type]
    previews: list[ImagePreview | None] = Field(
        [], description="Only with preview=true: one per file, null if it is unreadable."
    )


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"


class ModelInformation(BaseModel):
    version: str = Field(description="The registry version, or a prefix of the file's SHA-256.")
    device: str
    precision: str
    follows: bool = Field(description="Whether the model source is watched for updates.")
    update_problem: str | None = Field(description="The error of the last failed model update.")
    card: ModelCard


class ErrorResponse(BaseModel):
    error: str


_ERROR_DESCRIPTIONS = {
    400: "The request or its image is invalid, or its Host header is not allowed.",
    401: "The API key is missing or invalid.",
    403: "The request is a cross-site POST.",
    404: "The model or version does not exist.",
    408: "The request body timed out.",
    413: "The body or the image exceeds a size limit.",
    415: "The body has an unsupported Content-Encoding.",
    503: "The server is overloaded. Retry-After gives the delay in seconds.",
}
UPLOAD_ERROR_CODES = (403, 408, 413, 415, 503)


def describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return FastAPI's `responses` argument for `status_codes`."""
    return {
        code: {"model": ErrorResponse, "description": _ERROR_DESCRIPTIONS[code]}
        for code in status_codes
    }
