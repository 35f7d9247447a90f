"""Face detection in images of any size: search tiles, refine candidates, correct roll, align.

Each step handles a group of images at once, so that the detector receives batches.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from PIL import Image

from serving.common.geometry import Box
from serving.errors import ImageError, ImageTooLargeError, strip_traceback
from serving.faces.alignment import (
    HALF_PIXEL,
    estimate_alignment,
    extract_crop,
    get_reduction_factor,
    replace_luma,
)
from serving.faces.close_ups import CloseUp, detect_close_ups
from serving.faces.orientation import OrientationQuery, correct_orientations, is_upright
from serving.faces.quality import estimate_quality
from serving.faces.tiles import TILE_SHAPES, Tile, generate_tiles, select_search_scale
from serving.faces.yunet import Detection, DistinctDetections, RunDetector, detect_batch
from serving.limits import MAX_PIXELS
from serving.media.decoding import (
    ColorMode,
    DecodedImage,
    ImageSource,
    Pixels,
    convert_to_srgb,
    reserve_decoded_image,
)

DEFAULT_CONFIDENCE = 0.7
# Below this size in pixels, the embeddings of different people begin to converge.
DEFAULT_MIN_SIZE = 32
# Increment it with any change that moves a box, a crop or a quality: cache keys include it.
DETECTION_VERSION = 12

INPUT_SIZES = TILE_SHAPES  # The smallest is also the shape of a close-up.

_MAX_GROUP_PIXELS = 2_000_000
_MAX_DECODED_PIXELS = 64_000_000
# Half of a phone camera's image. Less saves little, and group images would be decoded twice.
_FIRST_DECODE_SIDE = 1500
_CANDIDATE_CONFIDENCE = 0.3
# A close-up adds little to a large face, so a weak one is left to the orientation search.
_LARGE_CANDIDATE_CONFIDENCE = 0.5
# A smaller detection has imprecise landmarks, and is refined.
_MIN_RELIABLE_SIZE = 64
_MIN_REFINEMENT_PIXELS = 32  # decoded pixels across the face
# A crop may be upsampled by this much before the image is decoded again at a higher resolution.
_MAX_CROP_UPSAMPLING = 1.4
# Several faces near the detector's lower size limit imply that others were missed.
_MARGINAL_SIZE = 20
_MIN_CROWD_FACES = 3
_CROWD_CONFIDENCE = 0.6
# A sideways face can score this low. The limits keep images without a face cheap.
_ROTATED_CONFIDENCE = 0.2
_MIN_ROTATED_SIZE = 24  # in pixels of the pyramid level
_MAX_ROTATED_CANDIDATES = 2


@dataclass(frozen=True, slots=True)
class Face:
    box: Box
    score: float
    crop: Pixels  # aligned, in sRGB
    quality: float  # from 0 to 1: see `is_usable_face`
    roll: float  # in degrees, clockwise from upright: `Image.rotate(roll)` makes the face upright


@dataclass(frozen=True, slots=True)
class DetectedFaces:
    image_size: tuple[int, int]  # upright width and height
    faces: list[Face]  # from left to right


class _CandidateDetection(NamedTuple):
    detection: Detection  # in full-size coordinates
    detected_size: float  # in pixels of the pyramid level
    is_reliable: bool


class _SearchedImage:
    """One image's state between the steps. It holds a memory reservation until it is closed."""

    def __init__(self, source: ImageSource, max_pixels: int) -> None:
        self._source, self._max_pixels = source, max_pixels
        self._reservation = ExitStack()
        self.decoded = self._decode_source(_FIRST_DECODE_SIDE, "rgb")
        self.scale = select_search_scale(self.decoded.full_size)
        self.turn_count = 0  # counterclockwise quarter turns, at which the tiles are searched
        self.candidates: list[_CandidateDetection] = []
        self.accepted = DistinctDetections()
        self.error: ImageError | None = None

    def select_reduction(self, scale: float) -> int:
        """Return the JPEG reduction that provides about `scale` of the full size, if affordable."""
        max_scale = math.sqrt(_MAX_DECODED_PIXELS / math.prod(self.decoded.full_size))
        reduction = get_reduction_factor(self.decoded)
        while reduction > 1 and 1 / reduction < 0.9 * scale and 2 / reduction <= max_scale:
            reduction //= 2
        return reduction

    def has_resolution(self, scale: float) -> bool:
        return self.select_reduction(scale) == get_reduction_factor(self.decoded)

    def ensure_resolution(self, scale: float) -> None:
        """Decode the image again if it was decoded below `scale` of its full size."""
        if not self.has_resolution(scale):
            self._reservation.close()
            self.decoded = self.decode_again(scale, "rgb") or self.decoded

    def decode_again(self, scale: float, color: ColorMode) -> DecodedImage | None:
        """Return the image at `scale`, or None if it has that resolution or has an `error`."""
        if not (self.has_resolution(scale) or self.error):
            min_side = min(self.decoded.full_size) // self.select_reduction(scale)
            try:
                return self._decode_source(min_side, color)
            except ImageError as error:
                self.error = strip_traceback(error)
        return None

    def close(self) -> None:
        self._reservation.close()
        del self.decoded

    def _decode_source(self, min_side: int, color: ColorMode) -> DecodedImage:
        decoding = reserve_decoded_image(self._source, min_side, self._max_pixels, color)
        return self._reservation.enter_context(decoding)


