"""Stratified splits that keep duplicates together and are stable when images are added.

A hash alone cannot stratify a small class, so splits.json records each image's split.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from pipeline.artifacts.dataset import ManifestEntry, Split
from pipeline.params.preprocess import Preprocess
from serving.common.files import compute_cache_key, write_atomically
from serving.errors import UserError

SplitAssignments = dict[str, Split]

SPLITS: tuple[Split, ...] = get_args(Split)
_FORMAT_VERSION = 1
_KEY_LENGTH = 16
# A class with at least this many groups contributes at least one to the split.
_MIN_CLASS_SIZE: dict[Split, int] = {"validation": 3, "test": 4}


def assign_splits(
    entries: Sequence[ManifestEntry], config: Preprocess, previous_assignments: SplitAssignments
) -> None:
    """Set every entry's split. A predefined `train` entry may move to a missing split."""
    predefined_splits = {entry.split for entry in entries}
    fractions: dict[Split, float] = {"validation": config.validation, "test": config.test}
    fractions = {
        split: fraction
        for split, fraction in fractions.items()
        if fraction and split not in predefined_splits
    }

    groups: dict[str | None, list[ManifestEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.group].append(entry)
    groups_by_label: dict[str, list[list[ManifestEntry]]] = defaultdict(list)
    for duplicates in groups.values():
        if not _apply_predefined_split(duplicates):
            names = [entry.label_names or ("",) for entry in duplicates]
            for label in min(names) if _has_label_conflict(duplicates) else set().union(*names):
                groups_by_label[label].append(duplicates)
    # Iterative stratification: the rarest label is split first, and an image with several labels
    # then counts toward the quota of each.
    assignments = dict(previous_assignments)
    for label in sorted(groups_by_label, key=lambda label: (len(groups_by_label[label]), label)):
        _assign_class_splits(groups_by_label[label], fractions, config.seed, assignments)


def _has_label_conflict(duplicates: list[ManifestEntry]) -> bool:
    """Return whether labels differ, other than between the boxed faces of one image."""
    if len({entry.label for entry in duplicates}) == 1:
        return False
    labels_by_image: dict[str | None, set[str | None]] = defaultdict(set)
    labels_by_tensor: dict[str | None, set[str | None]] = defaultdict(set)
    for entry in duplicates:
        labels_by_image[entry.sha256].add(entry.label)
        labels_by_tensor[entry.tensor].add(entry.label)
    return len(set(map(frozenset, labels_by_image.values()))) > 1 or any(
        len(labels) > 1 for labels in labels_by_tensor.values()
    )


def _apply_predefined_split(duplicates: list[ManifestEntry]) -> bool:
    """Keep a predefined held-out image and skip its duplicates. Return False if there is none."""
    held_out = max(duplicates, key=lambda entry: SPLITS.index(entry.split or "train"))
    if held_out.split in (None, "train"):
        return False
    for entry in duplicates:
        if entry.split != held_out.split:
            entry.skipped = f"duplicate of {held_out.path} ({held_out.split} split)"
            entry.split = None
    return True


def _assign_class_splits(
    groups: list[list[ManifestEntry]],
    fractions: Mapping[Split, float],
    seed: int,
    assignments: SplitAssignments,
) -> None:
    """Fill each split's quota with the groups that `assignments` lacks, and add them to it."""
    counts: Counter[Split] = Counter()

    def assign_group(duplicates: list[ManifestEntry], split: Split) -> None:
        counts[split] += 1
        for entry in duplicates:
            entry.split = assignments[_get_assignment_key(entry)] = split

    unassigned = []
    for duplicates in groups:
        previous_splits = {assignments.get(_get_assignment_key(entry)) for entry in duplicates}
        # A group can span several previous splits. The first in SPLITS order cannot leak.
        split = next(
            (s for s in SPLITS if s in previous_splits and (s == "train" or s in fractions)), None
        )
        if _has_label_conflict(duplicates):
            assign_group(duplicates, "train")  # Conflicting labels cannot be scored.
        elif split:
            assign_group(duplicates, split)
        else:
            unassigned.append(duplicates)
    unassigned.sort(key=lambda duplicates: compute_cache_key(seed, duplicates[0].group))

    if not counts["train"]:
        # Every class needs at least one training group.
        first = next(
            (duplicates for duplicates in unassigned or groups if duplicates[0].tensor),
            (unassigned or groups)[0],
        )
        unassigned = [duplicates for duplicates in unassigned if duplicates is not first]
        assign_group(first, "train")
    target_counts = {
        split: max(round(fraction * len(groups)), len(groups) >= _MIN_CLASS_SIZE[split])
        for split, fraction in fractions.items()
    }
    for duplicates in unassigned:
        unfilled_splits = [split for split in target_counts if counts[split] < target_counts[split]]
        assign_group(
            duplicates,
            min(unfilled_splits, key=lambda s: counts[s] / target_counts[s], default="train"),
        )


def read_split_assignments(path: Path, config: Preprocess) -> SplitAssignments:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _FORMAT_VERSION:
            raise UserError(
                f"{path}: format version {stored['version']} is newer than the supported "
                f"version {_FORMAT_VERSION}: upgrade facecli"
            )
        if stored["settings"] != _get_split_settings(config):
            return {}
        return {key: split for split in SPLITS for key in stored[split]}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path}: corrupt: restore it with Git, or delete it to reassign the splits"
        ) from error


def write_split_assignments(
    path: Path, config: Preprocess, entries: Sequence[ManifestEntry]
) -> None:
    stored: dict[str, object] = {
        "version": _FORMAT_VERSION,
        "settings": _get_split_settings(config),
    }
    for split in SPLITS:
        stored[split] = sorted(
            {_get_assignment_key(entry) for entry in entries if entry.split == split}
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(stored, indent=1) + "\n")


def _get_assignment_key(entry: ManifestEntry) -> str:
    return (entry.sha256 or "")[:_KEY_LENGTH]


def _get_split_settings(config: Preprocess) -> dict[str, float]:
    return {"validation": config.validation, "test": config.test, "seed": config.seed}
