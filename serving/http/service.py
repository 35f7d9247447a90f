"""The state that the routes share: the model, the request queue and the limits."""

import asyncio
from collections.abc import Sequence

import numpy as np
from prometheus_client import generate_latest
from starlette.requests import Request

from serving.common.predictions import Prediction
from serving.common.vectors import Vectors
from serving.engine.classification import to_predictions
from serving.engine.inputs import ImageInput
from serving.errors import ImageError
from serving.http import metrics
from serving.http.batcher import Batcher
from serving.http.bodies import BodyBudget, RequestBody
from serving.http.connection import get_disconnect_check
from serving.http.forms import Upload
from serving.http.previews import render_preview
from serving.http.schemas import ImagePreview
from serving.http.served_model import ModelProvider, ServedModel
from serving.http.settings import ServerSettings
from serving.media.decoding import Pixels


class InferenceService:
    def __init__(self, models: ModelProvider, settings: ServerSettings, thread_count: int) -> None:
        self.models = models
        self._max_pixels = settings.max_pixels
        self._budget = BodyBudget(settings.max_body_bytes, settings.client_timeout_seconds)
        self._batcher = Batcher(thread_count, settings.max_queued_images)
        self._preview_semaphore = asyncio.Semaphore(thread_count)

    def admit_request(self, request: Request) -> RequestBody:
        """Return the unread body. Raise a 503 error if the queue is full."""
        self._batcher.check_capacity()
        return RequestBody(request, self._budget)

    async def predict_uploads(
        self, request: Request, model: ServedModel, uploads: Sequence[Upload]
    ) -> tuple[list[list[Prediction]], ImageError | None]:
        """Return each upload's predictions and, if every upload is unreadable, the first error."""
        images = [ImageInput(*upload) for upload in uploads]
        outcomes = await self._batcher.submit(
            images, model.classify_batch, get_disconnect_check(request)
        )
        results = list(map(to_predictions, images, outcomes, strict=True))
        for predictions in results:
            for prediction in predictions:
                metrics.PREDICTIONS.labels(prediction.status).inc()
        errors = [outcome for outcome in outcomes if isinstance(outcome, ImageError)]
        return results, errors[0] if len(errors) == len(uploads) else None

    async def score_tensors(
        self, request: Request, model: ServedModel, tensors: Pixels
    ) -> tuple[Vectors, Vectors]:
        """Return the probabilities and similarities of tensors that the client preprocessed."""
        outcomes = await self._batcher.submit(
            list(tensors),
            model.score_batch,
            get_disconnect_check(request),
        )
        scores = []
        for outcome in outcomes:
            if isinstance(outcome, ImageError):
                raise outcome
            scores.append(outcome)
        probabilities, similarities = zip(*scores, strict=True)
        return np.stack(probabilities), np.stack(similarities)

    async def render_previews(
        self, request: Request, uploads: Sequence[Upload]
    ) -> list[ImagePreview | None]:
        """Return a preview of each upload. Stop early if the client disconnects."""
        is_disconnected, previews = get_disconnect_check(request), []
        for _, content in uploads:
            async with self._preview_semaphore:
                if is_disconnected():
                    break
                previews.append(await asyncio.to_thread(render_preview, content, self._max_pixels))
        return previews

    async def render_metrics(self) -> bytes:
        text = metrics.render_request_metrics() + self.models.get_status().metrics_text
        if monitor := self.models.current_model.drift_monitor:
            text += await asyncio.to_thread(generate_latest, monitor)
        return text

    def close(self) -> None:
        self._batcher.close()
