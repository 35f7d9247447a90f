"""Identification of a face or a whole image by content, and files of such records.

A key survives a rename of the file, and a box that a newer detector places slightly differently.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from serving.common.files import write_atomically
from serving.common.geometry import Box, contains_center
from serving.errors import UserError

# The number of hexadecimal digits of a SHA-256 that identify an image.
HASH_PREFIX_LENGTH = 16


class ItemKey(NamedTuple):
    sha256: str  # of the image file
    box: Box | None = None  # None: the whole image, including every face in it


class ItemMap[Value]:
    """A multimap whose keys match if they have the same content and overlapping boxes."""

    def __init__(self, entries: Iterable[tuple[ItemKey, Value]]) -> None:
        self._entries: dict[str, list[tuple[Box | None, Value]]] = {}
        for (sha256, box), value in entries:
            self._entries.setdefault(sha256[:HASH_PREFIX_LENGTH], []).append((box, value))

    def find_values(self, key: ItemKey) -> list[Value]:
        entries = self._entries.get(key.sha256[:HASH_PREFIX_LENGTH], ())
        return [value for box, value in entries if _is_same_region(box, key.box)]

    def __contains__(self, key: ItemKey) -> bool:
        return bool(self.find_values(key))


class ItemRecord(BaseModel):
    """One line of a JSON Lines file. It holds no label or path, so Git can track it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    sha256: str = Field(pattern=f"^[0-9a-f]{{{HASH_PREFIX_LENGTH},64}}$")  # or a prefix of it
    box: Box | None = None

    @property
    def key(self) -> ItemKey:
        return ItemKey(self.sha256, self.box)


def read_records[Record: ItemRecord](path: Path, record_type: type[Record]) -> Iterator[Record]:
    """Yield nothing if `path` does not exist."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield record_type.model_validate_json(line)
        except ValidationError as error:
            detail = error.errors()[0]
            reason = ": ".join([*map(str, detail["loc"][:1]), detail["msg"]])
            raise UserError(
                f"{path}, line {line_number}: {reason}: expected one UTF-8 JSON object per line, "
                f"with the keys {', '.join(record_type.model_fields)}"
            ) from error


def write_records(path: Path, records: Iterable[ItemRecord]) -> None:
    """Write sorted lines, so that Git can merge the changes of two branches."""
    lines = sorted({record.model_dump_json(exclude_defaults=True) + "\n" for record in records})
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(lines), encoding="utf-8", newline="")


def _is_same_region(first: Box | None, second: Box | None) -> bool:
    return not (first and second) or (
        contains_center(first, second) and contains_center(second, first)
    )
