"""Parsing of v2 inference requests, and serialization of their responses."""

import base64
import math
import struct
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from serving.common.vectors import Vectors
from serving.http.v2.messages import (
    InferenceRequest,
    InferenceResponse,
    InputTensor,
    ModelMetadata,
    OutputTensor,
    RequestParameters,
    TensorMetadata,
)
from serving.limits import MAX_IMAGES_PER_REQUEST, MAX_JSON_BYTES
from serving.media.decoding import Pixels

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_ELEMENT_LENGTH = struct.Struct("<I")


def parse_request(
    body: bytes, json_length_header: str | None, model: ModelMetadata
) -> tuple[InferenceRequest, Pixels | list[bytes]]:
    """Validate the request against `model`. Return it with its input: pixels or encoded images."""
    json_length = len(body)
    if json_length_header is not None:
        json_length = _parse_json_length(json_length_header, len(body))
        if json_length == 0:
            return _parse_raw_request(body, model.inputs[0])
    if json_length > MAX_JSON_BYTES:
        raise HTTPException(
            413,
            f"JSON of {json_length:,} bytes exceeds the limit of {MAX_JSON_BYTES >> 20} MiB: "
            "send tensors as binary data",
        )
    try:
        request = InferenceRequest.model_validate_json(body[:json_length])
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
        location = ".".join(map(str, detail["loc"])) or "request body"
        raise HTTPException(400, f"{location}: {detail['msg']}") from None
    output_names = [output.name for output in model.outputs]
    for output in request.outputs:
        if output.name not in output_names:
            raise HTTPException(
                400, f"unknown output {output.name!r}: expected {', '.join(output_names)}"
            )

    tensor, binary = request.inputs[0], memoryview(body)[json_length:]
    _check_input(tensor, model.inputs[0])
    size = tensor.parameters.binary_data_size
    if (size is None) == (tensor.data is None):
        raise HTTPException(
            400, f"input {tensor.name!r} requires either data or binary_data_size, but not both"
        )
    if (size or 0) != len(binary):
        raise HTTPException(
            400, f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON"
        )
    parse_data = _parse_files if tensor.datatype == "BYTES" else _parse_pixels
    content = parse_data(tensor, binary)
    tensor.data = None  # It is much larger than `content`, so free it before queueing.
    return request, content


def build_response(
    request: InferenceRequest, model: ModelMetadata, results: Mapping[str, Vectors | list[str]]
) -> Response:
    is_binary_by_name = {output.name: output.parameters.binary_data for output in request.outputs}
    outputs, blobs = [], []
    for name, is_binary in (is_binary_by_name or dict.fromkeys(results)).items():
        values = results[name]
        if isinstance(values, list):
            output = OutputTensor(name=name, datatype="BYTES", shape=[len(values)])
        else:
            output = OutputTensor(name=name, datatype="FP32", shape=list(values.shape))
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            blobs.append(_serialize_values(values))
            output.parameters = {"binary_data_size": len(blobs[-1])}
        else:
            output.data = values if isinstance(values, list) else values.ravel().tolist()
        outputs.append(output)
    response = InferenceResponse(
        model_name=model.name, model_version=model.versions[0], id=request.id, outputs=outputs
    )
    json_bytes = response.model_dump_json(exclude_none=True).encode()
    if not blobs:
        return Response(json_bytes, media_type="application/json")
    headers = {JSON_LENGTH_HEADER: str(len(json_bytes))}
    return Response(b"".join([json_bytes, *blobs]), 200, headers, "application/octet-stream")


def _parse_json_length(header: str, body_length: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_length):
        raise HTTPException(
            400,
            f"{JSON_LENGTH_HEADER} must be an integer from 0 to {body_length}, got {header[:20]!r}",
        )
    return int(header)


def _parse_raw_request(
    body: bytes, expected: TensorMetadata
) -> tuple[InferenceRequest, Pixels | list[bytes]]:
    """Parse a raw binary request, which implies a batch size of 1 and binary outputs."""
    shape = [1, *expected.shape[1:]]
    tensor = InputTensor(name=expected.name, datatype=expected.datatype, shape=shape)
    request = InferenceRequest(
        inputs=[tensor], parameters=RequestParameters(binary_data_output=True)
    )
    return request, [body] if tensor.datatype == "BYTES" else _parse_pixels(
        tensor, memoryview(body)
    )


def _check_input(tensor: InputTensor, expected: TensorMetadata) -> None:
    actual = (tensor.name, tensor.datatype, tensor.shape[1:])
    if not tensor.shape or actual != (expected.name, expected.datatype, expected.shape[1:]):
        raise HTTPException(
            400,
            f"expected input {expected.name!r}, {expected.datatype} {expected.shape}, "
            f"got {tensor.name!r}, {tensor.datatype} {tensor.shape}",
        )
    if not 1 <= tensor.shape[0] <= MAX_IMAGES_PER_REQUEST:
        raise HTTPException(
            400, f"batch size must be from 1 to {MAX_IMAGES_PER_REQUEST}, got {tensor.shape[0]}"
        )


def _parse_pixels(tensor: InputTensor, binary: memoryview) -> Pixels:
    if tensor.data is not None:
        try:
            binary = memoryview(bytes(_flatten_values(tensor.data)))
        except (TypeError, ValueError) as error:
            raise HTTPException(
                400, f"UINT8 data must be integers from 0 to 255: {error}"
            ) from None
    if len(binary) != (value_count := math.prod(tensor.shape)):
        raise HTTPException(
            400,
            f"shape {tensor.shape} requires {value_count} values, got {len(binary)} values",
        )
    return np.frombuffer(binary, np.uint8).reshape(tensor.shape)


def _flatten_values(values: list[Any]) -> list[Any]:
    """Flatten `values`, which the protocol allows to be flat or nested like the shape."""
    while values and all(isinstance(value, list) for value in values):
        values = list(chain.from_iterable(values))
    return values


def _parse_files(tensor: InputTensor, binary: memoryview) -> list[bytes]:
    if tensor.data is not None:
        if len(tensor.data) != tensor.shape[0]:
            raise HTTPException(
                400,
                f"{len(tensor.data)} BYTES elements do not match shape {tensor.shape}",
            )
        try:
            return [base64.b64decode(text, validate=True) for text in tensor.data]
        except (TypeError, ValueError) as error:
            raise HTTPException(
                400, f"BYTES elements in JSON must be base64 strings: {error}"
            ) from None
    mismatch_message = f"BYTES data of {len(binary)} bytes does not match shape {tensor.shape}"
    files, end = [], 0
    for _ in range(tensor.shape[0]):
        start = end + _ELEMENT_LENGTH.size
        if start > len(binary):
            raise HTTPException(400, mismatch_message)
        end = start + _ELEMENT_LENGTH.unpack_from(binary, end)[0]
        files.append(bytes(binary[start:end]))
    if end != len(binary):
        raise HTTPException(400, mismatch_message)
    return files


def _serialize_values(values: Vectors | list[str]) -> bytes:
    if isinstance(values, list):
        return b"".join(_ELEMENT_LENGTH.pack(len(text)) + text for text in map(str.encode, values))
    return values.astype("<f4").tobytes()
