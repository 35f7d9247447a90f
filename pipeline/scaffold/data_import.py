"""Import of a user's images into a new project. The source files are only read."""

import csv
import logging
import os
import shutil
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from dvc_objects.fs.system import reflink

from pipeline.datasets.readers.archives import is_archive
from pipeline.datasets.readers.csv_parser import TABLE_SUFFIXES
from pipeline.datasets.readers.dispatch import (
    collect_labels,
    read_samples,
    reject_url_list,
    require_classes,
)
from pipeline.datasets.readers.format_detection import (
    extract_archives,
    find_format_files,
    find_tables,
)
from pipeline.datasets.readers.table import read_table
from pipeline.datasets.samples import Sample
from pipeline.datasets.subset import select_subset
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.region_import import log_face_recipe_hint, select_region_samples
from serving.common.progress import track_progress
from serving.errors import ImageError, UserError
from serving.media.decoding import decode_image
from serving.media.discovery import ImageScanner

logger = logging.getLogger(__name__)

_LABEL_TABLE_FILE = "labels.csv"
_SIZE_SAMPLE_COUNT = 50
_MIN_SIDE = 16
_MAX_LOGGED_ERRORS = 10


@dataclass(frozen=True)
class ImportPlan:
    """The samples and files to copy into data/."""

    samples: list[Sample]
    files: dict[str, Path]  # source paths, keyed by their path relative to data/
    table_rows: Sequence[tuple[str, ...]] | None = None  # of the label table to generate
    temporary_directory: TemporaryDirectory[str] | None = None  # keeps extracted files alive

    @property
    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())


def inspect_data(
    data: Path, config: Preprocess, min_class_count: int = 2, *, has_faces: bool | None = None
) -> ImportPlan:
    """Read the labels in `data`, so that an invalid layout is rejected before any copy.

    With `has_faces`, XMP face regions can give the labels. If it is False, they cause a hint.
    """
    if not data.exists():
        raise UserError(f"{data}: no such file or directory")
    if data.is_file() and data.suffix.lower() in TABLE_SUFFIXES:
        table_samples = _read_standalone_table(data, config)
        return _plan_table_import(
            data,
            table_samples,
            _select_and_validate_samples(data, table_samples, config, min_class_count),
        )
    if not data.is_dir() and not is_archive(data):
        raise UserError(
            f"{data}: expected a directory of images, a zip or tar file, or a CSV table"
        )
    temporary_directory = TemporaryDirectory(prefix="facecli-")
    with extract_archives(data, Path(temporary_directory.name)) as root:
        if has_faces and (regions := select_region_samples(root, config, min_class_count)):
            samples = _select_and_validate_samples(root, regions, config, min_class_count)
            plan = _plan_table_import(root / _LABEL_TABLE_FILE, regions, samples)
            return replace(plan, temporary_directory=temporary_directory)
        if has_faces is False:
            log_face_recipe_hint(root)
        samples = _select_and_validate_samples(
            root, read_samples(root, config), config, min_class_count
        )
    return ImportPlan(samples, _list_data_files(root), temporary_directory=temporary_directory)


def estimate_image_side(samples: Sequence[Sample], max_side: int) -> int:
    """Return the median longer side, at most `max_side`. Upscaling would only add cost."""
    sides = []
    for sample in samples[:: len(samples) // _SIZE_SAMPLE_COUNT + 1]:
        with suppress(ImageError):
            sides.append(max(decode_image(sample.source, max_side).full_size))
    return min(max_side, max(_MIN_SIDE, statistics.median_high(sides or [max_side])))


def copy_images(plan: ImportPlan, data_directory: Path) -> None:
    with track_progress("Copying images", len(plan.files)) as advance:
        for name, source in plan.files.items():
            (data_directory / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                reflink(str(source), str(data_directory / name))
            except OSError:
                shutil.copyfile(source, data_directory / name)
            advance(1)
    if plan.table_rows is not None:
        with (data_directory / _LABEL_TABLE_FILE).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("path", "label", "split", "box"), *plan.table_rows])


def _read_standalone_table(table: Path, config: Preprocess) -> list[Sample]:
    table_samples: list[Sample] = []
    try:
        table_samples = read_table(table, config)
    finally:
        if not collect_labels(table_samples):
            reject_url_list(table)
    return table_samples


def _select_and_validate_samples(
    data: Path, samples: list[Sample], config: Preprocess, min_class_count: int
) -> list[Sample]:
    samples, notes = select_subset(list(map(_flag_unreadable_sample, samples)), config)
    errors = [f"{sample.path} ({sample.problem})" for sample in samples if sample.problem]
    if len(labels := collect_labels(samples)) < min_class_count:
        require_classes(labels, data, next(iter(errors), None))
    for error in errors[:_MAX_LOGGED_ERRORS]:
        logger.info("Skipped: %s", error)
    if len(errors) > _MAX_LOGGED_ERRORS:
        logger.info("Skipped %d more files.", len(errors) - _MAX_LOGGED_ERRORS)
    for note in notes:
        logger.info("%s", note)
    return samples


def _list_data_files(root: Path) -> dict[str, Path]:
    """List files that `preprocess:` excludes too, so that its keys can be changed later."""
    image_paths = (file.path for file in ImageScanner().find([root]))
    paths = chain(image_paths, find_tables(root), *find_format_files(root).values())
    return {os.path.relpath(path, root): path for path in sorted(paths) if _is_readable(path)}


def _plan_table_import(
    table: Path, table_samples: list[Sample], samples: list[Sample]
) -> ImportPlan:
    """Plan to copy only the listed images, with paths relative to their common ancestor."""
    readable_samples = [
        (sample, Path(os.path.abspath(sample.source)))  # noqa: PTH100 (keeps symlink names)
        for sample in table_samples
        if not sample.problem and isinstance(sample.source, Path) and _is_readable(sample.source)
    ]
    table_directory = os.path.abspath(table.parent)  # noqa: PTH100
    root = os.path.commonpath([table_directory, *(path.parent for _, path in readable_samples)])
    files = {path.relative_to(root).as_posix(): path for _, path in readable_samples}
    rows = [
        (
            path.relative_to(root).as_posix(),
            sample.label_cell,
            sample.split or "",
            sample.face_box_text,
        )
        for sample, path in readable_samples
    ]
    return ImportPlan(samples, files, rows)


def _flag_unreadable_sample(sample: Sample) -> Sample:
    """Mark an unreadable file now: it is not copied, so preprocess cannot report it."""
    source = sample.source
    if sample.problem or not isinstance(source, Path) or _is_readable(source):
        return sample
    return replace(sample, problem="unreadable file or broken symlink")


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (Path.is_file can raise)
