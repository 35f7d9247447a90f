"""One module per stage of dvc.yaml. Slow libraries load after params.yaml is validated."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from pipeline.params.loading import load_params
from pipeline.paths import PARAMS
from pipeline.tracking.stage_dependencies import update_weight_dependencies
from serving.common.project import STAGES_FILE
from serving.errors import UserError

_SINGLE_STAGES = ("demo", "preprocess", "select", "report")
_CANDIDATE_STAGES = ("train", "export")


def run_stage(name: str, candidate: str | None = None) -> None:
    if name not in _SINGLE_STAGES + _CANDIDATE_STAGES:
        raise UserError(
            f"{name}: no such stage: expected {', '.join(_SINGLE_STAGES + _CANDIDATE_STAGES)}"
        )
    params = load_params()
    if name in _CANDIDATE_STAGES and candidate not in params.models:
        raise UserError(f"{PARAMS}: models has no {candidate}: expected {', '.join(params.models)}")
    if "DVC_STAGE" in os.environ and name in ("preprocess", "train"):
        update_weight_dependencies(STAGES_FILE, params)
    arguments = [candidate] if name in _CANDIDATE_STAGES else []
    import_module(f"{__name__}.{name}").main(params, *arguments)


@contextmanager
def add_error_context(candidate: str) -> Iterator[None]:
    """Prefix a `UserError` with the key of `candidate` in params.yaml."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{PARAMS}: models.{candidate}: {error}") from error
