"""Dotted keys, such as models.net.layers.0.dense, in the content of a params.yaml."""

import copy
from typing import Any


def resolve_dotted_key(key: str, content: dict[str, Any]) -> tuple[Any, str | int]:
    """Return the container of `key` and the key's index in it, creating missing sections."""
    *parents, leaf = key.split(".")
    node: Any = content
    for part in parents:
        if isinstance(node, dict) and node.get(part) is None:
            node[part] = {}
        index = int(part) if isinstance(node, list) else part
        # Copy, so that other sections that share a YAML anchor with this one do not change.
        node[index] = copy.copy(node[index])
        node = node[index]
    return node, int(leaf) if isinstance(node, list) else leaf
