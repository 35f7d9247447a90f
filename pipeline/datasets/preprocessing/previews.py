"""Previews of a few uncropped images, which the report shows beside their crops."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from pipeline.artifacts.dataset import Dataset, ManifestEntry
from pipeline.datasets.samples import Sample
from serving.common.geometry import Box
from serving.media.decoding import decode_image
from serving.media.resizing import Crop, compute_crop_box

_PREVIEWS_DIRECTORY = "originals"
_INDEX_FILE = "index.json"
_PREVIEW_COUNT = 12
_PREVIEW_SIDE = 384


@dataclass(frozen=True)
class CropPreview:
    entry: ManifestEntry
    image: Image.Image  # upright
    box: Box  # in the pixels of `image`


def read_previews(dataset: Dataset) -> list[CropPreview]:
    """Return training images, balanced across the classes. Empty if nothing was cropped."""
    directory = dataset.directory / _PREVIEWS_DIRECTORY
    index = json.loads((directory / _INDEX_FILE).read_text()) if directory.exists() else []
    return [
        CropPreview(
            dataset.entries[entry_index],
            decode_image(directory / f"{preview_index}.jpg").image,
            tuple(box),
        )
        for preview_index, (entry_index, box) in enumerate(index)
    ]


def write_previews(
    dataset_directory: Path,
    samples: Sequence[Sample],
    entries: Sequence[ManifestEntry],
    crop: Crop | None,
) -> None:
    cropped_entries = [
        (entry.sha256, entry_index, entry.box)
        for entry_index, entry in enumerate(entries)
        if (entry.box or crop) and entry.split == "train" and not entry.skipped
    ]
    if not cropped_entries:
        return
    class_counts: Counter[str | None] = Counter()
    ranked = []
    for sha256, entry_index, box in sorted(cropped_entries):
        class_counts[entries[entry_index].label] += 1
        ranked.append((class_counts[entries[entry_index].label], sha256, entry_index, box))

    (dataset_directory / _PREVIEWS_DIRECTORY).mkdir()
    index = []
    for preview_index, (*_, entry_index, box) in enumerate(sorted(ranked)[:_PREVIEW_COUNT]):
        decoded = decode_image(samples[entry_index].source, _PREVIEW_SIDE)
        decoded.image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        decoded.image.save(
            dataset_directory / _PREVIEWS_DIRECTORY / f"{preview_index}.jpg", quality=85
        )
        scale = max(decoded.image.size) / max(decoded.full_size)
        box = box or compute_crop_box(crop or (0, 0, 1, 1), decoded.full_size)
        index.append((entry_index, [round(value * scale) for value in box]))
    (dataset_directory / _PREVIEWS_DIRECTORY / _INDEX_FILE).write_text(json.dumps(index))
