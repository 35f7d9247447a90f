"""The JSON messages of the Open Inference Protocol."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt


class _StrictModel(BaseModel, strict=True):
    pass


class InputParameters(_StrictModel):
    binary_data_size: NonNegativeInt | None = None


class InputTensor(_StrictModel):
    name: str
    shape: list[NonNegativeInt] = Field(max_length=4)
    datatype: str
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


# Unknown parameters are rejected, because extensions such as `classification` change the output.
class OutputParameters(_StrictModel, extra="forbid"):
    binary_data: bool | None = None


class RequestedOutput(_StrictModel):
    name: str
    parameters: OutputParameters = OutputParameters()


class RequestParameters(_StrictModel):
    binary_data_output: bool = False


class InferenceRequest(_StrictModel):
    id: str | None = None
    parameters: RequestParameters = RequestParameters()
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] = Field([], max_length=2)


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class OutputTensor(TensorMetadata):
    parameters: dict[str, int] | None = None
    data: list[float] | list[str] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]
