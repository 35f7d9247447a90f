"""The base class of every params.yaml section."""

import difflib
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError


def format_key_hint(key: str, allowed_keys: Sequence[str]) -> str:
    """Suggest the allowed key closest to `key`, or list all of them if none is close."""
    matches = difflib.get_close_matches(key.lower(), allowed_keys, n=1)
    return f"did you mean {matches[0]}?" if matches else f"use one of {', '.join(allowed_keys)}"


class Section(BaseModel):
    """A frozen model that rejects unknown keys, so that a typo cannot select a default.

    Sweep and checkpoint ids hash the repr of subclasses. Renaming a class, or adding, renaming or
    reordering a field, changes those ids; declare a new field with `repr=False` to keep them.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, content: Any) -> Any:
        for key in content if isinstance(content, dict) else ():
            if key not in cls.model_fields:
                hint = format_key_hint(str(key), list(cls.model_fields))
                raise PydanticCustomError(
                    "unknown_key", "{key}: unknown key: {hint}", {"key": key, "hint": hint}
                )
        return content
