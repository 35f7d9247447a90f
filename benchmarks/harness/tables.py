"""The generated tables of docs/performance.md, each between a pair of HTML comments."""

import re
from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.harness.results import Comparison

_COLUMNS = ("Job", "facecli", "Baseline", "Baseline result", "Ratio", "Target", "Note")
# The rows that the summary repeats: the benchmark, the job, and the start of the baseline's name.
SUMMARY_ROWS = (
    ("predict-large", "predict, 12 MP images", "Pillow"),
    ("predict-small", "predict, small images", "limit"),
    ("predict-tiny", "predict, 32 px images", "limit"),
    ("predict-startup", "predict, one image", ""),
    ("faces-lfw", "predict, LFW faces", "one OpenCV"),
    ("faces-lfw", "predict, LFW faces, int8", "one OpenCV"),
    ("faces-groups", "predict, 12 MP group images", "one OpenCV"),
    ("serve-small", "serve, small images", "LitServe"),
    ("serve-large", "serve, 12 MP images", "LitServe"),
    ("repro-first", "800 images to an exported model", ""),
)


def update_page(page: str, name: str, machine: str, comparisons: Sequence[Comparison]) -> str:
    """Replace the table of the benchmark `name`, keep the others, and regenerate the summary."""
    return update_summary(_replace_block(page, name, f"{render_table(comparisons)}\n{machine}\n"))


def update_summary(page: str) -> str:
    rows = []
    for name, job, baseline in SUMMARY_ROWS:
        lines = _find_block(page, name)[1].splitlines()
        table = (line[2:-2].split(" | ") for line in lines if line.startswith("| "))
        rows += [row for row in table if row[0] == job and row[2].startswith(baseline)][:1]
    column_count = _COLUMNS.index("Note")
    summary = _render_markdown(_COLUMNS[:column_count], (row[:column_count] for row in rows))
    return _replace_block(page, "summary", summary)


def render_table(comparisons: Iterable[Comparison]) -> str:
    return _render_markdown(_COLUMNS, map(_format_cells, comparisons))


def _render_markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows))


def _format_cells(row: Comparison) -> list[str]:
    target = ""
    if row.target:
        target = f"{row.target:.2g}" + (" **missed**" if row.ratio < row.target else "")
    result, baseline_result = (
        _format_samples(samples, row.unit) for samples in (row.samples, row.baseline_samples)
    )
    return [row.job, result, row.baseline, baseline_result, f"{row.ratio:.2f}", target, row.note]


def _format_samples(samples: Sequence[float], unit: str) -> str:
    """Return the median, followed by half the range if there are several samples."""
    center = median(samples)
    text = f"{center:,.0f} {unit}" if center >= 100 else f"{center:.3g} {unit}"
    return f"{text} ±{(max(samples) - min(samples)) / 2 / center:.0%}" if samples[1:] else text


def _find_block(page: str, name: str) -> re.Match[str]:
    match = re.search(rf"<!-- {name} -->\n(.*?)<!-- /{name} -->", page, re.DOTALL)
    if not match:
        raise ValueError(f"the page has no block from <!-- {name} --> to <!-- /{name} -->")
    return match


def _replace_block(page: str, name: str, content: str) -> str:
    start, end = _find_block(page, name).span(1)
    return page[:start] + content + page[end:]
