"""Logging to one MLflow run."""

import logging
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow
import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.paired_tests import SplitScore
from pipeline.tracking.run_metadata import flatten_mapping, format_param, get_dvc_experiment
from serving.common.files import compute_file_sha256
from serving.common.project import Project
from serving.registry.runs import MODEL_HASH, MODEL_ID, SELECTED_BY
from serving.registry.store import StoreError, paginate_results, translate_store_errors
from serving.registry.versions import EPOCH_METRIC_PREFIX, copy_run_data_to_model
from serving.runtime.model_card import DETECTOR_FILE

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

logger = logging.getLogger(__name__)

CORRECTNESS_FILE = "validation_answers.txt"
JACKKNIFE_FILE = "validation_jackknife.json"

_FLUSH_INTERVAL_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 300
# MLflow rejects these in a logged model's name. A DVC experiment's name may contain them.
_INVALID_MODEL_NAME_CHARACTERS = re.compile(r"""[/:.%"']""")


class Run:
    """With `is_training`, calls that the store fails are queued for retry and do not raise."""

    def __init__(
        self,
        project: Project,
        client: mlflow.MlflowClient,
        run_id: str,
        *,
        is_training: bool,
        accepts_images: bool,
    ) -> None:
        self.id = run_id
        self.status = "FINISHED"  # the status that `finish_run` records
        self.accepts_images = accepts_images  # whether dataset images may be sent to the store
        self._project = project
        self._client = client
        self._is_training = is_training
        self._metrics: list[mlflow.entities.Metric] = []
        self._pending_calls: list[Callable[[], object]] = []
        self._flushed_at = time.monotonic()
        self._failed_at: float | None = None

    def log_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """Buffer an epoch's metrics, because an epoch can be shorter than a call to MLflow."""
        self._buffer_metrics(
            {EPOCH_METRIC_PREFIX + key: value for key, value in metrics.items()}, epoch
        )
        if time.monotonic() - self._flushed_at > _FLUSH_INTERVAL_SECONDS:
            self._flush_metrics()

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        items = flatten_mapping(metrics).items()
        self._buffer_metrics(
            {key: value for key, value in items if isinstance(value, int | float)}, 0
        )
        self._flush_metrics()

    def log_params(self, values: Mapping[str, Any]) -> None:
        params = [mlflow.entities.Param(key, format_param(value)) for key, value in values.items()]
        self._submit_call(self._client.log_batch, params=params)

    def log_dataset(self, name: str, data_hash: str) -> None:
        """Fill the Dataset column of MLflow's default run table."""
        dataset = mlflow.entities.Dataset(name, data_hash[:8], "local", '{"uri": "data"}')
        self._submit_call(self._client.log_inputs, [mlflow.entities.DatasetInput(dataset)])

    def log_validation_score(self, score: SplitScore) -> None:
        """Log the inputs of `compare`'s paired test."""
        self.log_text(encode_correctness(score.is_correct), CORRECTNESS_FILE)
        if score.jackknife:
            self.log_text(score.jackknife.model_dump_json(), JACKKNIFE_FILE)

    def log_figure(self, figure: Figure, name: str) -> None:
        self._submit_call(self._client.log_figure, figure, f"figures/{name}.png")

    def log_image(self, image: Image, name: str) -> None:
        if self.accepts_images:
            self._submit_call(self._client.log_image, image, f"figures/{name}.png")

    def log_text(self, text: str, name: str) -> None:
        self._submit_call(self._client.log_text, text, name)

    def set_tag(self, key: str, value: str) -> None:
        self._submit_call(self._client.set_tag, key, value)

    tag = set_tag

    def mark_selected(self) -> None:
        """Tag the run as selected, also by a DVC experiment that did not retrain it."""
        self.set_tag("selected", "true")
        if model_id := self._get_tags().get(MODEL_ID):  # The run has gained its test metrics.
            copy_run_data_to_model(self._client, self.id, model_id)
        if name := get_dvc_experiment():
            with self._project.lock("runs"):
                # `dvc exp run --force` reuses the name of an earlier experiment.
                info = self._client.get_run(self.id).info
                query = f"tags.{SELECTED_BY} != ''"
                for other_run in paginate_results(
                    self._client.search_runs, [info.experiment_id], query
                ):
                    if name in (names := other_run.data.tags[SELECTED_BY].split()):
                        names.remove(name)
                        self._client.set_tag(other_run.info.run_id, SELECTED_BY, " ".join(names))
                previous_names = self._get_tags().get(SELECTED_BY, "").split()
                self.set_tag(SELECTED_BY, " ".join([name, *previous_names]))

    def find_model_id(self, model_file: Path) -> str | None:
        """Return the id of the run's logged model if its SHA-256 matches `model_file`."""
        tags = self._get_tags()
        return tags[MODEL_ID] if tags.get(MODEL_HASH) == compute_file_sha256(model_file) else None

    model_id = find_model_id

    def log_model(self, model_file: Path, detector: Path | None) -> str:
        """Log `model_file` under a new id, which a later export cannot overwrite."""
        import onnx

        info = self._client.get_run(self.id).info
        name = _INVALID_MODEL_NAME_CHARACTERS.sub("_", info.run_name)
        logged_model = self._client.create_logged_model(info.experiment_id, name, self.id)
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = Path(temporary_directory, "model")
            mlflow.onnx.save_model(
                onnx.load(model_file),
                str(model_directory),
                pip_requirements=["onnx", "onnxruntime"],  # Inferring them takes seconds.
                save_as_external_data=False,
                onnx_execution_providers=["CUDAExecutionProvider", "CPUExecutionProvider"],
            )
            if detector:
                shutil.copyfile(detector, model_directory / DETECTOR_FILE)
            self._client.log_model_artifacts(logged_model.model_id, str(model_directory))
        self._client.finalize_logged_model(logged_model.model_id, "READY")
        self._client.log_outputs(
            self.id, [mlflow.entities.LoggedModelOutput(logged_model.model_id, 0)]
        )
        copy_run_data_to_model(self._client, self.id, logged_model.model_id)
        self.set_tag(MODEL_ID, logged_model.model_id)
        self.set_tag(MODEL_HASH, compute_file_sha256(model_file))
        return str(logged_model.model_id)

    def mark_failed(self, reason: str) -> None:
        self.status = "FAILED"
        self.set_tag("error", reason[:1000])

    def finish_run(self) -> bool:
        """Terminate the run, and return whether the store accepted every pending call."""
        self._flush_metrics()
        self._pending_calls.append(partial(self._client.set_terminated, self.id, self.status))
        self._flush_calls()
        return not self._pending_calls

    def _get_tags(self) -> dict[str, str]:
        return dict(self._client.get_run(self.id).data.tags)

    def _buffer_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        now = int(1000 * time.time())
        self._metrics += [
            mlflow.entities.Metric(key, float(value), now, step) for key, value in metrics.items()
        ]

    def _flush_metrics(self) -> None:
        # The client splits a batch to fit the server's limits.
        self._submit_call(self._client.log_batch, self._metrics)
        self._metrics, self._flushed_at = [], time.monotonic()

    def _submit_call(self, call: Callable[..., object], *arguments: Any, **options: Any) -> None:
        self._pending_calls.append(partial(call, self.id, *arguments, **options))
        if self._failed_at is None or time.monotonic() - self._failed_at > _RETRY_INTERVAL_SECONDS:
            self._flush_calls()

    def _flush_calls(self) -> None:
        try:
            with translate_store_errors():
                while self._pending_calls:
                    self._pending_calls[0]()
                    del self._pending_calls[0]
        except StoreError as error:
            if not self._is_training:
                raise
            if self._failed_at is None and self.status == "FINISHED":
                logger.warning("Training continues, and will be logged later: %s.", error.reason)
            self._failed_at = time.monotonic()
        else:
            self._failed_at = None


def encode_correctness(is_correct: NDArray[np.bool_]) -> str:
    return "".join("01"[int(bit)] for bit in is_correct)


def decode_correctness(text: str) -> NDArray[np.bool_]:
    return np.array([digit == "1" for digit in text], bool)
