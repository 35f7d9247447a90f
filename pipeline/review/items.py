"""The items under review, and the changes that decisions make to them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.datasets.samples import Sample
from serving.common.items import ItemKey, ItemRecord

CLUSTERS_FILE = Path("clusters.jsonl")


class ClusterAssignment(ItemRecord):
    """An unlabelled item that the user moved by merging or splitting clusters."""

    cluster: str


class ItemState(NamedTuple):
    """What the project's files record about an item."""

    sample: Sample | None = None  # its file and labels in data/
    is_dismissed: bool = False
    is_issue_dismissed: bool = False
    manual_cluster: str | None = None


class Suggestion(NamedTuple):
    """Labels that the model or the audit proposes."""

    labels: tuple[str, ...]
    confidence: float
    is_accepted: bool = True  # False for the top label of an `unknown` prediction


@dataclass(slots=True, eq=False)
class Item:
    """A face or an image in the library, or a sample that was in data/ when it was loaded."""

    key: ItemKey  # for a crop in data/, the face that it was made from
    source: Path  # the file to display; it follows a sample when that is moved
    state: ItemState = field(default_factory=ItemState)
    # The key of `source` if it is in data/, and None for a library item.
    sample_key: ItemKey | None = None
    image_size: tuple[int, int] | None = None
    roll: float = 0
    suggestion: Suggestion | None = None
    cluster: str | None = None  # from automatic clustering
    # Groups list their lowest scores first, which are the most likely errors.
    score: float = 0
    # The position in the queue of the most informative items, or None.
    priority: int | None = None

    @property
    def is_pending(self) -> bool:
        return not (self.state.sample or self.state.is_dismissed)


class Change(NamedTuple):
    item: Item
    before: ItemState
    after: ItemState

    def invert(self) -> Change:
        return Change(self.item, self.after, self.before)
