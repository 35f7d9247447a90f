"""The public Python API. The commands, the server and Ray call it too."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from serving.common.geometry import Box
from serving.common.predictions import Prediction
from serving.common.project import Project
from serving.common.vectors import Vectors
from serving.engine.classification import ClassificationTask, Outcome
from serving.engine.decision import DecisionRule
from serving.engine.inputs import HEAD, ImageInput, to_image_input
from serving.engine.networks import Engine
from serving.engine.scheduler import Scheduler, SchedulerMode
from serving.errors import ImageError
from serving.limits import MAX_PIXELS
from serving.media.decoding import ImageSource, Pixels
from serving.media.discovery import ImageScanner, InputFile
from serving.registry.locator import locate_model
from serving.runtime.batching import Tensors
from serving.runtime.model_card import PROBABILITIES, parse_model_card
from serving.runtime.providers import Device, DeviceName, select_device
from serving.runtime.session import Session

type AnyPath = str | os.PathLike[str]


class Embedding(NamedTuple):
    """The backbone's output for one image or face. An unreadable file has only an `error`."""

    path: str
    box: Box | None
    vector: Vectors | None
    error: str | None = None


class Predictor:
    """A loaded model. It reads its file once, and is thread-safe.

    `with_embeddings` opens the backbone and the head separately, as `embed` otherwise does later.
    `is_lazy` opens each network on its first use instead of now.
    `content` is the file's bytes, if the caller has already read them.
    """

    def __init__(
        self,
        path: Path,
        device: DeviceName | Device = "auto",
        *,
        unknown: bool = True,
        min_confidence: float | None = None,
        max_pixels: int = MAX_PIXELS,
        mode: SchedulerMode = "auto",
        cpu_count: int | None = None,
        with_embeddings: bool = False,
        is_lazy: bool = False,
        content: bytes | None = None,
    ) -> None:
        self.path = path
        self.content = content or path.read_bytes()
        self.card = parse_model_card(self.content, path)
        rule = DecisionRule.from_card(self.card, unknown, min_confidence)
        self.task = ClassificationTask.create(
            self.card, rule, max_pixels=max_pixels, is_split=with_embeddings
        )
        self._device = select_device(device)
        uses_gpu = bool(self._device.accelerators)
        self._scheduler = Scheduler(uses_gpu=uses_gpu, mode=mode, cpu_count=cpu_count)
        if not is_lazy:
            self.engine = self._open_engine(self.task.is_split)

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        device: DeviceName | Device = "auto",
        *,
        unknown: bool = True,
        min_confidence: float | None = None,
    ) -> Self:
        """Load a file, a `models:/` URI or, by default, the project's `models/model.onnx`."""
        path = locate_model(model, Project.find())
        return cls(path, device, unknown=unknown, min_confidence=min_confidence)

    def predict(self, paths: AnyPath | Iterable[AnyPath]) -> Iterator[Prediction]:
        """Yield predictions for files and directories, in order. A bad file gets status "error"."""
        for predictions in self.predict_files(_find_images(paths)):
            yield from predictions

    def predict_image(self, image: AnyPath | ImageSource, name: str = "") -> list[Prediction]:
        """Return the predictions for a path, encoded bytes or an RGB array. Raise `ImageError`."""
        if isinstance(image, str | os.PathLike):
            image, name = Path(image), name or os.fspath(image)
        elif not isinstance(image, bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(
                f"image must be a path, bytes or a NumPy array, not {type(image).__name__}"
            )
        (outcome,) = self.task.classify(self.engine, [ImageInput(name, image)])
        if isinstance(outcome, ImageError):
            raise outcome
        return outcome.predictions

    def embed(self, paths: AnyPath | Iterable[AnyPath]) -> Iterator[Embedding]:
        """Yield one embedding per image, or per face, for files and directories, in order."""
        return self.embed_files(_find_images(paths))

    def predict_files(
        self,
        files: Iterable[InputFile],
        *,
        index_project: Project | None = None,
        update_index: bool = False,
        is_input_idle: Callable[[], bool] = lambda: False,
    ) -> Iterator[list[Prediction]]:
        """Yield each file's predictions, in order, using every core.

        With `index_project`, a face model reads that project's index. With `update_index` too, any
        model reads it and stores the embeddings of `files` in it.
        """
        inputs = map(to_image_input, files)
        if index_project and (update_index or self.card.faces):
            from serving.engine.indexing import IndexedClassifier, open_indexed_encoder

            task = self.split_task
            with open_indexed_encoder(index_project, task.encoder, update_index) as encoder:
                if encoder.index:
                    classifier = IndexedClassifier(task, encoder)
                    yield from self.split_engine.map(classifier, inputs, is_input_idle)
                    if update_index:
                        encoder.index.remove_deleted_files()
                    return
        yield from self.engine.map(self.task, inputs, is_input_idle)

    def embed_files(self, files: Iterable[InputFile]) -> Iterator[Embedding]:
        inputs, pending_inputs = tee(map(to_image_input, files))
        for outcome, image in zip(self.analyze_images(pending_inputs), inputs, strict=True):
            if isinstance(outcome, ImageError):
                yield Embedding(image.name, None, None, str(outcome))
            elif outcome.embeddings is not None:
                # An image without a face has one prediction and no embedding.
                for prediction, vector in zip(
                    outcome.predictions, outcome.embeddings, strict=False
                ):
                    yield Embedding(image.name, prediction.box, vector)

    def analyze_images(self, inputs: Iterable[ImageInput]) -> Iterator[Outcome]:
        """Yield each image's predictions together with its embeddings."""
        return self.split_engine.map(self.split_task.classify, inputs)

    def load_tensors(self, image: ImageSource) -> list[Pixels]:
        """Return the model's input for each prediction of `predict_image`."""
        return self.task.load_tensors(self.engine, image)

    def score(self, tensors: Tensors) -> tuple[Vectors, Vectors]:
        """Return the probabilities and similarity scores of preprocessed tensors."""
        return self.task.score(self.engine, tensors)

    def compute_probabilities(self, embeddings: Vectors) -> Vectors:
        return self.head_engine.run(PROBABILITIES, embeddings)[0]

    @cached_property
    def engine(self) -> Engine:
        """The runner of `task`."""
        return self._open_engine(self.task.is_split)

    @property
    def split_task(self) -> ClassificationTask:
        """`task`, with the backbone and the head as separate steps."""
        return replace(self.task, is_split=True)

    @cached_property
    def split_engine(self) -> Engine:
        """The runner of `split_task`."""
        return self.engine if self.task.is_split else self._open_engine(is_split=True)

    @cached_property
    def head_engine(self) -> Engine:
        """A runner of the head alone, for stored embeddings. It avoids loading the backbone."""
        import onnx

        from serving.runtime.model_parts import extract_head

        head = extract_head(onnx.load_from_string(self.content))
        graphs = {HEAD: head, PROBABILITIES: extract_head(head, [PROBABILITIES])}
        sessions = {name: Session(graphs[name].SerializeToString(), "cpu") for name in graphs}
        return Engine(sessions, self._device, self.card.shape, self._scheduler)

    def _open_engine(self, is_split: bool) -> Engine:
        return Engine.from_model(
            self.path, self.content, self.card, self._device, self._scheduler, is_split=is_split
        )


def _find_images(paths: AnyPath | Iterable[AnyPath]) -> Iterator[InputFile]:
    if isinstance(paths, str | os.PathLike):  # A string is also an iterable of characters.
        paths = [paths]
    return ImageScanner().find(map(Path, paths))
