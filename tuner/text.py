"""Numbers, names and tables as a terminal shows them.

cltune's own words are ASCII, so that `print(result)` works under any encoding.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

WIDTH = 100


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 1000 else f"{value:#.3g}".rstrip(".") + " ms"


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 99.95 else f"{figure:#.3g}" if figure else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def wall_clock_note(timer_fault: str) -> str:
    return f"The device's event timer is wrong: {timer_fault}. Kernels are timed by the wall clock."


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name from a file cannot steer the terminal."""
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
    """Nothing where there are no lines."""
    return "\n".join([title, *(wrapped(line, "  - ", "    ") for line in lines)]) if lines else ""


@dataclass(frozen=True)
class Table:
    """The first `labels` columns hold words, and the others figures."""

    title: str
    rows: Sequence[Sequence[str]]
    labels: int = 1
    legend: str = ""

    def __str__(self) -> str:
        rows = [[*map(printable, row)] for row in self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def padded(column: int, cell: str) -> str:
            gap = " " * (widths[column] - cell_len(cell))
            return cell + gap if column < self.labels else gap + cell

        lines = ["  ".join(["", *map(padded, range(len(row)), row)]).rstrip() for row in rows]
        legend = [wrapped(self.legend, "  ", "  ")] if self.legend else []
        return "\n".join([wrapped(self.title), *lines, *legend])
