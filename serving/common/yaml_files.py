"""The YAML reader for params.yaml, recipes and DVC files."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from serving.errors import UserError

_INVISIBLE_CHARACTERS = {"\t": "a tab", "\N{NO-BREAK SPACE}": "a no-break space"}


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text: save it as UTF-8") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected `key: value` lines")
    return content


def parse_yaml(text: str, origin: str) -> Any:
    try:
        # YAML 1.2, as DVC reads it: 1e-3 is a number and `no` is text.
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        invisible = (name for character, name in _INVISIBLE_CHARACTERS.items() if character in text)
        hint = next((f": the file holds {name}: use plain spaces" for name in invisible), "")
        raise UserError(f"{where}: not valid YAML: {problem}{hint}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:  # as from 2027-13-45
        raise UserError(f"{origin}: not valid YAML: {error}: put quotes around text") from error
