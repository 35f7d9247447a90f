"""URL lists such as FaceScrub's: a label, a URL, and optionally a box and a SHA-256."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.datasets.boxes import match_box, parse_box
from pipeline.datasets.readers.csv_parser import (
    BOX_HEADERS,
    LABEL_HEADERS,
    NotATableError,
    read_rows,
)
from pipeline.datasets.samples import MISSING_IMAGE, Sample, normalize_label, reject_label_variants
from serving.common.files import compute_file_sha256
from serving.common.geometry import Box
from serving.common.parallel import get_cpu_count, map_in_order
from serving.errors import UserError
from serving.media.discovery import InputFile

_COLUMNS = {
    "url": ("url", "imageurl", "photourl", "link"),
    "label": LABEL_HEADERS,
    "box": BOX_HEADERS,
    "sha256": ("sha256",),
}
_FACESCRUB_HEADER = ("name", "image_id", "face_id", "url", "bbox", "sha256")
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class UrlEntry:
    where: str  # the list's name and the line number; a key of failed-links.jsonl
    label: str
    url: str
    box: Box | None = None
    sha256: str | None = None


def read_url_list(path: Path) -> list[UrlEntry]:
    """Return the entries, or raise NotATableError if `path` is not a URL list."""
    entries = []
    for line_number, values, *_ in read_rows(path, _COLUMNS, infer_header=_infer_header):
        location = f"{path.name}, line {line_number}"
        box = parse_box(values["box"], f"{path}, line {line_number}")
        label, sha256 = normalize_label(values["label"]), values["sha256"].lower()
        if sha256 and not _SHA256.fullmatch(sha256):
            raise UserError(
                f"{path}, line {line_number}: expected a SHA-256 of 64 hex digits, "
                f"not {sha256[:70]!r}"
            )
        entries.append(UrlEntry(location, label, values["url"], box, sha256 or None))
    reject_label_variants(path, {entry.label for entry in entries})
    return entries


def has_boxes(path: Path) -> bool:
    """Return whether `path` is a URL list with boxes and hashes. Others only record sources."""
    try:
        rows = read_rows(path, _COLUMNS, infer_header=_infer_header)
        return any(row.values["box"] and row.values["sha256"] for row in rows)
    except NotATableError:
        return False


def match_url_entries(
    root: Path, entries: Sequence[UrlEntry], files: Sequence[InputFile]
) -> list[Sample]:
    """Match entries to files by SHA-256, so that renamed files match and modified ones do not."""
    hashes = list(map_in_order(_try_compute_sha256, files, get_cpu_count()))
    files_by_hash = dict(zip(hashes[::-1], files[::-1], strict=True))
    samples = []
    for entry in {(e.sha256 or e.url, e.label, e.box): e for e in entries}.values():
        if entry.sha256 and entry.sha256 in files_by_hash:
            path = files_by_hash[entry.sha256].path
            problem = None if entry.label else f"{entry.where}: the label is empty"
            name = path.relative_to(root).as_posix()
            samples.append(Sample(name, path, entry.label or None, None, problem, entry.box))
        else:
            samples.append(Sample(entry.where, b"", entry.label, problem=MISSING_IMAGE))
    listed_hashes = {entry.sha256 for entry in entries} - {None}
    for file, sha256 in zip(files, hashes, strict=True):
        if sha256 not in listed_hashes:
            problem = file.error or "its SHA-256 is in no list: the file was modified or added"
            name = file.path.relative_to(root).as_posix()
            samples.append(Sample(name, file.path, problem=problem))
    return samples


def _infer_header(cells: list[str]) -> Sequence[str] | None:
    """Recognize a FaceScrub row: excerpts of its lists are distributed without the header."""
    if len(cells) < len(_FACESCRUB_HEADER):
        return None
    # Two of three checks suffice, so that an invalid first row is reported, not read as a title.
    checks = ("://" in cells[3], match_box(cells[4]), _SHA256.fullmatch(cells[5].lower()))
    return _FACESCRUB_HEADER if sum(map(bool, checks)) >= 2 else None


def _try_compute_sha256(file: InputFile) -> str | None:
    try:
        return compute_file_sha256(file.path) if file.path.is_file() else None
    except OSError:
        return None
