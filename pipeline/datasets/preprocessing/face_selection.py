"""Selection of the labelled person's face in an image with several faces."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.artifacts.dataset import ManifestEntry
from pipeline.datasets.boxes import is_centered_in, parse_box
from pipeline.datasets.preprocessing.extraction import ExtractionResult
from pipeline.datasets.samples import Sample
from serving.common.geometry import Box
from serving.faces.boxes import find_portrait_face, get_face_size, select_primary_face
from serving.faces.quality import MIN_QUALITY, format_low_quality, is_usable_face
from serving.media.resizing import Crop, compute_crop_box

Embed = Callable[[Sequence[str]], NDArray[np.float32]]

# Sufficient to identify a face, and keeps the cost linear in the number of images.
_MAX_REFERENCE_IMAGES = 20
# A match needs this fraction of min_unknown_threshold, and this margin over the next face.
_MIN_THRESHOLD_FRACTION = 0.6
_MIN_SIMILARITY_MARGIN = 0.1


class UsableFaces(NamedTuple):
    indices: list[int]
    rejection: str | None = None  # why `indices` is empty


@dataclass(frozen=True, slots=True)
class ImageFaces:
    """The faces in one image that are large and clear enough to use."""

    entry: ManifestEntry
    tensors: list[str]
    boxes: list[Box]
    image_size: tuple[int, int]
    rejection: str | None = None  # why there is no usable face


def apply_face_box(sample: Sample) -> Sample:
    """Parse a label table's `box` cell into `sample.box`."""
    if sample.problem or not sample.face_box_text:
        return sample
    return replace(sample, box=parse_box(sample.face_box_text, f"label table, {sample.path}"))


def find_usable_faces(
    result: ExtractionResult, listed_box: Box | None, crop: Crop | None, min_size: int
) -> UsableFaces:
    """Return the faces that reach `min_size` and MIN_QUALITY, inside any listed box or crop."""
    search_region = listed_box or compute_crop_box(crop or (0, 0, 1, 1), result.image_size)
    indices = [
        index
        for index, box in enumerate(result.boxes)
        if get_face_size(box) >= min_size and is_centered_in(box, search_region)
    ]
    if not indices:
        return UsableFaces(
            [], "no face of at least faces.min_size was detected in the search region"
        )
    boxes, qualities = result.boxes, result.qualities
    primary_index = indices[select_primary_face([boxes[i] for i in indices], result.image_size)]
    # Otherwise a sharp bystander would be enrolled in place of a blurred subject.
    if qualities[primary_index] < MIN_QUALITY:
        return UsableFaces([], format_low_quality(qualities[primary_index]))
    return UsableFaces([i for i in indices if is_usable_face(boxes[i], qualities[i], min_size)])


def select_faces(images: Sequence[ImageFaces], embed: Embed, min_unknown_threshold: float) -> None:
    """Set each entry's tensors and box, or skip it. Splits must already be assigned."""
    images_by_label: dict[str | None, list[ImageFaces]] = defaultdict(list)
    for image in images:
        if image.tensors and not image.entry.skipped:
            images_by_label[image.entry.label].append(image)
        elif image.entry.split == "train":
            image.entry.skipped = image.entry.skipped or image.rejection
    for person_images in images_by_label.values():
        for image, match in zip(
            person_images, _match_faces(person_images, embed, min_unknown_threshold), strict=True
        ):
            entry = image.entry
            entry.labelled_tensor = None if match is None else image.tensors[match]
            # Using the label would bias the score, so a held-out face is selected without it.
            face_index = (
                match
                if entry.split == "train"
                else select_primary_face(image.boxes, image.image_size)
            )
            if face_index is None:
                entry.tensor = None
                entry.skipped = f"it is not clear which of its {len(image.boxes)} faces to use"
            else:
                entry.tensor, entry.box = image.tensors[face_index], image.boxes[face_index]


def _match_faces(
    images: list[ImageFaces], embed: Embed, min_unknown_threshold: float
) -> list[int | None]:
    """Return, per image of one person, the index of the face most like their training images."""
    if all(len(image.tensors) == 1 for image in images):
        return [0] * len(images)
    training = (image for image in images if image.entry.split == "train")
    references = sorted(training, key=lambda image: len(image.tensors))[:_MAX_REFERENCE_IMAGES]
    ambiguous_tensors = {t for p in images if len(p.tensors) > 1 for t in p.tensors}
    tensors = sorted(ambiguous_tensors.union(*(image.tensors for image in references)))
    embeddings = dict(zip(tensors, embed(tensors), strict=True))

    def get_embeddings(image: ImageFaces) -> NDArray[np.float32]:
        return np.stack([embeddings[tensor] for tensor in image.tensors])

    def match_face(image: ImageFaces) -> int | None:
        if len(image.tensors) == 1:
            return 0
        others = [other for other in references if other.entry.group != image.entry.group]
        # Another person can appear in every group image, but not in the single-face ones.
        others = [other for other in others if len(other.tensors) == 1] or others
        portrait_index = find_portrait_face(image.boxes, image.image_size)
        if not others:
            return portrait_index
        similarities = np.mean(
            [(get_embeddings(image) @ get_embeddings(other).T).max(axis=1) for other in others],
            axis=0,
        )
        second, best = np.sort(similarities)[-2:]
        is_unambiguous = (
            best >= _MIN_THRESHOLD_FRACTION * min_unknown_threshold
            and best - second >= _MIN_SIMILARITY_MARGIN
        )
        best_index = int(similarities.argmax())
        return best_index if is_unambiguous or best_index == portrait_index else None

    return [match_face(image) for image in images]
