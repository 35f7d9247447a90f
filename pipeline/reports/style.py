"""The charts' colors, sizes and matplotlib settings."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from serving.common.console import escape_control_characters

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
_PALETTE = BLUE, ORANGE, *_ = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
GRAY = "#8a8f98"
# In inches. A panel is legible on a 390 px screen, and a wider chart scrolls there.
PANEL_WIDTH, PANEL_HEIGHT = 4.4, 3.3
MAX_WIDTH = 10.4
_MAX_LABEL_LENGTH = 22
# matplotlib's settings are global, and MLflow figures are saved on a background thread.
_RC_LOCK = threading.RLock()
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A label such as $5-$10 is text, not a formula.
    "svg.fonttype": "none",  # The browser has fonts for scripts that matplotlib lacks.
    "svg.hashsalt": "facecli",  # Makes the SVG output deterministic.
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9.5,
    "axes.edgecolor": "#b6bcc6",
    "axes.labelcolor": "#39414d",
    "xtick.color": "#59616e",
    "ytick.color": "#59616e",
    "axes.prop_cycle": cycler(color=_PALETTE),
}


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the style within a block or a decorated function."""
    with _RC_LOCK, matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


class StyledFigure(Figure):
    """A figure that applies the style when it is saved, which is when most ticks are created."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with use_chart_style():
            super().savefig(*args, **kwargs)


def shorten_label(label: str) -> str:
    """Elide the middle of a long label, since labels often differ only at one end."""
    if len(label) > _MAX_LABEL_LENGTH:
        end_length = _MAX_LABEL_LENGTH // 2
        label = f"{label[:end_length]}…{label[-end_length:]}"
    return escape_control_characters(label)
