"""Resolution of a model reference to a local file. MLflow is imported only for `models:/` URIs."""

import os
from pathlib import Path

from serving.common.project import MODEL_FILE, Project
from serving.errors import UserError, require_extra


def locate_model(model: str | Path | None, project: Project) -> Path:
    """Return the file for a path, a directory, a registry URI, or None for the project's model."""
    if isinstance(model, str) and model.startswith("models:/"):
        with require_extra("registry"):
            from serving.registry.download import download_model
        return download_model(model, project)
    if model is None:
        path = Path(os.path.relpath(project.root / MODEL_FILE))
        hint = "run `dvc repro` or `dvc pull` in a project, or pass --model FILE"
    else:
        path = Path(model)
        path = path / MODEL_FILE.name if path.is_dir() else path
        hint = "expected an exported .onnx file or a models:/NAME@champion URI"
    if not path.is_file():
        raise UserError(f"{path}: no such model: {hint}")
    return path
