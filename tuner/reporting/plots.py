"""The report's figures, as SVG that is legible on a phone and without colour vision.

Each function returns an empty string if it has nothing to show.
"""

import io
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, get_args

import matplotlib.style
import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tuner.probing.figures import bandwidth_gbs, byte_size, peak_gflops
from tuner.reporting.building import DeviceRecord
from tuner.reporting.comparison import Comparison, Named, Probed, by_importance, cell_text
from tuner.text import number, printable
from tuner.trial import CHUNKS, HOST_PHASES, Status

# In inches. A phone shows a figure this wide at about its natural size.
WIDTH = 3.9
# Okabe and Ito's colours, without the yellow, which is hard to see on white.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#000000", "#56B4E9", "#D55E00")
HATCHES = ("", "////", "\\\\\\\\", "xxxx", "||||")
_MARKERS = "os^Dv*PX<>p"
_DASHES = ("-", "--", "-.", ":")
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cltune",
    # A name with dollar signs must not be read as a formula.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "hatch.linewidth": 0.5,
    "figure.constrained_layout.use": True,
}
_figures = count()
# A heat map's cell: its share, or None, and its text.
Heat = tuple[float | None, str]

_ROW_INCHES = 0.27


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _line_style(position: int) -> dict[str, Any]:
    """Lines also differ in marker and dashes, for readers who cannot tell the colours apart."""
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


def _new_axes(height: float, width: float = WIDTH) -> Axes:
    return Figure((width, height)).add_subplot()


def _add_legend(plot: Axes, columns: int) -> None:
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


def _tag(named: Named, most: int = 16) -> str:
    """A short name for a figure. It leaves out the vendor, which the table of devices shows."""
    name = re.sub(r"\((?:R|TM)\)| Processor| GeForce", "", named.name)
    name = name.removeprefix(named.vendor).strip() or named.name
    return f"{named.letter} {short(name, most)}"


def _heat_map(rows: Sequence[str], columns: Sequence[str], cells: Sequence[Sequence[Heat]]) -> Axes:
    width = max(WIDTH, 1.3 + 0.42 * len(columns))
    plot = _new_axes(0.55 + (_ROW_INCHES + 0.8 / len(rows)) * len(rows), width)
    for y, row in enumerate(cells):
        for x, (share, text) in enumerate(row):
            fill = "#f0f0f0" if share is None else colormaps["cividis"](min(share, 1.0))
            plot.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
            ink = "white" if share is not None and share < 0.5 else "black"
            plot.text(x, y, text, color=ink, ha="center", va="center", in_layout=False)
    plot.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), frame_on=False)
    plot.set_xticks(range(len(columns)), columns)
    plot.set_yticks(range(len(rows)), rows)
    plot.tick_params(length=0, labeltop=True, labelbottom=False)
    return plot


def portability(comparison: Comparison) -> str:
    if len(comparison.devices) < 2:
        return ""
    cells = [[(cell.share, cell_text(cell)) for cell in row] for row in comparison.portability]
    columns = [f"on {each.letter}" for each in comparison.devices]
    return svg(_heat_map([*map(_tag, comparison.devices)], columns, cells))


def importance(comparison: Comparison) -> str:
    if not (names := by_importance(comparison)):
        return ""
    shares = [[each.importance.shares.get(name) for each in comparison.devices] for name in names]
    most = max(share or 0 for row in shares for share in row) or 1
    cells = [[(s and s / most, "" if s is None else f"{s:.0%}") for s in row] for row in shares]
    cells.append([(None, f"{each.importance.trials:,}") for each in comparison.devices])
    letters = [each.letter for each in comparison.devices]
    return svg(_heat_map([*map(short, names), "from trials"], letters, cells))