@dataclass(frozen=True)
class FaceDetector:
    """The detection algorithm. It holds no model: the caller supplies `run_detector`."""

    confidence: float = DEFAULT_CONFIDENCE
    max_pixels: int = MAX_PIXELS

    def detect(
        self, sources: Iterable[ImageSource], run_detector: RunDetector
    ) -> Iterator[DetectedFaces | ImageError]:
        """Yield each image's faces, however small, or the reason why it cannot be decoded."""
        group: list[_SearchedImage | ImageError] = []
        pixel_count = 0
        for source in sources:
            try:
                group.append(image := _SearchedImage(source, self.max_pixels))
                pixel_count += math.prod(image.decoded.image.size)
            except ImageError as error:
                group.append(strip_traceback(error))
            if pixel_count >= _MAX_GROUP_PIXELS:
                yield from self._detect_in_group(group, run_detector)
                group, pixel_count = [], 0
        yield from self._detect_in_group(group, run_detector)

    def _detect_in_group(
        self, group: Sequence[_SearchedImage | ImageError], run_detector: RunDetector
    ) -> list[DetectedFaces | ImageError]:
        images = [image for image in group if isinstance(image, _SearchedImage)]
        try:
            self._search_images(images, run_detector)
            # An image that is stored sideways or upside down has faces that left no candidate.
            for image in images:
                image.turn_count = _select_turn_count(image.accepted.detections)
            rotated_images = [image for image in images if image.turn_count]
            for image in rotated_images:
                image.accepted = DistinctDetections(filter(is_upright, image.accepted.detections))
            self._search_images(rotated_images, run_detector)
            return [
                image if isinstance(image, ImageError) else _align_faces(image) for image in group
            ]
        except MemoryError:
            error = ImageTooLargeError("not enough memory to detect faces in the image")
            return [image if isinstance(image, ImageError) else error for image in group]
        finally:
            for image in images:
                image.close()

    def _search_images(self, images: Sequence[_SearchedImage], run_detector: RunDetector) -> None:
        self._search_tiles(images, run_detector)
        crowds = [image for image in images if image.scale < 1 and _is_crowd(image.candidates)]
        for image in crowds:
            image.scale = min(1, 2 * image.scale)
        self._search_tiles(crowds, run_detector)
        self._refine_candidates(images, run_detector)
        self._correct_orientations(images, run_detector)

    def _search_tiles(self, images: Sequence[_SearchedImage], run_detector: RunDetector) -> None:
        """Set each image's candidates: the reliable ones first, and then by descending score."""
        tiles = []
        for image in images:
            image.ensure_resolution(image.scale)
            image.candidates = []
            tiles += [(image, tile) for tile in generate_tiles(image.decoded, image.scale)]
        results = _detect_tiles(tiles, min(_ROTATED_CONFIDENCE, self.confidence), run_detector)
        for (image, tile), detections in zip(tiles, results, strict=True):
            step = max(image.decoded.full_size) / max(tile.level_size)
            origin = step * complex(tile.left, tile.top) + (step - 1) * HALF_PIXEL
            image.candidates += [
                _CandidateDetection(
                    detection.transform(origin, step),
                    detection.size,
                    detection.size >= _MIN_RELIABLE_SIZE and detection.score >= self.confidence,
                )
                for detection in detections
                # A truncated face is complete in the next tile, or at the next pyramid level.
                if not tile.is_truncated(detection.corners)
            ]
        for image in images:
            image.candidates.sort(key=lambda c: (not c.is_reliable, -c.detection.score))

    def _refine_candidates(
        self, images: Sequence[_SearchedImage], run_detector: RunDetector
    ) -> None:
        """Accept the reliable candidates, and the others that a close-up detection confirms."""
        uncertain: list[tuple[_SearchedImage, Detection]] = []
        tiny: list[tuple[_SearchedImage, Detection]] = []
        for image in images:
            for detection, detected_size, is_reliable in image.candidates:
                is_large = detected_size >= _MIN_RELIABLE_SIZE
                limit = _LARGE_CANDIDATE_CONFIDENCE if is_large else _CANDIDATE_CONFIDENCE
                is_likely = detection.score >= min(limit, self.confidence)
                if is_reliable:
                    image.accepted.add(detection)
                elif is_likely and not image.accepted.overlaps(detection):
                    is_resolved = image.has_resolution(_MIN_REFINEMENT_PIXELS / detection.size)
                    (uncertain if is_resolved else tiny).append((image, detection))

        # A second attempt also favors ears and foliage, so it requires a higher score.
        min_score = self.confidence + (1 - self.confidence) / 3
        # Most tiny candidates are false positives. Screening them first avoids a second decode.
        screened = _confirm_candidates(tiny, min_score, run_detector)
        for image, candidate in compress(tiny, screened):
            image.ensure_resolution(_MIN_REFINEMENT_PIXELS / candidate.size)
            uncertain.append((image, candidate))

        refined = _confirm_candidates(uncertain, min_score, run_detector)
        for (image, candidate), confirmed in zip(uncertain, refined, strict=True):
            if confirmed and not image.accepted.overlaps(candidate):
                image.accepted.add(confirmed)

    def _correct_orientations(
        self, images: Sequence[_SearchedImage], run_detector: RunDetector
    ) -> None:
        """Replace the tilted faces by their detections at the right angle, and add rotated ones."""
        queries = list(map(_list_orientation_queries, images))
        results = iter(correct_orientations(list(chain.from_iterable(queries)), run_detector))
        for image, image_queries in zip(images, queries, strict=True):
            detections = []
            for query, corrected in zip(image_queries, results, strict=False):
                if corrected and corrected.score >= self.confidence:
                    detections.append(corrected)
                elif query.is_accepted:
                    detections.append(query.detection)
            # A part of a rotated face can pass for an upright face, with a lower score.
            detections.sort(key=lambda detection: not is_upright(detection))
            image.accepted = DistinctDetections(detections)


