"""The tags and parameters that record a run's commit, data and configuration."""

import json
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from pipeline.artifacts.dataset import Dataset
from pipeline.params.candidate import Candidate
from pipeline.params.layers import Layer
from pipeline.params.schema import Params
from serving.common.files import compute_cache_key
from serving.registry.runs import CANDIDATE, COMMIT, DATA_HASH, DVC_EXPERIMENT, VALIDATION_SET


def get_dvc_experiment() -> str | None:
    """Return the current experiment's name. DVC sets one in the workspace, --temp and --queue."""
    return os.environ.get("DVC_EXP_NAME")


def is_experiment() -> bool:
    """Return whether `dvc exp run`, and not `dvc repro`, started this stage."""
    return get_dvc_experiment() is not None


def get_git_commit() -> str | None:
    return os.environ.get("DVC_EXP_BASELINE_REV") or _run_git("rev-parse", "HEAD")


def build_run_tags(
    params: Params, name: str, dataset: Dataset, commit: str | None
) -> dict[str, str]:
    validation_samples = [
        (entry.sha256, entry.label, *entry.ignored_labels)
        for entry in dataset.get_entries("validation")
    ]
    tags = {
        CANDIDATE: name,
        "recipe": params.recipe,
        DATA_HASH: dataset.summary.data_hash,
        VALIDATION_SET: compute_cache_key(validation_samples),
        DVC_EXPERIMENT: get_dvc_experiment(),
        COMMIT: commit,
        # MLflow's UI shows the commit only if the run has a source.
        "mlflow.source.name": "dvc.yaml",
        "mlflow.source.type": "LOCAL",
        "mlflow.user": _run_git("config", "user.name"),
    }
    return {key: value for key, value in tags.items() if value}


def build_run_params(params: Params, candidate: Candidate) -> dict[str, Any]:
    """Return dotted params.yaml keys without `models.NAME.`, so that candidates share columns."""
    sections = {"preprocess", "faces"} if params.faces.enabled else {"preprocess"}
    values = candidate.model_dump(mode="json") | params.model_dump(mode="json", include=sections)
    return flatten_mapping(
        values | {"layers": ", ".join(map(_format_layer, candidate.layers)) or "none"}
    )


def format_param(value: Any) -> str:
    """Format `value` as in params.yaml: null and true, not None and True."""
    return value if isinstance(value, str) else json.dumps(value, default=dict, ensure_ascii=False)


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested keys with dots, as DVC does."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat |= (
            flatten_mapping(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
        )
    return flat


def _format_layer(layer: Layer) -> str:
    settings = layer.model_dump(exclude_defaults=True).items()
    return " ".join(key if value is True else f"{key}={value}" for key, value in settings)


def _run_git(*arguments: str) -> str | None:
    result = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace")
    return result.stdout.strip() if result.returncode == 0 else None
