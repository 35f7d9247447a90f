"""One model version as the routes use it, in whichever process serves them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from serving.common.vectors import Vectors
from serving.engine.classification import ClassificationTask, Outcome
from serving.engine.inputs import ImageInput, Runner
from serving.http.drift_monitor import DriftMonitor
from serving.media.decoding import Pixels


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A request holds one instance, so no response mixes two versions."""

    version: str
    task: ClassificationTask
    runner: Runner
    drift_monitor: DriftMonitor | None

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Model-Version": self.version}

    def classify_batch(self, images: Sequence[ImageInput]) -> list[Outcome]:
        outcomes = self.task.classify(self.runner, images)
        if self.drift_monitor:
            self.drift_monitor.record(outcomes, self.task.rule)
        return outcomes

    def score_batch(self, tensors: Sequence[Pixels]) -> list[tuple[Vectors, Vectors]]:
        """Return the probabilities and the similarity of each tensor."""
        return list(zip(*self.task.score(self.runner, tensors), strict=True))


class ModelStatus(NamedTuple):
    device: str
    precision: str
    is_watching: bool
    update_error: str | None  # why the source's revision is not the served one
    metrics_text: bytes  # the model's metrics, in the Prometheus text format


class ModelProvider(Protocol):
    current_model: ServedModel

    def get_status(self) -> ModelStatus: ...
