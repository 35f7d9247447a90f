"""A run of `dvc repro` whose output the page can show."""

import subprocess
from collections import deque
from contextlib import suppress

import psutil

from pipeline.repository import DVC_COMMAND, build_environment, commit_results
from serving.common.project import Project
from serving.errors import UserError

_MAX_LOG_LINES = 200


class Trainer:
    def __init__(self, project: Project) -> None:
        self.log_lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self._project = project
        self._process: subprocess.Popen[str] | None = None

    def train_model(self) -> None:
        self.log_lines.clear()
        with subprocess.Popen(
            [*DVC_COMMAND, "repro"],
            cwd=self._project.root,
            env=build_environment() | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as self._process:
            for line in self._process.stdout or ():
                if line.strip():
                    self.log_lines.append(line.rstrip())
        if status := self._process.returncode:
            reasons = [line for line in self.log_lines if line.startswith("error: ")]
            reason = reasons[-1].removeprefix("error: ") if reasons else "see the log"
            raise UserError(f"`dvc repro` exited with status {status}: {reason}")
        commit_results(self._project.root, "Retrain after a review")

    def stop_training(self) -> None:
        """Terminate the stage too, which DVC would leave running."""
        if self._process and self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self._process.pid)
                for process in (parent, *parent.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        process.terminate()
