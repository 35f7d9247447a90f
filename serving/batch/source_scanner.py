"""Image discovery that excludes the symlinks, copies and crops that facecli generated."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from serving.batch.manifest import MANIFEST_FILE, OutputManifest, read_signature
from serving.media.discovery import ImageScanner, InputFile

type _ManifestCache = dict[Path, list[OutputManifest]]


@dataclass
class SourceImageScanner(ImageScanner):
    """Excludes the files of `manifests`, and of any manifest inside a scanned directory."""

    manifests: list[OutputManifest] = field(default_factory=list)
    generated_count: int = 0

    def find(self, paths: Iterable[Path]) -> Iterator[InputFile]:
        for root in paths:
            cache: _ManifestCache = {root: [], root.parent: []}
            for parent, input_files in groupby(super().find([root]), _get_parent_name):
                manifests = self.manifests + _load_ancestor_manifests(Path(parent), cache)
                for input_file in input_files:
                    if manifests and any(m.is_generated(input_file.path) for m in manifests):
                        self.generated_count += 1
                    else:
                        yield input_file

    def format_notes(self) -> list[str]:
        notes = super().format_notes()
        if self.generated_count:
            notes.append(f"Skipped {self.generated_count} files that facecli generated.")
        return notes


def _get_parent_name(input_file: InputFile) -> str:
    """Return the directory with its trailing separator, without parsing a `Path` per image."""
    text = input_file.path_text
    return text[: text.rfind(os.sep) + 1]


def _load_ancestor_manifests(directory: Path, cache: _ManifestCache) -> list[OutputManifest]:
    """Return the manifests of `directory` and of its ancestors, up to the first one in `cache`."""
    if directory not in cache:
        manifests = [OutputManifest(directory)] if read_signature(directory / MANIFEST_FILE) else []
        cache[directory] = _load_ancestor_manifests(directory.parent, cache) + manifests
    return cache[directory]
