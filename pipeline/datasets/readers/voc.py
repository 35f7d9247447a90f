"""Pascal VOC's per-class presence lists."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.artifacts.dataset import Split
from pipeline.datasets.readers.csv_parser import read_text
from pipeline.datasets.samples import MISSING_IMAGE, Sample, normalize_label
from pipeline.datasets.subset import resolve_class_names
from serving.errors import UserError

FILE_NAME = re.compile(r"(.+)_(trainval|test)\.txt")
LISTS_DIRECTORY = ("ImageSets", "Main")

_SPLIT_BY_IMAGE_SET: dict[str, Split] = {"trainval": "train", "test": "test"}
_PRESENT, _DIFFICULT = "1", "0"  # -1 means absent
_LINE = re.compile(r"([\w-]{1,60})[\s,;]+\+?(-1|0|1)")


def read_voc(
    root: Path, files: Sequence[Path], classes: Sequence[str] | None, *, multi_label: bool = False
) -> list[Sample]:
    """Ignore an image set whose files are all missing. A single set defines no splits.

    Without `multi_label`, an image is used only if it contains exactly one class. With it, a class
    that is flagged as difficult is ignored for that image, as in the VOC evaluation.
    """
    lists_by_image_set: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in files:
        label, _, image_set = path.stem.rpartition("_")
        lists_by_image_set[path.parents[2], image_set][normalize_label(label)] = path

    samples_by_set = {}
    for (directory, image_set), lists in lists_by_image_set.items():
        selected_lists = {label: lists[label] for label in resolve_class_names(classes, set(lists))}
        samples = []
        for image_id, (present, difficult) in sorted(_read_image_labels(selected_lists).items()):
            path = directory / "JPEGImages" / f"{image_id}.jpg"
            problem = None if path.exists() else MISSING_IMAGE
            sample = Sample(path.relative_to(root).as_posix(), path, problem=problem)
            if multi_label:
                samples.append(sample.with_labels(present, difficult))
            elif _is_exclusive(present, difficult):
                samples.append(replace(sample, label=present[0]))
        if any(not sample.problem for sample in samples):
            samples_by_set[directory, image_set] = samples
    if not samples_by_set:
        raise UserError(
            f"{files[0].parents[2] / 'JPEGImages'}: expected the listed images, and found none"
            + ("" if multi_label else " that contains exactly one class")
        )
    is_split = len({image_set for _, image_set in samples_by_set}) > 1
    return [
        replace(sample, split=_SPLIT_BY_IMAGE_SET[image_set] if is_split else None)
        for (_, image_set), samples in samples_by_set.items()
        for sample in samples
    ]


def find_exclusive_labels(lists: dict[str, Path]) -> dict[str, str]:
    """Return the label of each image that is present in one list and absent in the others."""
    return {
        image_id: present[0]
        for image_id, (present, difficult) in _read_image_labels(lists).items()
        if _is_exclusive(present, difficult)
    }


def _is_exclusive(present: list[str], difficult: list[str]) -> bool:
    return len(present) == 1 and not difficult


def _read_image_labels(lists: dict[str, Path]) -> dict[str, tuple[list[str], list[str]]]:
    """Return each image's present classes and its difficult classes."""
    flags = {label: _read_presence_flags(path) for label, path in lists.items()}
    longest_label = max(flags, key=lambda label: len(flags[label]))
    for label, class_flags in flags.items():
        if missing_ids := flags[longest_label].keys() - class_flags.keys():
            raise UserError(
                f"{lists[label]}: has no line for {min(missing_ids)}: "
                f"expected the same {len(flags[longest_label])} images "
                f"as in {lists[longest_label].name}"
            )
    return {
        image_id: (
            [label for label in flags if flags[label][image_id] == _PRESENT],
            [label for label in flags if flags[label][image_id] == _DIFFICULT],
        )
        for image_id in flags[longest_label]
    }


def _read_presence_flags(path: Path) -> dict[str, str]:
    flags: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        match = _LINE.fullmatch(line.strip())
        if not match:
            raise UserError(
                f"{path}, line {line_number}: expected an image id and 1, 0 or -1, "
                f"not {line[:40]!r}"
            )
        if flags.setdefault(match[1], match[2]) != match[2]:
            raise UserError(f"{path}, line {line_number}: {match[1]} has a different flag above")
    if not flags:
        raise UserError(f"{path}: empty: expected a line for each image")
    return flags
