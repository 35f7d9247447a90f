"""The faces, images and label issues that the user dismissed in `facecli review`."""

from pathlib import Path
from typing import Literal

from serving.common.items import ItemMap, ItemRecord, read_records
from serving.common.project import Project

DISMISSALS_FILE = Path("dismissals.jsonl")


class Dismissal(ItemRecord):
    """An `item` is never offered for labelling again. An `issue` keeps its label in data/."""

    kind: Literal["item", "issue"] = "item"


def read_dismissals(project: Project) -> list[Dismissal]:
    return list(read_records(project.root / DISMISSALS_FILE, Dismissal))


def read_dismissed_items(project: Project) -> ItemMap[Dismissal]:
    """Return a container that has `ItemKey(sha256, box)` if that face or image is dismissed."""
    return ItemMap((entry.key, entry) for entry in read_dismissals(project) if entry.kind == "item")
