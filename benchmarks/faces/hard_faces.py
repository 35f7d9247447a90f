"""Protocols for rotated, degraded and non-human faces. None uses a calibration image."""

import io
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.faces.embeddings import (
    AnalyzedImage,
    analyze_faces,
    analyze_images,
    open_reader,
    stack_primary_embeddings,
)
from benchmarks.faces.protocols import ENROLLMENT_SIZE, FittedGallery, list_voc_images, split_pets
from benchmarks.harness.paths import EMBEDDER, FACESCRUB, GROUP_IMAGES, LFW, LFW_IMPOSTORS
from serving.engine.inputs import DETECTOR, ImageInput
from serving.faces import detection
from serving.faces.boxes import get_face_size
from serving.faces.clustering import cluster_faces
from serving.faces.quality import MIN_QUALITY, estimate_quality
from serving.faces.weights import SFACE_THRESHOLDS
from serving.runtime.batching import Tensor, Tensors

type Edit = Callable[[Image.Image], Image.Image]

_ANGLES = (0, 30, 45, 90, 135, 180)
_IMPOSTOR_COUNT = 60
_PET_COUNT = 150
_DEGRADATIONS: dict[str, Edit] = {
    "unchanged": lambda image: image,
    "blurred by 4 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "blurred by 6 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(6)),
    "reduced 8 times": lambda image: image.reduce(8).resize(image.size),
    "reduced 12 times": lambda image: image.reduce(12).resize(image.size),
    "upside down": lambda image: image.rotate(180),
}


def measure_rotation(source: Path = LFW, probes: int = 2, seed: int = 0) -> None:
    """Enroll upright images, and name `probes` others of each person, rotated both ways."""
    rng, directories = Random(seed), sorted(source.iterdir())
    draws = [rng.sample(sorted(d.iterdir()), ENROLLMENT_SIZE + probes) for d in directories]
    enrolled_paths = [path for paths in draws for path in paths[probes:]]
    enrolled = stack_primary_embeddings(analyze_images(enrolled_paths).values())
    gallery = FittedGallery.from_enrolled(enrolled.reshape(len(draws), ENROLLMENT_SIZE, -1))
    paths = [path for paths in draws for path in paths[:probes]]
    classes = np.repeat(range(len(draws)), probes)
    for angle in _ANGLES:

        def rotate_image(image: Image.Image, angle: int = angle) -> Image.Image:
            return image.rotate(rng.choice([-angle, angle]), Image.Resampling.BICUBIC, expand=True)

        predicted = gallery.identify_faces(
            stack_primary_embeddings(_analyze_edited(paths, rotate_image))
        )
        incorrect_count = ((predicted >= 0) & (predicted != classes)).sum()
        print(
            f"{angle} degrees: {(predicted == classes).sum()} of {len(paths)} named correctly, "
            f"{incorrect_count} incorrectly"
        )


def measure_false_clusters(draws: int = 3) -> None:
    """Cluster images of different people, and of pets. Every clustered face is an error."""
    impostors = Random(0).sample(sorted(LFW_IMPOSTORS.iterdir()), draws * _IMPOSTOR_COUNT)
    for name, edit in _DEGRADATIONS.items():
        images = _analyze_edited(impostors, edit)
        _print_clustered_counts(name, [images[index::draws] for index in range(draws)])
    pets = list(analyze_images(split_pets()[1]).values())
    _print_clustered_counts("pets", [Random(i).sample(pets, _PET_COUNT) for i in range(10)])
    _print_clustered_counts("all pets", [pets])


