"""Captioned thumbnails of model inputs, for the report and for MLflow's contact sheets."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from pipeline.artifacts.dataset import Dataset, ManifestEntry
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.datasets.preprocessing.previews import read_previews
from serving.common.console import escape_control_characters
from serving.common.files import compute_cache_key
from serving.media.fonts import select_font

GALLERY_SIZE = 18
THUMBNAIL_SIDE = 160
_COLUMN_COUNT = 6
_PADDING, _LINE_HEIGHT, _FONT_SIZE = 10, 17, 13
_TEXT_COLOR, _ERROR_COLOR, _BOX_COLOR = "#1a1d23", "#c2410c", "#ffd400"


class Thumbnail(NamedTuple):
    image: Image.Image
    entry: ManifestEntry
    caption: str = ""  # shown below the label
    is_error: bool = False


def load_thumbnail(
    dataset: Dataset,
    entry: ManifestEntry,
    caption: str = "",
    *,
    is_error: bool = False,
    tensor_id: str = "",
) -> Thumbnail:
    """Read the tensor `tensor_id`, or by default the entry's own tensor."""
    pixels = dataset.shards.read([tensor_id or entry.tensor or ""])[0]
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return Thumbnail(image, entry, caption, is_error)


def build_sample_gallery(dataset: Dataset) -> list[Thumbnail]:
    sample = dataset.get_examples("train").sample_balanced(GALLERY_SIZE)
    entries = sorted(sample.entries, key=lambda entry: entry.label or "")
    return [load_thumbnail(dataset, entry) for entry in entries]


def build_crop_gallery(dataset: Dataset) -> list[Thumbnail]:
    """Return pairs of thumbnails: the original image with its box, then the crop."""
    thumbnails = []
    for preview in read_previews(dataset)[: GALLERY_SIZE // 2]:
        image = preview.image.copy()
        line_width = max(1, round(2 * max(image.size) / THUMBNAIL_SIDE))
        ImageDraw.Draw(image).rectangle(preview.box, outline=_BOX_COLOR, width=line_width)
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        thumbnails.append(Thumbnail(image, preview.entry, "original"))
        thumbnails.append(load_thumbnail(dataset, preview.entry, "crop"))
    return thumbnails


def load_prediction_thumbnails(
    dataset: Dataset, predictions: Iterable[ScoredPrediction]
) -> list[Thumbnail]:
    """Return the first `GALLERY_SIZE` images that have a predicted label, captioned with it."""
    labeled = (prediction for prediction in predictions if prediction.predicted_label is not None)
    selected = list(islice(labeled, GALLERY_SIZE))
    paths = {prediction.path for prediction in selected}
    entries = {(entry.path, entry.label): entry for entry in dataset.entries if entry.path in paths}
    # A multi-label prediction omits any label that has no training image.
    entries_by_path = {entry.path: entry for entry in entries.values()}
    return [
        load_thumbnail(
            dataset,
            entries.get((prediction.path, prediction.label), entries_by_path[prediction.path]),
            f"{prediction.confidence:.0%} {prediction.predicted_label}",
            is_error=not prediction.is_correct,
        )
        for prediction in selected
    ]


def build_prediction_gallery(dataset: Dataset, predictions: SplitPredictions) -> list[Thumbnail]:
    """Sample by path hash, so that every model gets the same unbiased sample."""
    shuffled = sorted(
        predictions.answers, key=lambda prediction: compute_cache_key(prediction.path)
    )
    return load_prediction_thumbnails(dataset, shuffled)


def render_contact_sheet(thumbnails: Sequence[Thumbnail]) -> Image.Image:
    side = THUMBNAIL_SIDE
    cell_width, cell_height = side + _PADDING, side + 2 * _LINE_HEIGHT + _PADDING
    row_count = math.ceil(len(thumbnails) / _COLUMN_COUNT)
    size = _PADDING + _COLUMN_COUNT * cell_width, _PADDING + row_count * cell_height
    sheet = Image.new("RGB", size, "white")
    for index, thumbnail in enumerate(thumbnails):
        # A separate canvas clips a long caption.
        cell = Image.new("RGB", (side, cell_height), "white")
        cell.paste(ImageOps.pad(thumbnail.image, (side, side), color="white"))
        for line_index, line in enumerate((thumbnail.entry.label or "", thumbnail.caption)):
            text, font = select_font(escape_control_characters(line), _FONT_SIZE)
            color = _ERROR_COLOR if line_index and thumbnail.is_error else _TEXT_COLOR
            ImageDraw.Draw(cell).text((0, side + 2 + line_index * _LINE_HEIGHT), text, color, font)
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(cell, (_PADDING + column * cell_width, _PADDING + row * cell_height))
    return sheet
