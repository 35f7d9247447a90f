"""The served model, and its replacement without downtime."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import generate_latest

from serving.errors import UserError, format_error
from serving.http import metrics
from serving.http.drift_monitor import DriftMonitor
from serving.http.logs import log_event
from serving.http.model_sources import ModelSource
from serving.http.served_model import ModelStatus, ServedModel
from serving.media.synthetic import generate_synthetic_images
from serving.predictor import Predictor
from serving.runtime.model_reference import parse_training_reference
from serving.runtime.providers import DeviceName, select_device

_TEST_IMAGE_COUNT = 2


class ModelManager:
    """Holds `current_model`, and replaces it only with a model that passes warm-up."""

    def __init__(self, source: ModelSource, device: DeviceName, **predictor_options: Any) -> None:
        self.is_watching = source.is_watched
        self.update_error: str | None = None  # why the source's revision is not the served one
        self._source = source
        self._predictor_options = predictor_options
        # Resolved once, so that `auto` cannot fall back from CUDA to the CPU on a reload.
        self._device = select_device(device)
        self._current_revision = self._attempted_revision = source.get_revision()
        self._activate_model(self._load_model(*source.fetch_model(self._current_revision)))

    def watch_source(self, poll_interval_seconds: float, stop_event: threading.Event) -> None:
        while not stop_event.wait(poll_interval_seconds):
            self.reload_model()

    def reload_model(self) -> None:
        """Load the source's revision if it is new. On any error, keep the current model."""
        try:
            revision = self._source.get_revision()
            if revision == self._current_revision:
                self._attempted_revision, self.update_error = revision, None
            if revision == self._attempted_revision:
                return
            path, version = self._source.fetch_model(revision)
        except Exception as error:  # The source is unavailable, and the next poll retries.
            self._record_failure("unreachable", str(error))
            return
        self._attempted_revision = revision
        try:
            loaded = self._load_model(path, version)
            if self._source.has_changed(revision):  # `version` may describe a different file.
                return
        except Exception as error:
            self._record_failure("refused", f"version {version}: {error}")
            return
        self._current_revision, self.update_error = revision, None
        self._activate_model(loaded)
        metrics.MODEL_UPDATES.labels("loaded").inc()
        log_event("model_loaded", version=version, device=self.predictor.engine.description)

    def get_status(self) -> ModelStatus:
        engine, run_id = self.predictor.engine, self.predictor.card.run_id
        state = {"device": engine.device.name, "precision": engine.precision}
        metrics.MODEL_INFO.info({"version": self.current_model.version, "run_id": run_id, **state})
        return ModelStatus(
            is_watching=self.is_watching,
            update_error=self.update_error,
            metrics_text=generate_latest(metrics.MODEL_REGISTRY),
            **state,
        )

    def _load_model(self, path: Path, version: str) -> tuple[Predictor, ServedModel]:
        content = path.read_bytes()
        reference = parse_training_reference(content, path)
        monitor = DriftMonitor(reference.drift) if reference and reference.drift else None
        predictor = Predictor(
            path,
            self._device,
            content=content,
            with_embeddings=bool(monitor),
            **self._predictor_options,
        )
        _warm_up_model(predictor)
        return predictor, ServedModel(version, predictor.task, predictor.engine, monitor)

    def _activate_model(self, loaded: tuple[Predictor, ServedModel]) -> None:
        self.predictor, self.current_model = loaded

    def _record_failure(self, outcome: str, message: str) -> None:
        """Count the failure, and log it unless it repeats the previous one."""
        metrics.MODEL_UPDATES.labels(outcome).inc()
        previous_message, self.update_error = self.update_error, message
        if message != previous_message:
            version = self.current_model.version
            log_event(f"model_{outcome}", "error", cause=message, serving=version)


def _warm_up_model(predictor: Predictor) -> None:
    """Run every input shape once. Raise UserError if inference fails or its outputs are invalid."""
    images = generate_synthetic_images(_TEST_IMAGE_COUNT, predictor.card.shape)
    try:
        predictor.engine.warm_up()
        probabilities, similarities = predictor.score(images)
    except Exception as error:  # onnxruntime's exceptions have no narrower common base.
        raise UserError(
            f"{predictor.path}: inference failed on input shape {images.shape}: "
            f"{format_error(error)}"
        ) from error
    shapes = probabilities.shape, similarities.shape
    expected_shapes = (len(images), len(predictor.card.labels)), (len(images),)
    if shapes != expected_shapes:
        raise UserError(f"{predictor.path}: expected output shapes {expected_shapes}, got {shapes}")
    is_in_range = (probabilities >= 0) & (probabilities <= 1.001)
    if not (is_in_range.all() and np.isfinite(similarities).all()):
        raise UserError(
            f"{predictor.path}: expected probabilities in [0, 1] and finite similarities, got "
            f"[{probabilities.min():g}, {probabilities.max():g}] and "
            f"[{similarities.min():g}, {similarities.max():g}]"
        )
