"""Write the CSV files: the audit's results, and the data for `dvc plots`."""

import csv
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path

import numpy as np

from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.labels import IGNORED, NO_LABELS, PRESENT
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.error_analysis import compute_confusion_matrix
from pipeline.reports.audit.duplicates import DuplicateGroup
from pipeline.reports.audit.label_issues import LabelIssue
from serving.batch.formats import escape_spreadsheet_cell
from serving.common.files import write_atomically
from serving.engine.decision import accept_labels

_CURVE_COLUMNS = ("epoch", "train", "validation")


def write_label_issues(path: Path, issues: Sequence[LabelIssue]) -> None:
    rows = (
        (issue.entry.path, issue.entry.label, issue.suggested_label, round(issue.score, 6))
        for issue in issues
    )
    _write_csv(path, ("path", "label", "suggested", "score"), rows)


def write_duplicates(path: Path, groups: Sequence[DuplicateGroup]) -> None:
    rows = (
        (group_number, group.kind, entry.path, entry.label, entry.split)
        for group_number, group in enumerate(groups, start=1)
        for entry in group.entries
    )
    _write_csv(path, ("set", "kind", "path", "label", "split"), rows)


def write_plots(
    directory: Path, candidates: Sequence[ExportRecord], winner_name: str, labels: Sequence[str]
) -> None:
    """Write one subdirectory per plot. DVC accepts an empty directory, but no file without rows."""
    for plot_name in ("loss", "accuracy", "confusion"):
        (directory / plot_name).mkdir(parents=True, exist_ok=True)
    validation = next(record.validation for record in candidates if record.name == winner_name)
    if not (validation and validation.answers):
        return
    label_pairs = _list_label_pairs(validation, labels)
    _write_csv(directory / "confusion/validation.csv", ("label", "predicted"), label_pairs)
    for record, metric in product(candidates, ("loss", "accuracy")):
        rows = [
            (epoch, metrics[f"train_{metric}"], metrics[f"validation_{metric}"])
            for epoch, metrics in enumerate(record.trained.history, start=1)
        ]
        if rows:
            _write_csv(directory / metric / f"{record.name}.csv", _CURVE_COLUMNS, rows)


def _list_label_pairs(
    predictions: SplitPredictions, labels: Sequence[str]
) -> Iterable[tuple[str, str]]:
    """Return a (label, predicted) pair per image or, if multi-label, per image and label."""
    if outputs := predictions.label_outputs:
        is_accepted = accept_labels(outputs.probabilities, outputs.thresholds)
        is_present = outputs.targets == PRESENT
        # A missed label and an added label are each paired with NO_LABELS.
        return (
            (
                labels[column] if is_present[row, column] else NO_LABELS,
                labels[column] if is_accepted[row, column] else NO_LABELS,
            )
            for row, column in np.argwhere(
                (is_present | is_accepted) & (outputs.targets != IGNORED)
            )
        )
    matrix = compute_confusion_matrix(predictions, labels)
    return (
        (matrix.true_labels[row], matrix.predicted_labels[column])
        for (row, column), count in np.ndenumerate(matrix.counts)
        for _ in range(count)
    )


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(
            [escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row]
            for row in rows
        )
