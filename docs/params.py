"""Print the params.yaml reference, generated from its schema. `make docs` runs this."""

import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pipeline.params.schema import Params

INTRODUCTION = """\
# params.yaml

`facecli init` writes every key, so that DVC tracks each value. A recipe or a shortened file needs
only the keys that differ from these defaults. An unknown key is an error. Change a key in the file,
with `facecli init --set KEY=VALUE`, or for one experiment with `dvc exp run -S KEY=VALUE`.

`make docs` generates this page from the schema in `pipeline/params/`."""


def render_sections(section: type[BaseModel], key: str, rendered_types: set[type]) -> Iterator[str]:
    rendered_types.add(section)
    title = f"## `{key}`" if key else "## Top level"
    summary = " ".join((section.__doc__ or "").split()) if key else ""
    rows = (_render_row(name, field) for name, field in section.model_fields.items())
    table = "\n".join(["| Key | Default | Description |", "| --- | --- | --- |", *rows])
    yield "\n\n".join(filter(None, [title, summary, table]))
    for name, field in section.model_fields.items():
        child_types = _find_section_types(field.annotation)
        for child_type in child_types:
            path = f"{key}.{name}".lstrip(".")
            if getattr(field.annotation, "__origin__", None) is dict:
                path += ".NAME"
            elif len(child_types) > 1:
                path = f"{name}: {{{next(iter(child_type.model_fields))}: ...}}"
            if child_type not in rendered_types:
                yield from render_sections(child_type, path, rendered_types)


def _render_row(name: str, field: FieldInfo) -> str:
    if _find_section_types(field.annotation) and isinstance(field.default, BaseModel):
        default = "see below"
    elif field.is_required():
        default = "required"
    else:
        default = f"`{json.dumps(field.default)}`".replace('"', "")
    choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
    description = field.description or ""
    if any(choice not in description for choice in choices):
        description = f"{description} One of {', '.join(choices)}.".strip()
    return f"| `{name}` | {default} | {description} |"


def _find_section_types(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for inner in get_args(annotation) for section in _find_section_types(inner)]


if __name__ == "__main__":
    print(INTRODUCTION, *render_sections(Params, "", set()), sep="\n\n")
