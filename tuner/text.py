"""Formats numbers, names and tables for a terminal or a notebook.

cltune's own text is ASCII, so that `print(result)` works under any encoding.
"""

import copy
import html
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from rich.table import Table

WIDTH = 100
# One part of a summary: text that is laid out already, or a table. Empty text is left out.
Block: TypeAlias = "str | Table"
# The style of a table's first row, if that names the columns.
_HEAD = "bold"


class Detail(str):
    """A search's note that asks nothing of the user. The short summary leaves it out."""

    __slots__ = ()


def times(gain: float) -> str:
    if gain >= 9.95:
        return f"{gain:,.0f}x"
    return f"{gain:.1f}x" if gain >= 2 else f"{gain:.2f}x"


def joules(value: float) -> str:
    if value >= 1:
        return f"{number(value)} J"
    if value >= 1e-3:
        return f"{number(value * 1e3)} mJ"
    return f"{number(value * 1e6)} uJ"


def figures(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{printable(name)}={value:.5g}" for name, value in metrics.items())


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 1000 else f"{value:#.3g}".rstrip(".") + " ms"


def number(figure: float) -> str:
    if not figure:
        return "0"
    return f"{figure:,.0f}" if figure >= 99.95 else f"{figure:#.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], last: str = "and") -> str:
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def abridged(names: Sequence[str], most: int = 12) -> str:
    """Lists names from a file, which may be many."""
    shown = printable(", ".join(names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"


def wall_clock_note(timer_fault: str) -> str:
    return f"The device's event timer is wrong: {timer_fault}. Kernels are timed by the wall clock."


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def wrapped(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def bullets(title: str, lines: Sequence[str]) -> str:
    """Returns "" if there are no lines."""
    return "\n".join([title, *(wrapped(line, "  - ", "    ") for line in lines)]) if lines else ""


def labelled(rows: Sequence[tuple[str, str]], indent: str = "", label_width: int = 0) -> str:
    """Puts each text beside its label, and wraps it. By default, the longest label just fits."""
    width = label_width or max(len(label) for label, _ in rows) + 2
    return "\n".join(
        wrapped(text, indent + label.ljust(width), indent + " " * width) for label, text in rows
    )


def table(
    title: str,
    rows: Sequence[Sequence[str | list[str]]],
    labels: int = 1,
    legend: str = "",
    has_head: bool = True,
) -> "Table":
    """The first `labels` columns hold words and align left. The others hold figures.

    A cell that is a list has several lines.
    """
    # Imported here, because a lookup uses this module and Rich is slow to load.
    from rich.table import Table
    from rich.text import Text

    made = Table.grid(padding=(0, 2))
    made.title, made.caption = title, legend
    for column in range(len(rows[0]) if rows else 0):
        made.add_column(justify="left" if column < labels else "right", vertical="bottom")
    for row in rows:
        cells = ([cell] if isinstance(cell, str) else cell for cell in row)
        made.add_row(*(Text("\n".join(map(printable, lines))) for lines in cells))
    if has_head and rows:
        made.rows[0].style = _HEAD
    return made


def labelled_table(title: str, rows: Sequence[tuple[str, str]]) -> "Table":
    """The rows of `labelled` as a table."""
    return table(title, rows, labels=2, has_head=False)


def table_text(shown: "Table") -> str:
    """A table is never squeezed to fit. Only its title and its legend are wrapped."""
    from rich.console import Console

    body = copy.copy(shown)
    body.title = body.caption = None
    lines = Console(width=2**20, height=1).render_lines(body, pad=False) if shown.rows else []
    rows = [("  " + "".join(part.text for part in line)).rstrip() for line in lines]
    legend = [wrapped(str(shown.caption), "  ", "  ")] if shown.caption else []
    return "\n".join([wrapped(str(shown.title)), *rows, *legend])


def blocks_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(b if isinstance(b, str) else table_text(b) for b in blocks if b)


def blocks_html(blocks: Iterable[Block]) -> str:
    """The same blocks for a notebook, which brings its own style for tables."""
    parts = (_text_html(b) if isinstance(b, str) else _table_html(b) for b in blocks if b)
    # Without these classes, Jupyter takes the text between two dollar signs for a formula.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _text_html(text: str) -> str:
    return f'<pre style="white-space: pre-wrap; margin: 1em 0">{html.escape(text)}</pre>'


def _table_html(shown: "Table") -> str:
    lines = [f"<p><b>{html.escape(printable(str(shown.title)))}</b></p>"]
    if shown.rows:
        lines += ['<table style="margin-left: 0">', *_rows_html(shown), "</table>"]
    if shown.caption:
        lines.append(f"<p>{html.escape(printable(str(shown.caption)))}</p>")
    return "\n".join(lines)


def _rows_html(shown: "Table") -> Iterator[str]:
    columns = [[*column.cells] for column in shown.columns]
    for number, row in enumerate(shown.rows):
        tag, cells = "th" if row.style == _HEAD else "td", []
        for column, texts in zip(shown.columns, columns, strict=True):
            style = f"text-align: {column.justify}; white-space: pre-wrap"
            cells.append(f'<{tag} style="{style}">{html.escape(str(texts[number]))}</{tag}>')
        yield f"<tr>{''.join(cells)}</tr>"
