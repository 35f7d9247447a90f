"""Where a label puts a file in data/, following the layout that the project already has."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pipeline.artifacts.dataset import Split
from pipeline.artifacts.labels import IGNORED_PREFIX, LABEL_SEPARATOR, NO_LABELS
from pipeline.datasets.editing import find_label_table
from pipeline.datasets.readers.directories import parse_split_name
from pipeline.datasets.samples import Sample, is_multi_label, normalize_label
from pipeline.datasets.subset import resolve_class_names
from pipeline.params.preprocess import Preprocess
from pipeline.review.file_names import format_stem
from pipeline.review.items import Item
from serving.common.file_names import to_directory_name
from serving.errors import UserError
from serving.media.discovery import IMAGE_SUFFIXES, is_ignored_name

MAX_LABEL_BYTES = 100
# For new images, if only a table holds the labels.
_TABLE_IMAGE_DIRECTORY = "reviewed"
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class DataLayout:
    """Derives the samples that decisions produce. It writes nothing."""

    def __init__(self, root: Path, config: Preprocess, samples: Sequence[Sample]) -> None:
        self._root, self._config = root, config
        self.is_multi_label = bool(config.multi_label) or is_multi_label(samples)
        table = find_label_table(root, config)
        self.has_table = bool(table) or self.is_multi_label or config.layout == "table"
        self._new_split: Split | None = "train" if any(s.split for s in samples) else None
        self._used_paths = {sample.path for sample in samples}
        self._directory_names: dict[str, str] = {}
        self._depths = self._find_label_depths(samples)
        # With `layout: auto`, paths that have labels must agree with the table.
        uses_paths = not (self.is_multi_label or (self.has_table and config.layout != "auto"))
        self._uses_directories = uses_paths and (
            bool(self._depths) if samples else config.layout != "names"
        )
        self._uses_names = (
            uses_paths and not self._uses_directories and all(map(_is_named_by_label, samples))
        )
        has_url_list = any(sample.box for sample in samples)
        if has_url_list or not (self.has_table or self._uses_directories or self._uses_names):
            raise UserError(
                f"{root}: labels from a URL list or names.txt cannot be edited: expected one "
                "directory per label, file names such as cat.12.jpg, or a label table"
            )
        example = next((s for s in samples if s.split in (None, "train")), None)
        parts = PurePosixPath(example.path).parts if example else ()
        if self._uses_directories:
            self._parent = PurePosixPath(*parts[: self._depths[example.split] if example else 0])
        elif self._uses_names:
            self._parent = PurePosixPath(*parts[:-1])
        else:
            table_directory = table.path.parent.relative_to(root) if table else Path()
            self._parent = PurePosixPath(table_directory.as_posix(), _TABLE_IMAGE_DIRECTORY)

    def resolve_labels(self, names: Sequence[str], known_labels: set[str]) -> tuple[str, ...]:
        """Return the labels for typed `names`. An existing label keeps its spelling."""
        if len(names) != 1 and not self.is_multi_label:
            raise UserError(f"expected one label, got {len(names)}")
        labels: set[str] = set()
        for name in names:
            label = " ".join(normalize_label(name).split())
            with suppress(UserError):
                (label,) = resolve_class_names([label], known_labels | labels)
            if label not in known_labels:
                self._validate_new_label(label, known_labels)
            labels.add(label)
        return tuple(sorted(labels))

    def assign_labels(self, item: Item, labels: tuple[str, ...]) -> Sample:
        """Return the sample that `item` becomes."""
        sample = item.state.sample
        if sample and sample.label_names == labels:
            return sample
        path = (
            self._get_moved_path(item, sample, labels) if sample else self._get_path(item, labels)
        )
        self._used_paths.add(path)
        sample = sample or Sample(path, self._root / path, split=self._new_split)
        sample = replace(sample, path=path, source=self._root / path)
        if self.is_multi_label:
            return sample.with_labels(labels, sample.ignored_labels)
        return replace(sample, label=labels[0])

    def _get_path(self, item: Item, labels: tuple[str, ...]) -> str:
        suffix = ".jpg" if item.key.box else item.source.suffix.lower()
        name = format_stem(item.key) + (suffix if suffix in IMAGE_SUFFIXES else "")
        if self._uses_directories:
            name = f"{self._get_directory_name(labels[0])}/{name}"
        elif self._uses_names:
            name = f"{labels[0]}.{name}"
        return str(self._parent / name)

    def _get_moved_path(self, item: Item, sample: Sample, labels: tuple[str, ...]) -> str:
        path, stem = PurePosixPath(sample.path), format_stem(item.key)
        if self._uses_directories:
            parts = list(path.parts)
            parts[self._depths.get(sample.split, 0)] = self._get_directory_name(labels[0])
            path, prefix = PurePosixPath(*parts), ""
        elif self._uses_names:
            path, prefix = path.with_stem(f"{labels[0]}.{stem}"), f"{labels[0]}."
        else:
            return sample.path
        # A leading number keeps the end of the stem, which identifies a crop's source.
        alternatives = (path.with_stem(f"{prefix}{number}{stem}") for number in count(1))
        while str(path) in self._used_paths or (self._root / path).exists():
            path = next(alternatives)
        return str(path)

    def _get_directory_name(self, label: str) -> str:
        return self._directory_names.get(label) or to_directory_name(label)

    def _find_label_depths(self, samples: Sequence[Sample]) -> dict[Split | None, int]:
        """Return, per split, the index of the path component that is the label of every sample."""
        counts: dict[Split | None, Counter[int]] = defaultdict(Counter)
        for sample in samples:
            for depth, name in enumerate(sample.path.split("/")[:-1]):
                if sample.label in (normalize_label(name), normalize_label(unquote(name))):
                    counts[sample.split][depth] += 1
                    self._directory_names.setdefault(sample.label, name)
        sizes = Counter(sample.split for sample in samples)
        depths = {
            split: max((d for d, n in counts[split].items() if n == size), default=-1)
            for split, size in sizes.items()
        }
        return {} if -1 in depths.values() else depths

    def _validate_new_label(self, label: str, known_labels: set[str]) -> None:
        directory_name = to_directory_name(label)
        # A table's reader may split a cell at these, and a spreadsheet evaluates these prefixes.
        is_table_syntax = not set(label).isdisjoint(",|[") or label.startswith(_FORMULA_PREFIXES)
        reason = None
        if not 0 < len(label.encode()) <= MAX_LABEL_BYTES:
            reason = f"expected 1 to {MAX_LABEL_BYTES} bytes, got {len(label.encode())}"
        elif any(unicodedata.category(character) == "Cc" for character in label):
            reason = "it contains a control character"
        elif LABEL_SEPARATOR in label or label == NO_LABELS or label.startswith(IGNORED_PREFIX):
            reason = f"{LABEL_SEPARATOR}, {NO_LABELS} and a leading {IGNORED_PREFIX} are reserved"
        elif self.has_table and is_table_syntax:
            reason = "a label in a table cannot contain , | or [, or begin with = + - or @"
        elif self._uses_names and (directory_name != label or label[-1].isdigit()):
            reason = "labels are part of the file names here, and this one cannot be"
        elif self._uses_directories and (
            is_ignored_name(directory_name)
            or unquote(directory_name) != label
            or (parse_split_name(label) and any(map(parse_split_name, known_labels)))
        ):
            reason = "a directory with this name would not be read as a class"
        elif self._config.classes:
            try:
                resolve_class_names([label], set(self._config.classes))
            except UserError:
                reason = "add it to preprocess.classes first"
        if reason:
            raise UserError(f"invalid label {label[:40]!r}: {reason}")


def _is_named_by_label(sample: Sample) -> bool:
    return normalize_label(PurePosixPath(sample.path).name).startswith(sample.label or "")