def _detect_tiles(
    tiles: Sequence[tuple[_SearchedImage, Tile]], min_score: float, run_detector: RunDetector
) -> Iterator[list[Detection]]:
    """Yield each tile's detections. The detector receives it rotated by the image's turns."""
    inputs = [np.ascontiguousarray(np.rot90(t.pixels, image.turn_count)) for image, t in tiles]
    results = detect_batch(inputs, min_score, run_detector)
    for (image, tile), rotated, detections in zip(tiles, inputs, results, strict=True):
        if image.turn_count:
            step = 1j**image.turn_count
            origin = _get_center(tile.pixels) - step * _get_center(rotated)
            yield [detection.transform(origin, step) for detection in detections]
        else:
            yield detections


def _get_center(pixels: Pixels) -> complex:
    return complex(pixels.shape[1], pixels.shape[0]) / 2 - HALF_PIXEL


def _confirm_candidates(
    candidates: Sequence[tuple[_SearchedImage, Detection]],
    min_score: float,
    run_detector: RunDetector,
) -> list[Detection | None]:
    close_ups = [CloseUp(image.decoded, face, face.view_angle) for image, face in candidates]
    return detect_close_ups(close_ups, min_score, run_detector)


def _list_orientation_queries(image: _SearchedImage) -> list[OrientationQuery]:
    """Return the accepted faces, and the best rejected candidates, which may be rotated faces."""
    accepted = image.accepted.detections
    is_doubtful = not any(map(is_upright, accepted))
    min_score = _ROTATED_CONFIDENCE if is_doubtful else _CROWD_CONFIDENCE
    rejected = DistinctDetections()
    for detection, detected_size, _ in image.candidates:
        if (
            detection.score >= min_score
            and detected_size >= _MIN_ROTATED_SIZE
            and len(rejected.detections) < _MAX_ROTATED_CANDIDATES
            and not image.accepted.overlaps(detection)
        ):
            rejected.add(detection)
    return [
        OrientationQuery(image.decoded, detection, index < len(accepted), is_doubtful)
        for index, detection in enumerate(accepted + rejected.detections)
    ]


