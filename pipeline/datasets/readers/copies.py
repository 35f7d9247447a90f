"""Multi-label samples from a layout that gives each file one label."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.artifacts.labels import NO_LABELS
from pipeline.datasets.samples import Sample
from serving.common.files import compute_file_sha256


def merge_copies(samples: Sequence[Sample]) -> list[Sample]:
    """Return the first of each set of identical files in a split, with the labels of all."""
    copies: dict[object, list[Sample]] = defaultdict(list)
    for index, sample in enumerate(samples):
        key: object = index
        if isinstance(sample.source, Path) and not sample.problem:
            with suppress(OSError):  # Decoding reports an unreadable file.
                key = compute_file_sha256(sample.source), sample.split, sample.box
        copies[key].append(sample)
    return [
        group[0].with_labels({s.label for s in group if s.label} - {NO_LABELS})
        if group[0].label
        else group[0]
        for group in copies.values()
    ]