def measure_false_rejections() -> None:
    """Count the detected human faces that each term of the quality rejects."""
    rng, run_detector = (
        np.random.default_rng(0),
        partial(open_reader(EMBEDDER).engine.run, DETECTOR),
    )

    def darken_image(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            pixels = 0.15 * np.asarray(image) + rng.normal(0, 3, (image.height, image.width, 1))
        return pixels.clip(0, 255).astype(np.uint8)

    for name, sources in {
        "FaceScrub": sorted(FACESCRUB.glob("*/*")),
        "LFW at 15% brightness": map(darken_image, sorted(LFW_IMPOSTORS.iterdir())[:200]),
    }.items():
        counts: Counter[str] = Counter()
        for image in detection.FaceDetector().detect(sources, run_detector):
            for face in image.faces:
                if get_face_size(face.box) >= detection.DEFAULT_MIN_SIZE:
                    # A coarse score of 1 disables the animal term.
                    is_sharp = estimate_quality(face.crop, face.score, 1) >= MIN_QUALITY
                    reason = "as animals" if is_sharp else "as blurred"
                    counts["accepted" if face.quality >= MIN_QUALITY else f"rejected {reason}"] += 1
        print(f"{name}: {dict(counts)}")


def measure_overhead(repeats: int = 3) -> None:
    """Compare the work per upright image with and without the orientation search and quality."""
    image_sets = {
        "LFW": sorted(LFW_IMPOSTORS.iterdir())[:100],
        "group images": sorted(GROUP_IMAGES.glob("*.jpg")) * 5,
        "VOC people": list_voc_images("person")[-100:],
        "VOC cars without people": list_voc_images("car", without="person")[-100:],
        "cats and dogs": split_pets()[1][::4],
    }
    for name, paths in image_sets.items():
        totals: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        for path in paths:
            # Alternating exposes both variants to the same load.
            runs = [{x: _measure_work(path, is_enabled=x) for x in totals} for _ in range(repeats)]
            for is_enabled, total in totals.items():
                total.update(min((run[is_enabled] for run in runs), key=lambda x: x["CPU ms"]))
        print(f"{name}, {len(paths)} images:")
        for key in sorted(totals[True]):
            before, after = (total[key] / len(paths) for total in totals.values())
            print(f"  {key}: {before:.2f} -> {after:.2f} ({after / max(before, 1e-9) - 1:+.1%})")


class _CountingRunner:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        self.counts[f"{network} inputs"] += len(rows)
        if network == DETECTOR:
            self.counts["detector kilopixels"] += sum(row.size // 3000 for row in rows)
        return open_reader(EMBEDDER).engine.run(network, rows)


def _measure_work(path: Path, *, is_enabled: bool) -> dict[str, float]:
    runner, encoder = _CountingRunner(), open_reader(EMBEDDER).encoder
    with ExitStack() as stack:
        if not is_enabled:
            for target, name, value in (
                (detection.FaceDetector, "_correct_orientations", lambda *_: None),
                (detection, "_ROTATED_CONFIDENCE", detection._CANDIDATE_CONFIDENCE),
                (detection, "_LARGE_CANDIDATE_CONFIDENCE", detection._CANDIDATE_CONFIDENCE),
                (detection, "estimate_quality", lambda *_: 1.0),
            ):
                stack.enter_context(patch.object(target, name, value))
        start_time = time.thread_time()
        encoder(runner, [ImageInput(str(path))])
        return {"CPU ms": 1000 * (time.thread_time() - start_time), **runner.counts}


def _analyze_edited(paths: Iterable[Path], edit: Edit) -> list[AnalyzedImage]:
    def create_input(path: Path) -> ImageInput:
        buffer = io.BytesIO()
        with Image.open(path) as image:
            edit(image.convert("RGB")).save(buffer, "JPEG", quality=90)
        return ImageInput(str(path), buffer.getvalue())

    reader = open_reader(EMBEDDER)
    return list(map(analyze_faces, reader.engine.map(reader.encoder, map(create_input, paths))))


def _print_clustered_counts(name: str, draws: Sequence[Sequence[AnalyzedImage]]) -> None:
    usable_counts, clustered_counts = [], []
    for images in draws:
        rows = [
            (i, row) for i, image in enumerate(images) for row in np.flatnonzero(image.is_usable)
        ]
        embeddings = np.array([images[i].embeddings[row] for i, row in rows], np.float32)
        image_indices = np.array([i for i, _ in rows], np.intp)
        sizes = np.bincount(cluster_faces(embeddings, image_indices, SFACE_THRESHOLDS.cluster))
        usable_counts.append(len(rows))
        clustered_counts.append(int(sizes[sizes > 1].sum()))
    print(f"{name}, {len(draws[0])} images: usable {usable_counts}, clustered {clustered_counts}")
