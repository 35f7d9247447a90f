"""The JSON documents that the page renders. Their size does not depend on the library's."""

import os
from typing import Any

import numpy as np

from pipeline.review.items import Item
from pipeline.review.session import ReviewSession
from pipeline.review.views import UNCLUSTERED, VIEW_NAMES, ViewName
from serving.common.vectors import l2_normalize
from serving.errors import UserError

ITEMS_PER_PAGE = 100
_LISTED_GROUP_COUNT = 40
_SIMILAR_CLUSTER_COUNT = 8
_COVER_COUNT = 4
_CENTROID_SAMPLE_SIZE = 50


def build_status(session: ReviewSession) -> dict[str, Any]:
    return {
        "revision": session.revision,
        "is_saving": session.is_saving,
        "is_training": session.is_training,
        "error": session.error and _to_display_text(session.error),
        "log": list(session.trainer.log_lines),
    }


def build_page(
    session: ReviewSession, view: ViewName, group: str | None, index: int, offset: int, query: str
) -> dict[str, Any]:
    """Describe the group called `group` or, if it is gone, the one that is now at `index`."""
    with session.lock:
        data, groups = session.data, session.get_groups(view)
        names = [name for name in groups if _fold_text(query) in _fold_text(name)]
        if group in names:
            index = names.index(group)
        else:
            index, offset = max(0, min(index, len(names) - 1)), 0
        members = groups[names[index]] if names else []
        offset = min(offset, max(0, len(members) - 1)) // ITEMS_PER_PAGE * ITEMS_PER_PAGE
        start = max(0, min(index - _LISTED_GROUP_COUNT // 2, len(names) - _LISTED_GROUP_COUNT))
        return {
            **build_status(session),
            "generation": session.generation,
            "project": data.params.name,
            "has_model": data.has_model,
            "has_library": bool(session.paths),
            "is_multi_label": data.layout.is_multi_label,
            "labels": sorted(session.get_labels(), key=str.casefold),
            "last_decision": session.history[-1][1] if session.history else None,
            "counts": {x: sum(map(len, session.get_groups(x).values())) for x in VIEW_NAMES},
            "groups": [
                {
                    "id": name,
                    "index": position,
                    "size": len(groups[name]),
                    "cover": groups[name][-1],
                }
                for position, name in enumerate(names[start : start + _LISTED_GROUP_COUNT], start)
            ],
            "group_count": len(names),
            "group": {"id": names[index], "index": index, "size": len(members)} if names else None,
            "offset": offset,
            "page_size": ITEMS_PER_PAGE,
            "items": [
                _describe_item(item_id, data.items[item_id])
                for item_id in members[offset : offset + ITEMS_PER_PAGE]
            ],
        }


def list_similar_clusters(session: ReviewSession, group: str) -> list[dict[str, Any]]:
    """Return the clusters that are the best candidates for a merge with `group`."""
    with session.lock:
        groups, embeddings = session.get_groups("clusters"), session.data.embeddings
    if group not in groups:
        raise UserError(f"no such cluster: {group!r}")
    names = [group, *(name for name in groups if name not in (group, UNCLUSTERED))]
    sums = [embeddings[groups[name][-_CENTROID_SAMPLE_SIZE:]].sum(axis=0) for name in names]
    centroids = l2_normalize(np.stack(sums))
    similarities = (centroids[1:] @ centroids[0]).tolist()
    ranked = sorted(zip(similarities, names[1:], strict=True), key=lambda pair: -pair[0])
    return [
        {
            "id": name,
            "size": len(groups[name]),
            "covers": groups[name][-_COVER_COUNT:],
            "similarity": similarity,
        }
        for similarity, name in ranked[:_SIMILAR_CLUSTER_COUNT]
    ]


def _describe_item(item_id: int, item: Item) -> dict[str, Any]:
    sample = item.state.sample
    return {
        "id": item_id,
        "name": _to_display_text(sample.path if sample and item.sample_key else item.source.name),
        "labels": sample.label_names if sample else None,
        "suggestion": item.suggestion._asdict() if item.suggestion else None,
    }


def _fold_text(text: str) -> str:
    return text.casefold().replace("_", " ")


def _to_display_text(text: str) -> str:
    """A file name that is not UTF-8 has surrogates, which JSON cannot hold."""
    return os.fsencode(text).decode(errors="replace")
