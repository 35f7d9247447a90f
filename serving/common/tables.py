"""Plain-text tables with one line per row, so that they can be piped."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from serving.common.console import escape_control_characters

_UNLIMITED_WIDTH = 1_000_000


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns. A row may have fewer cells than the header."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    lines = Console(width=_UNLIMITED_WIDTH).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def format_score(accuracy: float, mean_average_precision: float | None) -> str:
    """Format the metric by which a model is ranked."""
    if mean_average_precision is None:
        return f"{accuracy:.1%}"
    return f"mAP {mean_average_precision:.1%}"


def format_interval(accuracy: float, low: float, high: float) -> str:
    return f"{accuracy:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def format_accuracy(metrics: Mapping[str, float], split: str) -> str:
    """Format a run's accuracy on `split` with its 95% confidence interval.

    A multi-label run's mean average precision comes first, and its accuracy is the exact match.
    """
    scores = {}
    for name in ("mean_average_precision", "accuracy"):
        keys = [f"{split}.{name}{suffix}" for suffix in ("", "_low", "_high")]
        if set(keys) <= set(metrics):
            scores[name] = format_interval(*map(metrics.__getitem__, keys))
    if "mean_average_precision" in scores:
        return f"mAP {scores['mean_average_precision']}, exact {metrics[f'{split}.accuracy']:.1%}"
    return scores.get("accuracy", "-")


def format_metric(metrics: Mapping[str, float], key: str, unit: str) -> str:
    if key not in metrics:
        return "-"
    return f"{metrics[key]:{'.3g' if metrics[key] < 100 else '.0f'}} {unit}"
