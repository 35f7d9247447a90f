"""The backbone of a whole-image model as a task: decode, resize and embed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from serving.common.embedded_image import EmbeddedImage
from serving.common.files import compute_cache_key
from serving.engine.inputs import BACKBONE, ImageInput, Runner
from serving.errors import ImageError, strip_traceback
from serving.media.decoding import ImageSource, Pixels, get_decoder_version, preload_small_file
from serving.media.resizing import load_tensor
from serving.runtime.model_card import ModelCard

_MAX_BATCH_BYTES = 8 * 1024**2


@dataclass(frozen=True)
class ImageEncoder:
    """A task from images to one embedding each."""

    card: ModelCard
    max_pixels: int

    @property
    def batch_size(self) -> int:
        return max(1, _MAX_BATCH_BYTES // math.prod(self.card.shape))

    def __call__(
        self, runner: Runner, inputs: Sequence[ImageInput]
    ) -> list[EmbeddedImage | ImageError]:
        results: list[EmbeddedImage | ImageError] = []
        for batch in batched(inputs, self.batch_size):
            loaded = self.load_batch(batch)
            tensors = [tensor for tensor in loaded if not isinstance(tensor, ImageError)]
            embeddings = iter(runner.run(BACKBONE, tensors)[0] if tensors else ())
            results += (
                tensor
                if isinstance(tensor, ImageError)
                else EmbeddedImage(None, (None,), next(embeddings)[None], (1.0,), (0.0,))
                for tensor in loaded
            )
        return results

    def load_batch(self, inputs: Sequence[ImageInput]) -> list[Pixels | ImageError]:
        # Tiny images decode a fifth faster without system calls between them.
        sources = [_call_or_catch(_preload_source, image) for image in inputs]
        return [
            source if isinstance(source, ImageError) else _call_or_catch(self.load_tensor, source)
            for source in sources
        ]

    def load_tensor(self, source: ImageSource) -> Pixels:
        card = self.card
        return load_tensor(source, card.shape, card.resize, self.max_pixels, card.crop)

    def compute_key(self) -> str:
        """Return a hash of everything but the image that determines the result."""
        card = self.card
        return compute_cache_key(
            get_decoder_version(), card.body_id, card.shape, card.resize, card.crop
        )


def _preload_source(image: ImageInput) -> ImageSource:
    is_file = image.source is None and not image.error
    return preload_small_file(image.name) if is_file else image.get_source()


def _call_or_catch[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> Result | ImageError:
    try:
        return function(item)
    except ImageError as error:
        return strip_traceback(error)
