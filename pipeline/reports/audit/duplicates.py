"""Find groups of duplicate images, and classify each group by its effect on training."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from pipeline.artifacts.dataset import ManifestEntry
from pipeline.datasets.preprocessing.data_warnings import find_label_conflicts

# In descending order of severity.
DuplicateKind = Literal["two_labels", "leak", "duplicate"]


class DuplicateGroup(NamedTuple):
    kind: DuplicateKind
    entries: list[ManifestEntry]


def find_duplicate_groups(entries: Sequence[ManifestEntry]) -> list[DuplicateGroup]:
    """Return the groups in descending order of severity."""
    entries_by_group: dict[str, list[ManifestEntry]] = defaultdict(list)
    for entry in entries:
        if entry.group:
            entries_by_group[entry.group].append(entry)
    conflicting_ids = {members[0].group for members in find_label_conflicts(entries)}
    groups = []
    for group_id, members in entries_by_group.items():
        if group_id in conflicting_ids:
            groups.append(DuplicateGroup("two_labels", members))
        # Preprocess sets the split to None for a duplicate of an image that the user held out.
        elif len({entry.split for entry in members}) > 1:
            groups.append(DuplicateGroup("leak", members))
        # An image of two people is valid once under each label.
        elif len({entry.label for entry in members}) < len(members):
            groups.append(DuplicateGroup("duplicate", members))
    return sorted(groups, key=lambda group: get_args(DuplicateKind).index(group.kind))
