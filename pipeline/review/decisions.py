"""The decisions that the page sends, and the changes that each makes."""

import uuid
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from pipeline.artifacts.labels import format_labels
from pipeline.review.items import Change, Item, ItemState
from pipeline.review.loading import ReviewData
from pipeline.review.ranking import bisect_cluster
from pipeline.review.views import UNCLUSTERED, Groups, ViewName
from serving.errors import UserError

_MAX_LABELS = 1000


class Decision(BaseModel):
    model_config = ConfigDict(extra="forbid")

    revision: str  # of the page on which it was made
    action: Literal["label", "confirm", "dismiss", "split", "merge"]
    view: ViewName
    group: str
    item_ids: list[int] | None = None  # None: the whole group
    labels: list[str] = Field([], max_length=_MAX_LABELS)  # for `label`
    target_group: str | None = None  # for `merge`


def plan_changes(
    data: ReviewData, groups: Groups, decision: Decision, known_labels: set[str]
) -> tuple[list[Change], str]:
    """Return the changes and their description. `groups` are those of the decision's view."""
    members = groups.get(decision.group, [])
    ids = members if decision.item_ids is None else sorted(set(decision.item_ids))
    if not ids or not set(members).issuperset(ids):
        raise UserError(f"item_ids must be a nonempty subset of group {decision.group!r}")
    items = [data.items[index] for index in ids]
    match decision.action, decision.view:
        case "label", _:
            labels = data.layout.resolve_labels(decision.labels, known_labels)
            states = [_get_labelled_state(data, item, labels) for item in items]
            description = f"Labelled {_format_count(items)} as {format_labels(labels)}"
        case "confirm", "predictions" | "next" | "issues":
            states = [_get_confirmed_state(data, item) for item in items]
            description = f"Accepted the suggestion for {_format_count(items)}"
        case "dismiss", "issues":
            states = [item.state._replace(is_issue_dismissed=True) for item in items]
            description = f"Kept the label of {_format_count(items)}"
        case "dismiss", _:
            states = [item.state._replace(sample=None, is_dismissed=True) for item in items]
            description = f"Dismissed {_format_count(items)}"
        case "split", "clusters" | "predictions":
            if decision.view == "clusters" and len(ids) == len(members):
                items = _select_smaller_part(data, ids)
            states = _get_moved_states(items, _create_cluster_id())
            description = f"Moved {_format_count(items)} to a new cluster"
        case "merge", "clusters" if decision.target_group in groups.keys() - {
            decision.group,
            UNCLUSTERED,
        }:
            description = f"Merged {_format_count(items)} into another cluster"
            # An automatic cluster's id changes with the library, so its items are recorded too.
            targets = [data.items[index] for index in groups[decision.target_group or ""]]
            items += targets
            states = _get_moved_states(
                items, targets[0].state.manual_cluster or _create_cluster_id()
            )
        case _:
            raise UserError(f"{decision.action} does not apply to this group of {decision.view}")
    changes = map(Change, items, [item.state for item in items], states, strict=True)
    return [change for change in changes if change.before != change.after], description


def _get_labelled_state(data: ReviewData, item: Item, labels: tuple[str, ...]) -> ItemState:
    """A label that the user has checked is not raised as an issue again."""
    is_checked = item.state.is_issue_dismissed or bool(item.sample_key and item.suggestion)
    return ItemState(data.layout.assign_labels(item, labels), is_issue_dismissed=is_checked)


def _get_confirmed_state(data: ReviewData, item: Item) -> ItemState:
    if not item.suggestion:
        raise UserError(f"{item.source.name} has no suggested label")
    return _get_labelled_state(data, item, item.suggestion.labels)


def _get_moved_states(items: Sequence[Item], cluster: str) -> list[ItemState]:
    return [item.state._replace(manual_cluster=cluster) for item in items]


def _select_smaller_part(data: ReviewData, ids: Sequence[int]) -> list[Item]:
    is_moved: list[bool] = (
        bisect_cluster(data.embeddings[ids]).tolist() if data.embeddings.size else []
    )
    if not any(is_moved):
        raise UserError("this cluster cannot be split automatically: select the items to move")
    return [data.items[index] for index, moved in zip(ids, is_moved, strict=True) if moved]


def _create_cluster_id() -> str:
    return f"m{uuid.uuid4().hex[:7]}"


def _format_count(items: Sequence[Item]) -> str:
    return f"{len(items):,} item{'s' * (len(items) != 1)}"
