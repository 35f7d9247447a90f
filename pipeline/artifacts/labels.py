"""The labels of a multi-label image: as text, as a table cell, and as a row of targets."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

# One row per image and one column per label, with the three values below.
type LabelMatrix = NDArray[np.int8]

PRESENT, ABSENT, IGNORED = 1, 0, -1
LABEL_SEPARATOR = ";"
NO_LABELS = "(none)"
IGNORED_PREFIX = "?"


def format_labels(labels: Iterable[str]) -> str:
    """Return the text of a label set, which is equal for equal sets."""
    return f"{LABEL_SEPARATOR} ".join(sorted(labels)) or NO_LABELS


def format_label_cell(labels: Iterable[str], ignored_labels: Iterable[str] = ()) -> str:
    """Return a label table's cell, from which the table reader recovers both sets."""
    cell = format_labels([*labels, *(IGNORED_PREFIX + label for label in ignored_labels)])
    # In a table without any LABEL_SEPARATOR, the reader would split at these characters.
    is_ambiguous = LABEL_SEPARATOR not in cell and not set(cell).isdisjoint(",|[")
    return cell + LABEL_SEPARATOR if is_ambiguous else cell


def encode_labels(
    labels: Sequence[str], rows: Sequence[tuple[Iterable[str], Iterable[str]]]
) -> LabelMatrix:
    """Encode each image's present and ignored labels. Names outside `labels` are dropped."""
    columns = {label: column for column, label in enumerate(labels)}
    matrix = np.full((len(rows), len(labels)), ABSENT, np.int8)
    for targets, (present, ignored) in zip(matrix, rows, strict=True):
        targets[[columns[label] for label in ignored if label in columns]] = IGNORED
        targets[[columns[label] for label in present if label in columns]] = PRESENT
    return matrix


def compute_strata(targets: LabelMatrix) -> NDArray[np.int64]:
    """Return the index of each image's rarest label, or the label count if it has no label."""
    is_present = targets == PRESENT
    order = np.argsort(is_present.sum(axis=0), kind="stable")
    rarest = order[is_present[:, order].argmax(axis=1)]
    return np.where(is_present.any(axis=1), rarest, targets.shape[1])
