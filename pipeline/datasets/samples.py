"""The record that every reader returns, and the rules for labels."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.artifacts.dataset import Split
from pipeline.artifacts.labels import format_label_cell, format_labels
from serving.common.geometry import Box
from serving.errors import UserError
from serving.media.decoding import ImageSource

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The `problem` of an image that a public list names but the data lacks. These are only counted.
MISSING_IMAGE = "not in the data"


@dataclass(frozen=True, slots=True)
class Sample:
    """A labelled image or, if `problem` is set, an unusable input and the reason."""

    path: str  # relative to the data directory, with forward slashes
    source: ImageSource
    label: str | None = None  # in multi-label data, `format_labels(labels)`
    split: Split | None = None  # set if the data has predefined splits
    problem: str | None = None
    box: Box | None = None  # the subject's box in a URL list
    face_box_text: str = ""  # a label table's `box` cell, which only face models parse
    labels: tuple[str, ...] | None = None  # None in single-label data
    ignored_labels: tuple[str, ...] = ()  # neither present nor absent

    @property
    def label_names(self) -> tuple[str, ...]:
        if self.labels is not None:
            return self.labels
        return (self.label,) if self.label else ()

    @property
    def label_cell(self) -> str:
        """The text of this sample's labels in a label table."""
        if self.labels is None:
            return self.label or ""
        return format_label_cell(self.labels, self.ignored_labels)

    def with_labels(self, labels: Iterable[str], ignored_labels: Iterable[str] = ()) -> Sample:
        """Return a multi-label copy. A label that is in both arguments is present."""
        present = tuple(sorted(set(labels)))
        ignored = tuple(sorted(set(ignored_labels).difference(present)))
        return replace(self, label=format_labels(present), labels=present, ignored_labels=ignored)


def is_multi_label(samples: Iterable[Sample]) -> bool:
    return any(sample.labels is not None for sample in samples)


def normalize_label(text: str) -> str:
    """Return the NFC form of `text`, so that names from macOS and Windows are equal."""
    escaped = text.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", escaped).replace("\N{NO-BREAK SPACE}", " ").strip()


def reject_label_variants(origin: Path, labels: Iterable[str]) -> None:
    """Raise UserError if two labels differ only in case or whitespace."""
    labels_by_key: dict[str, str] = {}
    for label in sorted(labels):
        variant = labels_by_key.setdefault(" ".join(label.casefold().split()), label)
        # Single letters are the one common case in which A and a are distinct classes.
        if variant != label and len(label) > 1:
            raise UserError(
                f"{origin}: the labels {variant!r} and {label!r} differ only in case or "
                "whitespace: use one spelling"
            )
