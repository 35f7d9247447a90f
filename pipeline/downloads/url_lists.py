"""Download of the images in URL lists, into one directory per class, with a failure report."""

import csv
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from pipeline.datasets.readers.url_lists import UrlEntry, read_url_list
from pipeline.datasets.subset import resolve_class_names
from pipeline.downloads.transfer import (
    DEFAULT_POLICY,
    Downloader,
    DownloadError,
    RetryPolicy,
    map_downloads,
)
from serving.common.file_names import to_directory_name
from serving.common.files import compute_file_sha256, write_atomically
from serving.common.progress import track_progress
from serving.errors import ImageError, UserError
from serving.limits import MAX_URL_IMAGE_BYTES
from serving.media.decoding import FORMATS, decode_image

FAILURE_REPORT_FILE = "failed-links.jsonl"

type DownloadFailure = tuple[UrlEntry, DownloadError]


@dataclass(frozen=True)
class DownloadSummary:
    image_count: int
    failure_counts: Counter[str]


def download_url_lists(
    list_paths: Sequence[Path],
    classes: Sequence[str] | None,
    directory: Path,
    policy: RetryPolicy = DEFAULT_POLICY,
    max_image_bytes: int = MAX_URL_IMAGE_BYTES,
) -> DownloadSummary:
    """Download the images missing from `directory`, so that a rerun retries only failures."""
    entries_by_list = {path: _read_labelled_entries(path) for path in list_paths}
    entries = [entry for list_entries in entries_by_list.values() for entry in list_entries]
    requested_labels = set(resolve_class_names(classes, {entry.label for entry in entries}))
    entries_by_stem: dict[Path, dict[str, UrlEntry]] = defaultdict(dict)
    for entry in entries:
        if entry.label in requested_labels:
            entries_by_stem[_get_image_stem(directory, entry)][entry.url] = entry
    existing_images = _index_images(directory)

    def download_from_any_url(downloader: Downloader, stem: Path) -> list[DownloadFailure]:
        """Return one failure per URL of the image, or none if any URL succeeded."""
        failures = []
        for entry in entries_by_stem[stem].values():
            if stem in existing_images and entry.sha256 in (
                None,
                compute_file_sha256(existing_images[stem]),
            ):
                return []
            try:
                _download_image(downloader, entry, stem, max_image_bytes)
                return []
            except DownloadError as error:
                # Drop the traceback, which would keep each failed response in memory.
                failures.append((entry, DownloadError(error.category, str(error))))
        return failures

    errors_by_entry: dict[UrlEntry, DownloadError] = {}
    image_count = 0
    with track_progress("Downloading images", len(entries_by_stem)) as advance:
        for failures in map_downloads(
            download_from_any_url, list(entries_by_stem), directory, policy
        ):
            errors_by_entry.update(failures)
            image_count += not failures
            advance(1)
    image_paths = _index_images(directory)
    for path, list_entries in entries_by_list.items():
        if any(entry.box for entry in entries):
            _write_boxes(directory / f"{path.stem}.boxes.tsv", list_entries, image_paths)
    _write_failure_report(
        directory / FAILURE_REPORT_FILE,
        [(entry, errors_by_entry[entry]) for entry in entries if entry in errors_by_entry],
    )
    for label in requested_labels:
        with suppress(OSError):  # rmdir removes only an empty directory.
            (directory / to_directory_name(label)).rmdir()
    return DownloadSummary(
        image_count, Counter(error.category for error in errors_by_entry.values())
    )


def _read_labelled_entries(path: Path) -> list[UrlEntry]:
    entries = read_url_list(path)
    if not entries:
        raise UserError(f"{path}: the URL list has a header but no rows")
    for entry in entries:
        if not entry.label:
            raise UserError(f"{path.parent / entry.where}: the label is empty")
    return entries


def _get_image_stem(directory: Path, entry: UrlEntry) -> Path:
    """Return the image's path without a suffix, which depends on the detected format."""
    name = entry.sha256 or hashlib.sha256(entry.url.encode()).hexdigest()
    return directory / to_directory_name(entry.label) / name[:16]


def _index_images(directory: Path) -> dict[Path, Path]:
    return {path.with_suffix(""): path for path in directory.glob("*/[0-9a-f]*.*")}


def _download_image(downloader: Downloader, entry: UrlEntry, stem: Path, max_bytes: int) -> None:
    temporary_path = downloader.download(entry.url, stem, entry.sha256, max_bytes)
    try:
        decode_image(temporary_path, min_side=1)
    except ImageError as error:
        temporary_path.unlink()
        raise DownloadError("not an image", str(error)) from error
    with Image.open(temporary_path, formats=FORMATS) as image:
        suffix = f".{image.format}".lower()
    temporary_path.replace(stem.with_suffix(suffix))


def _write_boxes(path: Path, entries: Sequence[UrlEntry], image_paths: dict[Path, Path]) -> None:
    """Write the entries of downloaded images, with the SHA-256 that preprocess matches on."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(("label", "url", "box", "sha256"))
        for entry in entries:
            if image_path := image_paths.get(_get_image_stem(path.parent, entry)):
                box = ",".join(map(str, entry.box or ()))
                writer.writerow(
                    (entry.label, entry.url, box, entry.sha256 or compute_file_sha256(image_path))
                )


def _write_failure_report(path: Path, failures: Sequence[DownloadFailure]) -> None:
    if not failures:
        path.unlink(missing_ok=True)
        return
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for entry, error in failures:
            row = {"where": entry.where, "label": entry.label, "url": entry.url}
            print(json.dumps(row | {"fault": error.category, "cause": str(error)}), file=file)
