"""What a task receives: its images, and a runner for the networks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from serving.errors import ImageError
from serving.media.decoding import ImageSource
from serving.media.discovery import InputFile
from serving.runtime.batching import Tensor, Tensors

# The networks. A model runs as CLASSIFIER, or split into BACKBONE and HEAD.
CLASSIFIER = "classifier"
DETECTOR = "detector"
BACKBONE = "backbone"
HEAD = "head"


class Runner(Protocol):
    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        """Return the outputs of the named network for one or more rows of equal shape."""


type Task[Item, Result] = Callable[[Runner, Sequence[Item]], list[Result]]


class ImageInput(NamedTuple):
    """An image, or the `error` that made it unavailable. Without `source`, `name` is its path."""

    name: str
    source: ImageSource | None = None
    error: str | None = None

    def get_source(self) -> ImageSource:
        if self.error:
            raise ImageError(self.error)
        return Path(self.name) if self.source is None else self.source


def to_image_input(file: InputFile) -> ImageInput:
    # A string is several times cheaper than a Path to send to a worker process.
    return ImageInput(file.path_text, None, file.error)
