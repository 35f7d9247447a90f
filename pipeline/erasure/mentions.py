"""Search for a label's name in paths, files and Git's history."""

import mmap
import os
import re
import sqlite3
import unicodedata
from collections.abc import Buffer, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from pipeline.paths import DATASET, REPORTS
from pipeline.repository import run_command
from serving.common.project import ARTIFACTS, MODEL_FILE, STATE_DIRECTORY, Project
from serving.media.discovery import IMAGE_SUFFIXES
from serving.registry.store import DATABASE

# Rebuilt from data/, which is searched instead.
_DERIVED_NAMES = frozenset(
    {".git", ".dvc", STATE_DIRECTORY, ARTIFACTS, DATASET.parts[0], MODEL_FILE.parts[0]}
    | {REPORTS.name, "__pycache__"}
)
# Shorter names occur by chance, in text and more so in compressed pixels.
_MIN_TEXT_NAME_LENGTH = 3
_MIN_BINARY_NAME_LENGTH = 7
# Image formats keep their metadata before or after the pixels.
_METADATA_BYTES = 256 * 1024


class NameMatcher:
    """Matches a label as whole words, in any case, with any separator between its words."""

    def __init__(self, label: str, other_labels: Iterable[str] = ()) -> None:
        self.label = label
        source = _build_pattern(label)
        # "Ada King" is no mention of "Ada". An alternative that comes first consumes the match.
        longer = [_build_pattern(x) for x in other_labels if re.search(source, x, re.IGNORECASE)]
        self._source = "|".join([*longer, f"({source})"])
        self._pattern = re.compile(self._source, re.IGNORECASE)

    @property
    def is_searchable(self) -> bool:
        return len(self.label) >= _MIN_TEXT_NAME_LENGTH and not self.label.isdigit()

    def matches(self, text: str) -> bool:
        return any(match[1] for match in self._pattern.finditer(unicodedata.normalize("NFC", text)))

    def redact(self, text: str) -> str:
        return self._pattern.sub(lambda match: "[erased]" if match[1] else match[0], text)

    def matches_file(self, path: Path) -> bool:
        with suppress(OSError, ValueError), path.open("rb") as file:  # ValueError: an empty file
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            is_image = path.suffix.lower() in IMAGE_SUFFIXES
            if (is_image or b"\0" in content[:4096]) and len(self.label) < _MIN_BINARY_NAME_LENGTH:
                return False
            parts: list[Buffer] = [content]
            if is_image and len(content) > 2 * _METADATA_BYTES:
                parts = [content[:_METADATA_BYTES], content[-_METADATA_BYTES:]]
            pattern = re.compile(self._source.encode(), re.IGNORECASE)
            return any(match[1] for part in parts for match in pattern.finditer(part))
        return False


def find_mentions(project: Project, matcher: NameMatcher) -> Iterator[str]:
    """Yield each file of the project whose path or content has the name, then Git's commits."""
    if not matcher.is_searchable:
        return
    for path in _walk_user_files(project.root):
        name = path.relative_to(project.root).as_posix()
        if name == DATABASE:
            with closing(sqlite3.connect(path)) as connection:
                rows = (line for line in connection.iterdump() if line.startswith("INSERT"))
                if any(map(matcher.matches, rows)):
                    yield name
        elif matcher.matches(name) or (path.is_file() and matcher.matches_file(path)):
            yield name
    history = run_command(project.root, "git", "log", "--all", "--patch", "--format=%x00%h%n%B")
    for commit in history.split("\0")[1:]:
        commit_id, _, text = commit.partition("\n")
        if matcher.matches(text):
            yield f"Git commit {commit_id}"


def _walk_user_files(root: Path) -> Iterator[Path]:
    for directory, directory_names, file_names in os.walk(root):
        if "pyvenv.cfg" in file_names:
            directory_names.clear()
            continue
        if Path(directory) == root:
            directory_names[:] = set(directory_names) - _DERIVED_NAMES
        directory_names.sort()
        yield from (Path(directory, name) for name in sorted(file_names))


def _build_pattern(label: str) -> str:
    words = re.split(r"[\s_-]+", label.strip(" _-") or label)
    return r"(?<![^\W\d_])" + r"[\s_.-]?".join(map(re.escape, words)) + r"(?![^\W\d_])"
