"""Conversion of labelled samples to a dataset directory: decode, deduplicate, split, write."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.artifacts.dataset import (
    EMBEDDER_FILE,
    SHARDS_DIRECTORY,
    SUMMARY_FILE,
    DatasetSummary,
    ManifestEntry,
    write_dataset,
)
from pipeline.artifacts.shards import PreviousShards, Shards, open_shard_writer
from pipeline.datasets.preprocessing.data_warnings import collect_data_warnings
from pipeline.datasets.preprocessing.duplicates import group_duplicates
from pipeline.datasets.preprocessing.extraction import (
    ExtractionSettings,
    TensorExtractor,
    extract_all,
)
from pipeline.datasets.preprocessing.face_selection import (
    ImageFaces,
    apply_face_box,
    find_usable_faces,
    select_faces,
)
from pipeline.datasets.preprocessing.previews import write_previews
from pipeline.datasets.preprocessing.splits import (
    SplitAssignments,
    assign_splits,
    read_split_assignments,
    write_split_assignments,
)
from pipeline.datasets.readers.dispatch import collect_labels, read_samples, require_classes
from pipeline.datasets.readers.format_detection import extract_archives
from pipeline.datasets.samples import Sample, is_multi_label
from pipeline.datasets.subset import select_subset
from pipeline.params.schema import Params
from serving.common.cache import Cache
from serving.common.files import compute_file_sha256
from serving.common.parallel import get_cpu_count
from serving.common.progress import track_progress
from serving.common.project import Project
from serving.faces.detection import FaceDetector
from serving.faces.weights import fetch_weights, get_min_unknown_threshold
from serving.runtime.model_card import DETECTOR_FILE, FaceSettings


def pack_dataset(
    project: Project,
    data_path: Path,
    directory: Path,
    splits_path: Path,
    params: Params,
    data_hash: str,
) -> tuple[DatasetSummary, list[ManifestEntry]]:
    """Replace `directory` with the packed images of `data_path`, and update `splits_path`."""
    config = params.preprocess
    with (
        _create_temporary_sibling(directory) as temporary_directory,
        extract_archives(data_path, temporary_directory) as root,
    ):
        samples, notes = select_subset(read_samples(root, config), config)
        if params.faces.enabled:
            samples = [apply_face_box(sample) for sample in samples]
        entries = [
            ManifestEntry(
                s.path,
                s.label,
                split=s.split,
                skipped=s.problem,
                labels=s.labels,
                ignored_labels=s.ignored_labels,
            )
            for s in samples
        ]
        require_classes(collect_labels(samples), data_path, _describe_first_skipped(entries))
        previous_assignments = read_split_assignments(splits_path, config)
        # Shards are about to move out of the previous directory, so mark it as incomplete.
        (directory / SUMMARY_FILE).unlink(missing_ok=True)
        staging_directory = temporary_directory / directory.name
        staging_directory.mkdir()
        faces = _copy_face_models(params, staging_directory) if params.faces.enabled else None

        images, thumbnails = _write_shards(
            project, samples, entries, staging_directory, directory, params
        )
        decoded_entries = [image.entry for image in images]
        require_classes(
            {label for entry in decoded_entries for label in entry.label_names},
            data_path,
            _describe_first_skipped(entries),
        )
        _group_and_split(decoded_entries, thumbnails, params, previous_assignments)
        if faces:
            _select_labelled_faces(project, images, staging_directory, params)
        labels = _skip_untrainable_classes(decoded_entries)
        require_classes(labels, data_path, _describe_first_skipped(entries))
        summary = DatasetSummary(
            labels=sorted(labels),
            multi_label=is_multi_label(samples),
            resize=config.resize,
            crop=None if faces else config.crop,
            faces=faces,
            min_unknown_threshold=params.faces.min_unknown_threshold,
            data_hash=data_hash,
            notes=notes + collect_data_warnings(entries),
        )
        write_previews(staging_directory, samples, entries, summary.crop)
        write_dataset(staging_directory, summary, entries)
        write_split_assignments(splits_path, config, decoded_entries)
        shutil.rmtree(directory, ignore_errors=True)
        staging_directory.rename(directory)
    return summary, entries


@contextmanager
def _create_temporary_sibling(directory: Path) -> Iterator[Path]:
    """Use a fixed name, so that the next run removes what a killed run left."""
    temporary_directory = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _copy_face_models(params: Params, directory: Path) -> FaceSettings:
    """Copy the weights into `directory`, so that DVC versions the exact files in use."""
    config = params.faces
    shutil.copyfile(fetch_weights(config.detector, "faces.detector"), directory / DETECTOR_FILE)
    shutil.copyfile(fetch_weights(config.embedder, "faces.embedder"), directory / EMBEDDER_FILE)
    return FaceSettings(
        detector_sha256=compute_file_sha256(directory / DETECTOR_FILE),
        confidence=config.confidence,
        min_size=config.min_size,
    )


def _write_shards(
    project: Project,
    samples: Sequence[Sample],
    entries: Sequence[ManifestEntry],
    directory: Path,
    previous_directory: Path,
    params: Params,
) -> tuple[list[ImageFaces], bytearray]:
    """Return the decoded images and their thumbnails, and mark the other entries as skipped."""
    config, faces, worker_count = params.preprocess, params.faces, get_cpu_count()
    detector_path = directory / DETECTOR_FILE if faces.enabled else None
    previous_shards = PreviousShards(
        previous_directory / SHARDS_DIRECTORY, config.shape, worker_count
    )
    settings = ExtractionSettings(
        config.shape, config.resize, config.crop, bool(config.near_duplicates)
    )
    pending = [pair for pair in zip(samples, entries, strict=True) if not pair[1].skipped]
    extractor = TensorExtractor(
        settings,
        FaceDetector(faces.confidence) if detector_path else None,
        compute_file_sha256(detector_path) if detector_path else None,
        Cache(project.get_state_directory("cache"), "cuts"),
        previous_shards,
    )
    results = extract_all(extractor, ((s.source, s.box) for s, _ in pending), detector_path)

    images, thumbnails, tensor_bytes = [], bytearray(), math.prod(config.shape)
    with (
        open_shard_writer(directory / SHARDS_DIRECTORY, config.shape, previous_shards) as shards,
        track_progress("Reading images", len(pending)) as advance,
    ):
        for (sample, entry), result in zip(pending, results, strict=True):
            advance(1)
            if isinstance(result, str):
                entry.skipped = result
                continue
            usable, rejection = (
                find_usable_faces(result, sample.box, config.crop, faces.min_size)
                if faces.enabled
                else ([0], None)
            )
            for i in usable:
                shards.add(
                    result.tensor_ids[i], result.pixels[i * tensor_bytes : (i + 1) * tensor_bytes]
                )
            tensors = [result.tensor_ids[i] for i in usable]
            boxes = [result.boxes[i] for i in usable] if result.boxes else []
            entry.sha256 = result.sha256
            entry.tensor = entry.labelled_tensor = next(iter(tensors), None)
            entry.box = boxes[0] if boxes and not faces.enabled else None
            images.append(ImageFaces(entry, tensors, boxes, result.image_size, rejection))
            thumbnails += result.thumbnails
    return images, thumbnails


def _group_and_split(
    entries: list[ManifestEntry],
    thumbnails: bytearray,
    params: Params,
    previous_assignments: SplitAssignments,
) -> None:
    hashes = [entry.sha256 or "" for entry in entries]
    if mode := params.preprocess.near_duplicates:
        labels = [entry.label or "" for entry in entries]
        hashes = group_duplicates(hashes, labels, thumbnails, include_edited=mode != "resized")
    for entry, group in zip(entries, hashes, strict=True):
        entry.group = group[:16]
    assign_splits(entries, params.preprocess, previous_assignments)


def _select_labelled_faces(
    project: Project, images: list[ImageFaces], directory: Path, params: Params
) -> None:
    # Slow to import, and only face models need it.
    from pipeline.features.extractor import load_face_extractor

    extractor = load_face_extractor(directory / EMBEDDER_FILE, project)
    shards = Shards(directory / SHARDS_DIRECTORY)
    min_unknown_threshold = get_min_unknown_threshold(
        directory / EMBEDDER_FILE, params.faces.min_unknown_threshold
    )
    select_faces(images, lambda tensors: extractor.embed(shards, tensors), min_unknown_threshold)
    extractor.log_usage("to choose between faces")


def _skip_untrainable_classes(entries: list[ManifestEntry]) -> set[str]:
    """Skip the images of classes without a training image, and return the other labels."""
    training_entries = (entry for entry in entries if entry.split == "train" and not entry.skipped)
    labels = {label for entry in training_entries for label in entry.label_names}
    for entry in entries:
        # A multi-label image is still an example for the other labels.
        if entry.labels is None and entry.label not in labels and not entry.skipped:
            entry.skipped = f"the class {entry.label} has no training image"
    return labels


def _describe_first_skipped(entries: Sequence[ManifestEntry]) -> str | None:
    return next((f"{entry.path} ({entry.skipped})" for entry in entries if entry.skipped), None)
