"""Selection of the reader for a data directory."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.readers.casia import read_casia
from pipeline.datasets.readers.cifar import read_cifar
from pipeline.datasets.readers.copies import merge_copies
from pipeline.datasets.readers.csv_parser import NotATableError, NotTextError
from pipeline.datasets.readers.directories import read_path_labels
from pipeline.datasets.readers.format_detection import find_format_files, find_tables
from pipeline.datasets.readers.idx import read_idx
from pipeline.datasets.readers.names_file import NAMES_FILE, apply_names_file
from pipeline.datasets.readers.table import find_one_hot_columns, read_table
from pipeline.datasets.readers.url_lists import (
    UrlEntry,
    has_boxes,
    match_url_entries,
    read_url_list,
)
from pipeline.datasets.readers.voc import read_voc
from pipeline.datasets.samples import Sample, is_multi_label, reject_label_variants
from pipeline.params.preprocess import Preprocess
from serving.errors import UserError
from serving.media.discovery import ImageScanner

logger = logging.getLogger(__name__)

_FORMAT_LAYOUTS = ("idx", "cifar", "casia", "voc")
_EXPECTED_FILES = {
    "idx": "files such as train-images-idx3-ubyte.gz",
    "cifar": "files such as data_batch_1",
    "casia": "casia_training.pickle",
    "voc": "lists such as ImageSets/Main/cat_trainval.txt",
    "urls": "list with label, url, box and sha256 columns",
    "table": "CSV file",
}


def read_samples(root: Path, config: Preprocess) -> list[Sample]:
    """Return every image under `root`, with its label or the reason that it has none."""
    samples = _read_layout(root, config)
    return merge_copies(samples) if config.multi_label and not is_multi_label(samples) else samples


def _read_layout(root: Path, config: Preprocess) -> list[Sample]:
    if not root.is_dir():
        raise _build_no_images_error(root)
    formats = find_format_files(root) if config.layout in ("auto", *_FORMAT_LAYOUTS) else {}
    if config.layout != "auto":
        formats = {name: files for name, files in formats.items() if name == config.layout}
    if len(formats) > 1:
        raise UserError(
            f"{root}: holds several layouts: set preprocess.layout to {' or '.join(formats)}"
        )
    if "casia" in formats:
        return read_casia(_select_top_directory(formats["casia"]))
    if "idx" in formats:
        return read_idx(_select_top_directory(formats["idx"]))
    if "cifar" in formats:
        return read_cifar(_select_top_directory(formats["cifar"]))
    if "voc" in formats:
        return read_voc(root, formats["voc"], config.classes, multi_label=bool(config.multi_label))
    if config.layout in _FORMAT_LAYOUTS:
        raise _build_layout_error(root, config)
    return _read_image_files(root, config)


def reject_url_list(path: Path) -> None:
    """Raise UserError if `path` is a URL list, whose images must be downloaded first."""
    with suppress(NotATableError):
        if read_url_list(path):
            raise UserError(f"{path}: lists URLs: download them with `facecli data get {path}`")


def collect_labels(samples: Sequence[Sample]) -> set[str]:
    return {label for sample in samples if not sample.problem for label in sample.label_names}


def require_classes(labels: set[str], origin: Path, problem: str | None) -> None:
    """Raise UserError for fewer than two labels. `problem` describes one skipped file."""
    if len(labels) < 2:
        summary = f"only one class ({next(iter(labels))})" if labels else "no labelled images"
        example = f" Skipped, for example: {problem}." if problem else ""
        raise UserError(
            f"{origin}: found {summary}, but two classes are required: use one directory "
            f"per class, file names such as cat.12.jpg, or a table of paths and labels.{example}"
        )


def _read_image_files(root: Path, config: Preprocess) -> list[Sample]:
    scanner, text_files = ImageScanner(), find_tables(root)
    files = list(scanner.find([root]))
    if not any(file.error is None for file in files):
        for path in text_files:
            reject_url_list(path)
        raise _build_no_images_error(root)
    if config.layout in ("auto", "urls") and any(map(has_boxes, text_files)):
        return match_url_entries(root, _read_url_lists(text_files), files)
    if config.layout == "urls":
        raise _build_layout_error(root, config)
    if scanner.skipped_suffixes.total() > len(text_files):
        logger.info(scanner.format_skipped_files())

    path_samples = read_path_labels(root, files, config.layout)
    for path in text_files:
        if path.name == NAMES_FILE and config.layout == "auto":
            path_samples = apply_names_file(path_samples, path)
    tables = {}
    if config.layout not in ("folders", "names"):
        tables = _read_label_tables(root, text_files, config, collect_labels(path_samples))
    if not tables:
        reject_label_variants(root, collect_labels(path_samples))
        return path_samples
    ((table, table_samples),) = tables.items()
    if config.layout == "auto":
        _reject_attribute_table(table, table_samples, path_samples, config)
        _reject_label_mismatch(table, table_samples, path_samples)
    return _add_unlisted_images(table, table_samples, path_samples)


def _build_no_images_error(root: Path) -> UserError:
    return UserError(f"{root}: no images found: expected one directory of images per class")


def _build_layout_error(root: Path, config: Preprocess) -> UserError:
    expected = _EXPECTED_FILES[config.layout]
    return UserError(f"{root}: preprocess.layout is {config.layout}, but found no {expected}")


def _select_top_directory(files: list[Path]) -> list[Path]:
    """Return the topmost files: some copies of MNIST repeat each file in a subdirectory."""
    depth = min(len(path.parts) for path in files)
    directories = sorted({path.parent for path in files if len(path.parts) == depth})
    if len(directories) > 1:
        raise UserError(f"{directories[0]} and {directories[1]} each contain a dataset: keep one")
    return [path for path in files if path.parent == directories[0]]


def _read_url_lists(text_files: list[Path]) -> list[UrlEntry]:
    entries = []
    for path in text_files:
        try:
            entries += read_url_list(path)
        except NotTextError as error:
            logger.warning("Skipped %s", error)
        except NotATableError:
            continue
    return entries


def _read_label_tables(
    root: Path, text_files: list[Path], config: Preprocess, path_labels: set[str]
) -> dict[Path, list[Sample]]:
    """Return the single label table, or none if the paths give the labels."""
    tables, table_error = {}, None
    for path in text_files:
        try:
            tables[path] = read_table(path, config, root)
        except NotATableError as error:
            # A .txt file is more often free text than a malformed table.
            if path.suffix.lower() != ".txt" or config.layout == "table" or len(path_labels) < 2:
                table_error = (
                    table_error if table_error and path.suffix.lower() == ".txt" else error
                )
            if isinstance(error, NotTextError) and path.suffix.lower() != ".txt":
                raise  # It may hold labels that differ from the directory names.
    if len(tables) > 1:
        names = " and ".join(table.name for table in tables)
        raise UserError(f"{root}: {names} are both label tables: merge them, or keep one")
    if not tables and (config.layout == "table" or (table_error and len(path_labels) < 2)):
        raise table_error or _build_layout_error(root, config)
    if table_error and not tables:
        logger.info("Using the labels in the paths. Skipped %s", table_error)
    return tables


def _reject_attribute_table(
    table: Path, table_samples: list[Sample], path_samples: list[Sample], config: Preprocess
) -> None:
    """Beside class directories, binary columns may be attributes rather than the labels."""
    directory_names = {name for s in path_samples for name in s.path.split("/")[:-1]}
    path_labels = collect_labels(path_samples) & directory_names
    if (
        len(path_labels) > 1
        and not config.multi_label
        and path_labels.isdisjoint(collect_labels(table_samples))
        and find_one_hot_columns(table, config)
    ):
        raise UserError(
            f"{table}: both its binary columns and the directories may give the labels: "
            "set preprocess.layout to table or folders"
        )


def _reject_label_mismatch(
    table: Path, table_samples: list[Sample], path_samples: list[Sample]
) -> None:
    def collect_pairs(samples: list[Sample]) -> set[tuple[str, str]]:
        return {(s.path, label) for s in samples if not s.problem for label in s.label_names}

    mismatches = collect_pairs(table_samples) ^ collect_pairs(path_samples)
    if is_multi_label(table_samples):  # A path can give only one of an image's labels.
        mismatches &= collect_pairs(path_samples)
    if mismatches and collect_labels(table_samples) & collect_labels(path_samples):
        path, _ = min(mismatches)
        raise UserError(
            f"{table}: the table's label and the path's label differ for {path}: "
            "set preprocess.layout to table, folders or names"
        )


def _add_unlisted_images(
    table: Path, table_samples: list[Sample], path_samples: list[Sample]
) -> list[Sample]:
    # An image outside the directory would be used for training without being versioned.
    outside_reason = "outside the data directory: pass the table itself to `facecli init --data`"
    splits = {sample.path: sample.split for sample in path_samples}
    listed_paths = {sample.path for sample in table_samples}
    return [
        replace(sample, problem=outside_reason)
        if sample.path.startswith("../")
        else replace(sample, split=sample.split or splits.get(sample.path))
        for sample in table_samples
    ] + [
        Sample(sample.path, sample.source, problem=f"not listed in {table.name}")
        for sample in path_samples
        if sample.path not in listed_paths
    ]
