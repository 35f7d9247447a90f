"""Upright JPEG copies of images, with boxes and labels drawn on them."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw

from serving.batch.output_directory import OutputDirectory
from serving.common.console import escape_control_characters
from serving.common.files import compute_cache_key
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.predictions import Prediction
from serving.errors import ImageError
from serving.media.decoding import decode_image
from serving.media.fonts import select_font

LABELED_COLOR = (0, 114, 178)
UNLABELED_COLOR = (190, 80, 0)

_MAX_LONG_SIDE = 4096
# A smaller image is upscaled, so that the caption does not cover it.
_MIN_LONG_SIDE = 224
_MIN_FONT_SIZE = 11


def write_annotations(
    output_directory: OutputDirectory,
    results: Iterator[list[Prediction]],
    is_input_idle: Callable[[], bool] = lambda: False,
) -> Iterator[list[Prediction]]:
    """Write each image's annotated copy, then yield its predictions.

    `is_input_idle` returns True when the next item of `results` may block indefinitely.
    """

    def render_jpeg(predictions: list[Prediction]) -> tuple[list[Prediction], bytes]:
        path, status = predictions[0].path, predictions[0].status
        if status == "error" or output_directory.reuse_file(*_get_file_key(predictions)):
            return predictions, b""
        buffer = io.BytesIO()
        try:
            draw_annotations(Path(path), predictions).save(buffer, "JPEG", quality=90)
        except ImageError as error:  # The file was modified after inference.
            return [Prediction(path, "error", error=str(error))], b""
        return predictions, buffer.getvalue()

    def take_until_idle(predictions: list[Prediction]) -> Iterator[list[Prediction]]:
        yield predictions
        while not is_input_idle() and (predictions := next(results, [])):
            yield predictions

    thread_count = get_cpu_count()
    for burst in map(take_until_idle, results):
        for predictions, jpeg in map_in_order(render_jpeg, burst, thread_count):
            if jpeg:
                write = partial(Path.write_bytes, data=jpeg)
                output_directory.write_file(*_get_file_key(predictions), write)
            yield predictions


def draw_annotations(source: Path, predictions: list[Prediction]) -> Image.Image:
    decoded = decode_image(source, _MAX_LONG_SIDE / 2)
    long_side = max(decoded.image.size)
    resize_factor = min(max(long_side, _MIN_LONG_SIDE), _MAX_LONG_SIDE) / long_side
    width, height = (max(1, round(side * resize_factor)) for side in decoded.image.size)
    image = decoded.image.resize((width, height), Image.Resampling.BICUBIC)
    box_scale = max(image.size) / max(decoded.full_size)
    annotations = [
        (prediction, [round(value * box_scale) for value in prediction.box or ()])
        for prediction in predictions
    ]
    draw = ImageDraw.Draw(image)
    line_width, max_font_size = max(2, max(image.size) // 500), max(14, max(image.size) // 36)
    for prediction, box in annotations:
        if box:
            draw.rectangle(box, outline=_get_color(prediction), width=line_width)
    # Accepted labels are drawn last, so that no other caption covers them.
    caption_top = 0  # The labels of a whole image are stacked.
    for prediction, box in sorted(annotations, key=lambda pair: pair[0].status == "ok"):
        if box:
            font_size = min(max_font_size, max(_MIN_FONT_SIZE, (box[2] - box[0]) // 4))
            _draw_caption(draw, image.size, prediction, (box[0], box[3]), font_size)
        else:
            caption_top += _draw_caption(
                draw, image.size, prediction, (0, caption_top), max_font_size
            )
    return image


def _get_file_key(predictions: list[Prediction]) -> tuple[str, Path, str]:
    """Return the name, source and version of the annotated copy."""
    source = Path(predictions[0].path)
    annotations = [(_format_caption(prediction), prediction.box) for prediction in predictions]
    return f"{source.stem}.jpg", source, compute_cache_key(annotations)


def _format_caption(prediction: Prediction) -> str:
    if prediction.label is None:
        return prediction.status.replace("_", " ")
    confidence = "" if prediction.box else f" {prediction.confidence:.0%}"
    return escape_control_characters(prediction.label + confidence)


def _get_color(prediction: Prediction) -> tuple[int, int, int]:
    return LABELED_COLOR if prediction.status == "ok" else UNLABELED_COLOR


def _draw_caption(
    draw: ImageDraw.ImageDraw,
    image_size: tuple[int, int],
    prediction: Prediction,
    position: tuple[int, int],
    font_size: int,
) -> int:
    """Return the caption's height."""
    text, font = select_font(_format_caption(prediction), font_size)
    padding = font_size // 4
    width, height = draw.textlength(text, font) + 2 * padding, font_size + 2 * padding
    left = max(0, min(position[0], image_size[0] - width))
    top = max(0, min(position[1], image_size[1] - height))
    draw.rectangle((left, top, left + width, top + height), fill=_get_color(prediction))
    draw.text((left + padding, top + height / 2), text, "white", font, anchor="lm")
    return height