def _select_turn_count(detections: Sequence[Detection]) -> int:
    """Return the quarter turns that make the most of the certain faces upright."""
    turn_counts = [round(d.view_angle / 90) % 4 for d in detections if is_upright(d)]
    return int(np.bincount(turn_counts, minlength=1).argmax()) if turn_counts else 0


def _is_crowd(candidates: Sequence[_CandidateDetection]) -> bool:
    """Return whether several likely faces were of marginal size at every level that found them."""
    likely = [c for c in candidates if c.detection.score >= _CROWD_CONFIDENCE]
    distinct, marginal_count = DistinctDetections(), 0
    for detection, detected_size, _ in sorted(likely, key=lambda c: -c.detected_size):
        marginal_count += detected_size < _MARGINAL_SIZE and not distinct.overlaps(detection)
        distinct.add(detection)
    return marginal_count >= _MIN_CROWD_FACES


def _align_faces(image: _SearchedImage) -> DetectedFaces | ImageError:
    detections, size = image.accepted.detections, image.decoded.full_size
    transforms = [estimate_alignment(detection.landmarks) for detection in detections]
    scales = [1 / (_MAX_CROP_UPSAMPLING * abs(transform.step)) for transform in transforms]
    # A small face needs finer luma only: most JPEGs store chroma at half the resolution anyway.
    luma = image.decode_again(max(scales, default=0), "luma")
    if image.error:
        return image.error
    faces = []
    for detection, transform, scale in zip(detections, transforms, scales, strict=True):
        x1, y1, x2, y2 = np.clip(np.rint(detection.corners), 0, size * 2).astype(int).tolist()
        if x1 < x2 and y1 < y2:
            crop = extract_crop(image.decoded, transform)
            if luma and not image.has_resolution(scale):
                crop = replace_luma(crop, extract_crop(luma, transform))
            if profile := image.decoded.profile:
                crop = np.asarray(convert_to_srgb(Image.fromarray(crop), profile))
            score, roll = round(detection.score, 4), round(transform.angle)
            quality = estimate_quality(crop, score, detection.coarse_score)
            faces.append(Face((x1, y1, x2, y2), score, crop, quality, roll))
    return DetectedFaces(size, sorted(faces, key=lambda face: face.box))
