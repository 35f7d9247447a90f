"""Rendering of params.yaml with every key, so that DVC tracks each value."""

import io
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from pipeline.params.schema import Params

_COMMENT_COLUMN = 32


def render_params(params: Params) -> str:
    document = _build_mapping(params, commented_types=set())
    for key in list(document)[2:]:
        document.yaml_set_comment_before_after_key(key, before="\n")
    yaml = YAML()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def _build_mapping(section: BaseModel, commented_types: set[type]) -> CommentedMap:
    """Build a block mapping. Only the first section of each type gets description comments."""
    is_first = type(section) not in commented_types
    commented_types.add(type(section))
    mapping = CommentedMap()
    for key, field in type(section).model_fields.items():
        value = getattr(section, key)
        mapping[key] = _build_node(value, commented_types)
        # ruamel misplaces an end-of-line comment on the key of a block sequence.
        if is_first and field.description and not (isinstance(value, list) and value):
            mapping.yaml_add_eol_comment(field.description, key, _COMMENT_COLUMN)
    return mapping


def _build_node(value: Any, commented_types: set[type]) -> Any:
    if isinstance(value, BaseModel):
        return _build_mapping(value, commented_types)
    if isinstance(value, dict):
        return CommentedMap(
            {key: _build_node(item, commented_types) for key, item in value.items()}
        )
    if isinstance(value, tuple):
        return _set_flow_style(CommentedSeq(value))
    if isinstance(value, list):
        return [
            _set_flow_style(CommentedMap(item.model_dump()))
            if isinstance(item, BaseModel)
            else item
            for item in value
        ]
    return value


def _set_flow_style(node: CommentedMap | CommentedSeq) -> Any:
    node.fa.set_flow_style()
    return node
