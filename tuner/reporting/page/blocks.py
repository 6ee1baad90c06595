"""The parts that a page is made of. `templates/report/` renders each, and escapes all its text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.table import Table

from tuner.reporting.comparison import Suggestion
from tuner.space.plan import digest
from tuner.trial import Config


@dataclass(frozen=True)
class Text:
    text: str
    style: Literal["answer", "lead", "plain", "aside"] = "plain"


@dataclass(frozen=True)
class Items:
    lines: Sequence[str]


@dataclass(frozen=True)
class Terms:
    meanings: Mapping[str, str]


@dataclass(frozen=True)
class Figure:
    value: str
    label: str
    # Why the value is surprising.
    reason: str = ""


@dataclass(frozen=True)
class Figures:
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Settings:
    title: str
    config: Config


@dataclass(frozen=True)
class Code:
    text: str
    wraps: bool = False


@dataclass(frozen=True)
class HeatMap:
    """A table whose percentages are shaded."""

    table: Table


@dataclass(frozen=True)
class Bar:
    label: str
    # The lengths of its parts, by their names in the legend.
    parts: Mapping[str, float]
    text: str
    tag: str = ""


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]
    caption: str = ""
    legend: Sequence[str] = ()

    @property
    def longest(self) -> float:
        return max(sum(bar.parts.values()) for bar in self.bars) or 1


@dataclass(frozen=True)
class PlotAxis:
    label: str
    log: bool = True
    # The labels of the ticks by their values. By default, they are round numbers.
    ticks: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True)
class Series:
    name: str
    # Each has x and y, and may have a text for the pointer.
    points: Sequence[Sequence[float | str]]
    shape: Literal["dots", "rings", "line", "steps"] = "dots"
    # Series with the same number look alike. By default, each has its own.
    style: int | None = None


@dataclass(frozen=True)
class Plot:
    """The browser draws it when it is first shown, at the width that it has there."""

    title: str
    x: PlotAxis
    y: PlotAxis
    series: Sequence[Series]
    caption: str = ""


@dataclass(frozen=True)
class Column:
    name: str
    # The texts of a column's values. If there are any, its cells are indices into them.
    levels: Sequence[str] = ()
    # The index of the column that is plotted against this one, if any.
    plotted: int | None = None


@dataclass(frozen=True)
class Data:
    """Rows for a table that sorts and filters, and for plots of its columns."""

    columns: Sequence[Column]
    # The row of a failed trial has one more cell, which is an index into `notes`.
    rows: Sequence[Sequence[Any]]
    # The index of the row to highlight, and of the column that is sorted at first.
    marked: int | None = None
    order: int = 0
    notes: Sequence[str] = ()
    # So many rows at the start are a fair sample of all trials.
    fair: int = 0


@dataclass(frozen=True)
class ColumnPlots:
    """Plots the columns of the `Data` in its card."""


@dataclass(frozen=True)
class Row:
    """Its blocks stand side by side where the screen has room."""

    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Fold:
    title: str
    blocks: Sequence["Block"] = field(repr=False)
    # What the reader learns without unfolding it.
    gist: str = ""
    anchor: str = ""
    badge: str = ""
    is_open: bool = False


_Words = Text | Items | Terms | Figures | Settings | Code | Suggestion
Block = _Words | Table | HeatMap | Bars | Plot | Data | ColumnPlots | Row | Fold


@dataclass(frozen=True)
class Question:
    anchor: str
    # For the menu.
    word: str
    title: str
    blocks: Sequence[Block]


def anchor(kind: str, name: str, *identity: object) -> str:
    """An anchor depends only on its target, so that a link works in every later report."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return "-".join([kind, *words[:4], digest(name, *map(str, identity))[:8]])


def rounded(figure: float | None) -> float | None:
    """Four digits keep the page small."""
    return None if figure is None else float(f"{figure:.4g}")
