"""Matplotlib figures as SVG that stays legible on a phone and without colour vision."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tuner.text import printable

# In inches. A phone shows a figure this wide at about its natural size.
WIDTH = 3.9
# Okabe and Ito's colours, without the yellow that white swallows.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#000000", "#56B4E9", "#D55E00")
HATCHES = ("", "////", "\\\\\\\\", "xxxx", "||||")
_MARKERS = "os^Dv*PX<>p"
_DASHES = ("-", "--", "-.", ":")
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cltune",
    # A name between dollar signs is no formula.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "hatch.linewidth": 0.5,
    "figure.constrained_layout.use": True,
}
_figures = count()


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def line(position: int) -> dict[str, Any]:
    """Marker and dashes tell lines apart where colour does not."""
    return {
        "color": COLOURS[position % len(COLOURS)],
        "marker": _MARKERS[position % len(_MARKERS)],
        "linestyle": _DASHES[position % len(_DASHES)],
        "markersize": 4.5,
        "linewidth": 1.3,
    }


def short(text: str, most: int = 20) -> str:
    text = printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def axes(height: float, width: float = WIDTH) -> Axes:
    return Figure((width, height)).add_subplot()


def legend(plot: Axes, columns: int) -> None:
    handles, labels = plot.get_legend_handles_labels()
    plot.figure.legend(handles, labels, loc="outside upper center", ncols=columns)


def svg(plot: Axes) -> str:
    figure, text = plot.get_figure(root=True), io.StringIO()
    assert figure
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    markup = text.getvalue()
    # One page holds many figures, and their ids must differ.
    own = f"f{next(_figures)}-"
    tags = re.sub(r"<[^>]*>", lambda tag: _renamed(tag[0], own), markup[markup.index("<svg") :])
    return re.sub(r"\n +", "\n", tags)


def _renamed(tag: str, prefix: str) -> str:
    tag = re.sub(r' xmlns(?::\w+)?="[^"]*"', "", tag)
    return re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", tag)
