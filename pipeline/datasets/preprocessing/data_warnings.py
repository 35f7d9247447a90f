"""Warnings about properties of the data that affect the validity of scores."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pipeline.artifacts.dataset import ManifestEntry

_MAX_LISTED_NAMES = 5


def collect_data_warnings(entries: Sequence[ManifestEntry]) -> list[str]:
    usable = [entry for entry in entries if not entry.skipped]
    labels = _collect_labels(entry for entry in usable if entry.split == "train")
    warnings = []
    if excluded := _collect_labels(entries) - labels:
        warnings.append(f"Classes excluded for lack of a training image: {_join_names(excluded)}.")
    for split in ("validation", "test"):
        if missing := labels - _collect_labels(entry for entry in usable if entry.split == split):
            warnings.append(f"Classes with no {split} images: {_join_names(missing)}.")
    conflicts = [
        " = ".join(f"{entry.path} ({entry.label})" for entry in duplicates[:3])
        for duplicates in find_label_conflicts(entries)
    ]
    if conflicts:
        warnings.append(f"Duplicates with two labels: {_join_names(conflicts)}.")
    return warnings


def find_label_conflicts(entries: Sequence[ManifestEntry]) -> list[list[ManifestEntry]]:
    """Return the duplicate groups that have more than one label."""
    # An image of several people can validly have one label per face.
    groups: dict[tuple[str | None, object], list[ManifestEntry]] = defaultdict(list)
    for entry in entries:
        if entry.labelled_tensor and not entry.skipped:
            groups[entry.group, entry.box and entry.labelled_tensor].append(entry)
    return [g for g in groups.values() if len(g) > 1 and len({entry.label for entry in g}) > 1]


def _collect_labels(entries: Iterable[ManifestEntry]) -> set[str]:
    return {label for entry in entries for label in entry.label_names}


def _join_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    omitted_count = len(ordered) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(ordered[:_MAX_LISTED_NAMES]) + suffix
