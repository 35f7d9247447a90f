"""Import of backbones trained in other projects, so that the new project versions them."""

import shutil
from pathlib import Path

from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, RECORD_FILE
from pipeline.models.transfer import PRETRAINED, find_trained_directory, read_source_record
from pipeline.params.schema import Params


def relocate_backbones(params: Params) -> tuple[Params, dict[Path, Path]]:
    """Return params that refer to in-project copies, and each copy's source directory."""
    models, sources = dict(params.models), {}
    for name, candidate in params.models.items():
        if source_directory := find_trained_directory(candidate.backbone):
            record = read_source_record(source_directory)
            relative_path = PRETRAINED / f"{record.name}-{record.run_id[:8]}"
            sources[relative_path] = source_directory
            models[name] = candidate.model_copy(update={"backbone": relative_path.as_posix()})
    return params.model_copy(update={"models": models}), sources


def copy_backbones(sources: dict[Path, Path], project_directory: Path) -> None:
    for relative_path, source_directory in sources.items():
        (project_directory / relative_path).mkdir(parents=True)
        for name in (RECORD_FILE, BACKBONE_WEIGHTS_FILE):
            shutil.copyfile(source_directory / name, project_directory / relative_path / name)
