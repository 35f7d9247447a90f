"""Transfer learning: a model that facecli trained, as the backbone of another."""

from pathlib import Path

from pydantic import ValidationError

from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, RECORD_FILE, TrainingRecord
from pipeline.params.backbones import BACKBONES, EMBEDDER
from pipeline.paths import METRICS, PARAMS, TRAINED
from serving.common.project import STAGES_FILE
from serving.common.yaml_files import read_yaml
from serving.errors import UserError

# The directory for a project's copies of other projects' weights.
PRETRAINED = Path("pretrained")


def find_trained_directory(backbone: str | None) -> Path | None:
    """Return the train stage's output directory, if `backbone` is one or is a trained project."""
    if backbone is None or backbone in (*BACKBONES, EMBEDDER):
        return None
    directory = Path(backbone).expanduser()
    if (directory / RECORD_FILE).is_file():
        return directory
    if not (directory / PARAMS).is_file():
        return None
    model_name = (
        read_yaml(directory / METRICS).get("model") if (directory / METRICS).is_file() else None
    )
    if not (directory / TRAINED / str(model_name) / RECORD_FILE).is_file():
        raise UserError(
            f"backbone {backbone}: the project has no trained model: "
            "run `dvc repro` or `dvc pull` in it"
        )
    return directory / TRAINED / str(model_name)


def read_source_record(directory: Path) -> TrainingRecord:
    """Read the training record in `directory`, and validate that its model can be a backbone."""
    try:
        record = TrainingRecord.read(directory)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"{directory / RECORD_FILE}: invalid training record: {reason}") from error
    if record.candidate.caches_features:
        raise UserError(
            f"backbone {directory}: only its head was trained, so it has no backbone weights: "
            f"use backbone: {record.candidate.backbone}"
        )
    if record.is_transferred:
        raise UserError(
            f"backbone {directory}: it was itself transferred from another trained model: "
            f"use that model, {record.candidate.backbone}"
        )
    if not (directory / BACKBONE_WEIGHTS_FILE).is_file():
        raise UserError(
            f"{directory / BACKBONE_WEIGHTS_FILE} does not exist: run `dvc pull` or `dvc checkout`"
        )
    return record


def require_dependency(directory: Path) -> None:
    """Require `directory` in the train stage's deps, so that DVC detects changed weights."""
    dependencies = read_yaml(STAGES_FILE)["stages"]["train"]["do"]["deps"]
    if not any(directory.resolve().is_relative_to(Path(path).resolve()) for path in dependencies):
        raise UserError(
            f"backbone: {directory} is not a dependency of the train stage: copy it into "
            f"{PRETRAINED}/, set backbone to the copy, and add {PRETRAINED} to the stage's deps "
            f"in {STAGES_FILE}"
        )
