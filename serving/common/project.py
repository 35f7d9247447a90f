"""The directory layout of a facecli project."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

ARTIFACTS = "mlruns"  # MLflow's artifacts, beside its database
MODEL_FILE = Path("models/model.onnx")
PARAMS_FILE = Path("params.yaml")
STAGES_FILE = Path("dvc.yaml")
STATE_DIRECTORY = ".facecli"


@dataclass(frozen=True)
class Project:
    """Library code receives a `Project`; only entry points call `find`."""

    root: Path

    @classmethod
    def find(cls) -> Self:
        """Return the nearest ancestor with a dvc.yaml, or else the working directory.

        Queued DVC experiments run in a temporary copy. DVC_ROOT then names the real project, which
        holds the runs and caches.
        """
        if "DVC_ROOT" in os.environ:
            return cls(Path(os.environ["DVC_ROOT"]))
        cwd = Path.cwd()
        candidates = (path for path in (cwd, *cwd.parents) if (path / STAGES_FILE).is_file())
        return cls(next(candidates, cwd))

    @property
    def is_initialized(self) -> bool:
        return (self.root / STAGES_FILE).is_file()

    @property
    def params_path(self) -> Path:
        return self.root / PARAMS_FILE

    def get_state_directory(self, name: str) -> Path:
        """Return `.facecli/<name>`, creating it. Its contents are safe to delete."""
        directory = self.root / STATE_DIRECTORY / name
        directory.mkdir(parents=True, exist_ok=True)
        # Caches can hold face embeddings, and the root may lack the project's .gitignore.
        (directory.parent / ".gitignore").write_text("*\n")
        return directory

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Return the project-wide, inter-process lock called `name`."""
        from filelock import FileLock  # Its import is a twentieth of a short command.

        return FileLock(self.get_state_directory("locks") / f"{name}.lock")
