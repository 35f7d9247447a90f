"""In-place edits of params.yaml that preserve all other bytes, including comments."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from pipeline.params.loading import load_params, validate_params
from pipeline.params.schema import Params
from serving.common.files import write_atomically
from serving.common.yaml_files import parse_yaml
from serving.errors import UserError


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def edit_params(path: Path, new_params: Params) -> None:
    """Rewrite the values in `path` that differ from `new_params`.

    ruamel's round trip is unsuitable: it drops the comments of replaced nodes and restyles others.
    """
    text = path.read_bytes().decode()
    old, new = (params.model_dump(mode="json") for params in (load_params(path), new_params))
    edits = list(_generate_edits(text, YAML(typ="safe", pure=True).compose(text), old, new))
    newline = "\r\n" if "\r\n" in text else "\n"
    for edit in sorted(edits, key=lambda edit: edit[:2])[::-1]:
        text = text[: edit.start] + edit.text.replace("\n", newline) + text[edit.end :]
    try:
        is_equivalent = validate_params(parse_yaml(text, str(path)), str(path)) == new_params
    except UserError:
        is_equivalent = False
    if not is_equivalent:
        raise UserError(
            f"{path}: not modified, because a YAML anchor shares the changed values with other "
            "keys: edit them manually"
        )
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(text.encode())


def _generate_edits(text: str, node: Node, old: Any, new: Any) -> Iterator[_Edit]:
    if old == new:
        return
    if isinstance(node, MappingNode) and isinstance(new, dict) and set(old) == set(new):
        nodes_by_key = {key.value: (key, value) for key, value in node.value}
        for name in (name for name in new if old[name] != new[name]):
            if name not in nodes_by_key:
                yield _insert_key(node, f"{name}: {_format_flow_value(new[name])}")
            elif nodes_by_key[name][1].value == "":
                offset = _find_value_end(*nodes_by_key[name])
                yield _Edit(offset, offset, f" {_format_flow_value(new[name])}")
            else:
                yield from _generate_edits(text, nodes_by_key[name][1], old[name], new[name])
    elif isinstance(node, SequenceNode) and not node.flow_style and isinstance(new, list) and new:
        yield from _generate_list_edits(text, node, old, new)
    else:
        # A block sequence may have its key's indentation; a flow value must be indented further.
        space = " " * (isinstance(node, SequenceNode) and not node.flow_style)
        yield _replace_node(text, node.start_mark.index, node, space + _format_flow_value(new))


def _generate_list_edits(
    text: str, node: SequenceNode, old: list[Any], new: list[Any]
) -> Iterator[_Edit]:
    for item, old_item, new_item in zip(node.value, old, new, strict=False):
        yield from _generate_edits(text, item, old_item, new_item)
    for item in node.value[len(new) :]:
        dash = text.rindex("-", 0, item.start_mark.index)
        edit = _replace_node(text, dash, item, "")
        remainder = _get_line_remainder(text, edit.end)
        if edit.text or remainder.strip():
            yield edit._replace(end=edit.end + len(remainder) - len(remainder.lstrip()))
        else:
            line_start = len(text[: text.rindex("\n", 0, dash)].removesuffix("\r"))
            yield _Edit(line_start, edit.end + len(remainder), "")
    end = _find_node_end(node) + len(_get_line_remainder(text, _find_node_end(node)))
    indent = " " * node.start_mark.column
    yield _Edit(
        end, end, "".join(f"\n{indent}- {_format_flow_value(item)}" for item in new[len(old) :])
    )


def _insert_key(node: MappingNode, line: str) -> _Edit:
    if node.flow_style:
        offset = node.value[0][0].start_mark.index if node.value else node.end_mark.index - 1
        return _Edit(offset, offset, f"{line}, ")
    first = node.value[0][0].start_mark
    return _Edit(first.index, first.index, f"{line}\n{' ' * first.column}")


def _replace_node(text: str, start: int, node: Node, value: str) -> _Edit:
    """Replace `node`, moving its inner comments after `value` and aligning a trailing one."""
    end, indent = _find_node_end(node), " " * (node.start_mark.column + 1)
    inner = "" if isinstance(node, ScalarNode) else text[start:end]
    comments = re.findall(r"(?<=\s)#[^\r\n]*", inner)
    value += "".join(f" {comment}\n{indent}" for comment in comments)
    gap = re.match(r" {2,}(?=#)", _get_line_remainder(text, end))
    if gap and value and "\n" not in text[start:end]:
        end += gap.end()
        value = f"{value} ".ljust(end - start)
    return _Edit(start, end, value)


def _find_node_end(node: Node) -> int:
    """Return the end offset of `node`. A block's `end_mark` includes the comments after it."""
    if not isinstance(node, MappingNode | SequenceNode) or node.flow_style:
        return int(node.end_mark.index)
    return (
        _find_value_end(*node.value[-1])
        if isinstance(node, MappingNode)
        else _find_node_end(node.value[-1])
    )


def _find_value_end(key: Node, value: Node) -> int:
    """Return the end offset of a value. ruamel marks an omitted one at the next token."""
    is_omitted = value.start_mark.index == value.end_mark.index
    return int(key.end_mark.index + 1) if is_omitted else _find_node_end(value)


def _get_line_remainder(text: str, start: int) -> str:
    return re.split(r"[\r\n]", text[start:], maxsplit=1)[0]


def _format_flow_value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{key}: {_format_flow_value(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_flow_value, value)) + "]"
    is_plain = isinstance(value, str) and value.isidentifier() and parse_yaml(value, "") == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)
