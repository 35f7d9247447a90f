"""The train stage's outputs for one candidate: a record, and the weight files next to it."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from pipeline.params.backbones import STORED_RECORD_CONTEXT
from pipeline.params.candidate import Candidate
from serving.errors import UserError

RECORD_FILE = "record.json"
BACKBONE_WEIGHTS_FILE = "body.npz"
HEAD_WEIGHTS_FILE = "head.npz"


class StageRecord(BaseModel):
    """A stage's results, stored as record.json in its output directory."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / RECORD_FILE
        if not path.is_file():
            raise UserError(f"{path} does not exist: run `dvc repro` or `dvc pull`")
        return cls.model_validate_json(path.read_bytes(), context=STORED_RECORD_CONTEXT)

    def write(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / RECORD_FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")


class TrainingRecord(StageRecord):
    """The field names are the stored JSON keys."""

    name: str
    candidate: Candidate
    run_id: str
    git_commit: str | None
    passed_over: str | None = None  # why screening skipped the candidate, which then has no weights
    body_id: str | None = None  # the feature extractor's id, if the backbone is frozen
    is_transferred: bool = False  # whether the backbone is a model that facecli trained
    input_shape: tuple[int, int, int] = (0, 0, 0)
    embedding_width: int = 0
    history: list[dict[str, float]] = []
    steps: int = 0
    kept_epoch: int | None = None
    layer_table: str = ""
    seconds: float = 0
    cpu_seconds: float = 0  # summed over all cores