def _plain_log(axis: Axis) -> None:
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _with_legend(count: int) -> Axes:
    return _new_axes(2.5 + 0.2 * -(-count // 2))


def progress(comparison: Comparison, records: Sequence[DeviceRecord]) -> str:
    plot = _with_legend(len(records))
    for position, (each, record) in enumerate(zip(comparison.devices, records, strict=True)):
        best = np.minimum.accumulate([trial.ms() for trial in record.trials] or [each.time_ms])
        steps = np.flatnonzero(np.r_[True, best[1:] < best[:-1]])
        steps = np.r_[steps, len(best) - 1]
        shares = min(best[-1], each.time_ms) / best[steps]
        style = _line_style(position)
        plot.step(steps + 1, 100 * shares, where="post", label=_tag(each), **style)
    plot.set(xscale="log", xlabel="trials", ylabel="% of its best speed", ylim=(0, 105))
    _plain_log(plot.xaxis)
    _add_legend(plot, 2)
    return svg(plot)


def _stacked(rows: Sequence[str], parts: Mapping[str, Sequence[float]], unit: str) -> Axes:
    plot, left = _new_axes(0.9 + _ROW_INCHES * len(rows)), np.zeros(len(rows))
    for position, (name, amounts) in enumerate(parts.items()):
        style: dict[str, Any] = {"color": COLOURS[position], "hatch": HATCHES[position]}
        bars = plot.barh(range(len(rows)), amounts, left=left, label=name, ec="white", **style)
        left = left + amounts
    totals = [f"{total:,.0f}" if unit == "trials" else number(total) for total in left]
    plot.bar_label(bars, totals, padding=3)
    plot.set(xlabel=unit, xlim=(0, 1.17 * left.max()), ylim=(len(rows) - 0.4, -0.6))
    plot.set_yticks(range(len(rows)), rows)
    _add_legend(plot, 3)
    return plot


def phases(record: DeviceRecord) -> str:
    """Uses only calls without chunks, because the phases of chunks overlap."""
    whole = [t for t in record.trials if t.right and t.config.get(CHUNKS, 1) == 1]
    medians: dict[str, dict[str, float]] = {}
    for side, phase in HOST_PHASES.items():
        times: dict[str, list[float]] = {}
        # A very slow kernel is timed without transfers, so leave it out.
        for trial in (t for t in whole if side in t.config and t.time_ms != t.kernel_ms):
            times.setdefault(str(trial.config[side]), []).append(trial.ms(phase))
        medians[phase] = {name: statistics.median(own) for name, own in times.items()}
    sides = [own for own in medians.values() if own]
    names = [name for name in (sides[0] if sides else ()) if all(name in own for own in sides)]
    if not names:
        return ""
    parts = {
        "upload": [medians["upload_ms"].get(name, 0) for name in names],
        "kernel": [min(trial.ms("kernel_ms") for trial in whole)] * len(names),
        "download": [medians["download_ms"].get(name, 0) for name in names],
    }
    return svg(_stacked([*map(short, names)], parts, "ms"))


def failures(comparison: Comparison, records: Sequence[DeviceRecord]) -> str:
    counts = [Counter(t.status for t in record.trials if not t.right) for record in records]
    causes = [status for status in get_args(Status) if any(own[status] for own in counts)]
    if not causes:
        return ""
    parts = {cause: [float(own[cause]) for own in counts] for cause in causes}
    plot = _stacked([*map(_tag, comparison.devices)], parts, "trials")
    plot.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    return svg(plot)


def roofline(comparison: Comparison, records: Sequence[DeviceRecord]) -> str:
    pairs = [(d, r) for d, r in zip(comparison.devices, records, strict=True) if d.roofline_share]
    if not pairs:
        return ""
    if not all(each.gflops and each.gbs for each, _ in pairs):
        # With no arithmetic, the roofline is the memory's bandwidth alone.
        shares = {"kernel": [100 * (each.roofline_share or 0) for each, _ in pairs]}
        bars = _stacked([_tag(each) for each, _ in pairs], shares, "% of the probed bandwidth")
        return svg(bars)
    plot = _with_legend(len(pairs))
    for each, record in pairs:
        bandwidth = bandwidth_gbs(record.probe)
        peak = peak_gflops(record.probe, record.search.size.dtype)
        assert bandwidth and peak and each.gflops and each.gbs
        intensity, ridge = each.gflops / each.gbs, peak / bandwidth
        xs = np.array([min(intensity, ridge, 1) / 4, ridge, 4 * max(intensity, ridge, 25)])
        style = _line_style(comparison.devices.index(each))
        plot.plot(xs, np.minimum(xs * bandwidth, peak), label=_tag(each), markevery=[], **style)
        plot.plot([intensity], [each.gflops], **{**style, "markersize": 7})
    plot.set(xscale="log", yscale="log", xlabel="flops a byte", ylabel="GFLOP/s")
    _plain_log(plot.xaxis)
    _plain_log(plot.yaxis)
    _add_legend(plot, 2)
    return svg(plot)


def transfers(probe: Probed, part: str, strategies: Sequence[str]) -> str:
    """`strategies` lists all strategies, so that each has the same line style in every figure."""
    curves = {name: own[part]["ms"] for name, own in probe.figures.get("memory", {}).items() if own}
    if not curves:
        return ""
    plot = _new_axes(2.9)
    for name, curve in curves.items():
        style = _line_style(strategies.index(name))
        plot.plot([*map(int, curve)], [*curve.values()], label=short(name), **style)
    plot.set(xscale="log", yscale="log", ylabel="ms")
    _plain_log(plot.xaxis)
    _plain_log(plot.yaxis)
    sizes = sorted({int(size) for curve in curves.values() for size in curve})[::2]
    plot.set_xticks(sizes, [*map(byte_size, sizes)])
    _add_legend(plot, 3)
    return svg(plot)
