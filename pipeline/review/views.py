"""The page's views. Each divides some of the items into groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from pipeline.artifacts.labels import format_labels
from pipeline.review.items import Item

type ViewName = Literal["clusters", "predictions", "next", "issues", "labelled"]
# The indices of each group's items, by group id. Both are in display order.
type Groups = dict[str, list[int]]

UNCLUSTERED = "unclustered"


def group_items(items: Sequence[Item], order: Sequence[int], view: ViewName) -> Groups:
    """`order` has the indices of `items` by ascending score."""
    groups: Groups = defaultdict(list)
    get_group = _GROUP_FUNCTIONS[view]
    for index in order:
        if group := get_group(items[index]):
            groups[group].append(index)
    if "next" in groups and view == "next":
        groups[view].sort(key=lambda index: items[index].priority or 0)
    if view == "clusters":
        # A cluster keeps its position as it changes, and a part that is split off follows it.
        def get_position(name: str) -> tuple[bool, float, bool]:
            origin = items[groups[name][-1]].cluster
            return name == UNCLUSTERED, int(origin) if origin else math.inf, name != origin

        return {name: groups[name] for name in sorted(groups, key=get_position)}
    return dict(sorted(groups.items(), key=lambda pair: pair[0].casefold()))


def _get_cluster(item: Item) -> str | None:
    if not item.is_pending or _get_predicted_label(item):
        return None
    return item.state.manual_cluster or item.cluster or UNCLUSTERED


def _get_predicted_label(item: Item) -> str | None:
    """Moving an item to a cluster rejects its prediction."""
    suggestion = item.suggestion
    if suggestion and suggestion.is_accepted and item.is_pending and not item.state.manual_cluster:
        return format_labels(suggestion.labels)
    return None


def _get_queue(item: Item) -> str | None:
    return "next" if item.priority is not None and item.is_pending else None


def _get_issue_list(item: Item) -> str | None:
    is_open = item.sample_key and item.suggestion and not item.state.is_issue_dismissed
    return "issues" if is_open and item.state.sample else None


def _get_label(item: Item) -> str | None:
    return item.state.sample.label if item.state.sample else None


_GROUP_FUNCTIONS: dict[ViewName, Callable[[Item], str | None]] = {
    "clusters": _get_cluster,
    "predictions": _get_predicted_label,
    "next": _get_queue,
    "issues": _get_issue_list,
    "labelled": _get_label,
}
VIEW_NAMES = tuple(_GROUP_FUNCTIONS)
