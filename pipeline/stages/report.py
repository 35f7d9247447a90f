"""Audit the data, and write the HTML page, the audit's CSV files and the DVC plot data."""

import logging

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord
from pipeline.evaluation.selection import SelectionRecord
from pipeline.params.schema import Params
from pipeline.paths import EXPORTED, REPORTS, SELECTED
from pipeline.reports.audit.duplicates import find_duplicate_groups
from pipeline.reports.audit.label_issues import audit_labels
from pipeline.reports.page import render_page
from pipeline.reports.tables import write_duplicates, write_label_issues, write_plots
from serving.common.files import write_atomically
from serving.common.project import Project

logger = logging.getLogger(__name__)


def main(params: Params) -> None:
    dataset, selection = Dataset(Project.find()), SelectionRecord.read(SELECTED)
    candidates = [ExportRecord.read(EXPORTED / name) for name in params.models]
    audit = audit_labels(dataset, candidates, EXPORTED)
    duplicate_groups = find_duplicate_groups(dataset.entries)
    write_label_issues(REPORTS / "suspects.csv", audit.issues)
    write_duplicates(REPORTS / "duplicates.csv", duplicate_groups)
    write_plots(REPORTS / "plots", candidates, selection.verdict.winner, dataset.labels)
    page = render_page(
        params.name, dataset, candidates, selection, audit, duplicate_groups, EXPORTED
    )
    with write_atomically(REPORTS / "index.html") as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    logger.info(
        "Wrote %s. Likely label errors: %d of %d. Duplicate groups: %d.",
        REPORTS / "index.html",
        audit.likely_error_count,
        len(audit.issues),
        len(duplicate_groups),
    )
