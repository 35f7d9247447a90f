"""The choice between a photo library's XMP face regions and the labels in its paths."""

import logging
from contextlib import suppress
from pathlib import Path

from pipeline.datasets.readers.csv_parser import NotATableError
from pipeline.datasets.readers.directories import read_path_labels
from pipeline.datasets.readers.dispatch import collect_labels
from pipeline.datasets.readers.format_detection import find_tables
from pipeline.datasets.readers.table import read_table
from pipeline.datasets.readers.xmp_regions import (
    has_matching_paths,
    has_one_person_per_path_label,
    read_region_samples,
)
from pipeline.datasets.samples import Sample, reject_label_variants
from pipeline.params.preprocess import Preprocess
from serving.errors import UserError
from serving.media.discovery import ImageScanner

logger = logging.getLogger(__name__)

_HINT_SAMPLE_COUNT = 50


def select_region_samples(root: Path, config: Preprocess, min_class_count: int) -> list[Sample]:
    """Return the named faces and unusable regions, or nothing if other labels take precedence."""
    if config.layout != "auto":
        return []
    files = [file for file in ImageScanner().find([root]) if not file.error]
    regions = read_region_samples(root, [file.path for file in files])
    # A model would learn its own errors from these, and score 100% on them.
    if regions.predicted_count:
        logger.info("Skipped %d names that `predict --xmp` wrote.", regions.predicted_count)
    samples = regions.confirmed
    if not (samples or regions.invalid) or _has_label_table(root, config):
        return []
    path_samples = read_path_labels(root, files, "folders")
    if len(collect_labels(samples)) < min_class_count:
        if samples or not collect_labels(path_samples):
            _log_unused_regions(samples, regions.invalid)
        return []
    with suppress(UserError):  # The paths of a photo library need not form a valid layout.
        path_samples = read_path_labels(root, files, "auto")
    if has_matching_paths(samples, path_samples):
        return []
    if has_one_person_per_path_label(samples, path_samples):
        logger.info("Ignoring the XMP face regions: the paths already group the images by person.")
        return []
    reject_label_variants(root, collect_labels(samples))
    logger.info(
        "Using %d named face regions in the XMP metadata of %d of %d images. "
        "For one directory per person instead, pass --set preprocess.layout=folders.",
        len(samples),
        len({sample.path for sample in samples}),
        len(files),
    )
    return sorted(samples + regions.invalid, key=lambda sample: sample.path)


def log_face_recipe_hint(root: Path) -> None:
    """Suggest a face model if a sample of the images has named face regions."""
    paths = [file.path for file in ImageScanner().find([root]) if not file.error]
    if read_region_samples(root, paths[:: len(paths) // _HINT_SAMPLE_COUNT + 1]).confirmed:
        logger.info("The images have named face regions. Only `--recipe faces` uses them.")


def _log_unused_regions(samples: list[Sample], invalid_samples: list[Sample]) -> None:
    if samples:
        logger.info("Ignoring the XMP face regions, which name only %s.", samples[0].label)
    for sample in invalid_samples[:1]:
        logger.info("Cannot use the XMP metadata of %s (%s).", sample.path, sample.problem)


def _has_label_table(root: Path, config: Preprocess) -> bool:
    for path in find_tables(root):
        with suppress(NotATableError):
            if collect_labels(read_table(path, config, root)):
                return True
    return False
