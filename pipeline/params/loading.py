"""Loading and validation of params.yaml, with single-line error messages."""

import reprlib
from contextlib import chdir
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline.params.schema import Params
from pipeline.paths import PARAMS
from serving.common.project import Project
from serving.common.yaml_files import read_yaml
from serving.errors import UserError


def load_params(path: Path = PARAMS) -> Params:
    if not path.is_file():
        raise UserError(
            f"{path}: file not found: run this in a project, or create one with `facecli init`"
        )
    return validate_params(read_yaml(path), str(path))


def load_project_params(project: Project) -> Params:
    with chdir(project.root):  # Paths in params.yaml are relative to the project.
        return load_params()


def validate_params(content: dict[str, Any], origin: str) -> Params:
    try:
        return Params.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{origin}: {_format_validation_error(error.errors()[0])}") from error


def _format_validation_error(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"] if not str(part).startswith(("<", "[")))
    if error["type"] == "unknown_key":
        return f"{key}.{error['msg']}".removeprefix(".")
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
    if error["type"] == "missing":
        return f"{key}: required key is missing"
    # Truncated, because YAML aliases can expand a short file exponentially.
    received = reprlib.repr(error["input"])
    if error["type"] in ("model_type", "dict_type"):
        return f"{key}: expected indented `key: value` lines, got {received}"
    if error["type"] in ("tuple_type", "list_type"):
        return f"{key}: expected a list in brackets, such as [a, b], got {received}"
    message = error["msg"].removeprefix("Input ")
    return f"{key}: {message[0].lower()}{message[1:]}, got {received}"
