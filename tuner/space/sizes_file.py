"""A CSV table of an application's sizes: a column for each dimension, `dtype` and `count`."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.space.size import Size
from tuner.space.space import Space

MAX_BYTES = 2**22
_MAX_ROWS = 100_000
# pandas writes 8.0. But 8.000 could have a thousands separator.
_WHOLE = re.compile(r"[0-9]{1,18}(\.00?)?")


def read(path: Path, space: Space, dtype: DTypeLike | None = None) -> Counter[Size]:
    """`dtype` is for the rows that state none. A column that is left out has its default."""
    lines = _lines(path)
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    known = [*space.dims, *space.optional_dims, "dtype", "count"]
    header: list[str] = []
    rows: dict[tuple[str, ...], tuple[Size, int]] = {}
    counts: Counter[Size] = Counter()
    try:
        for cells in (tuple(map(str.strip, row)) for row in reader):
            if any(cells) and not header:
                header = _columns(cells, known)
            elif any(cells):
                size, count = rows[cells] = rows.get(cells) or _row(header, cells, space, dtype)
                counts[size] += count
            if len(rows) > _MAX_ROWS:
                raise RequestError(
                    f"It is over the limit of {_MAX_ROWS:,} different rows. Give a range instead."
                )
    except (RequestError, csv.Error) as error:
        raise RequestError(f"{path}, line {reader.line_num}: {error}") from None
    return counts


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise RequestError(f"{path} is over the limit of 4 MiB. Merge equal rows, with a count.")
    return text.splitlines()


def _columns(cells: tuple[str, ...], known: list[str]) -> list[str]:
    spelt = {name.lower(): name for name in known}
    names = [cell if cell in known else spelt.get(cell.lower(), cell) for cell in cells]
    for name in filter(None, names):
        if name not in known:
            raise RequestError(
                f"The first line must name the columns, and {name!r} is none. "
                f"{suggestion(name, known)}"
            )
        if names.count(name) > 1:
            raise RequestError(f"There are two columns {name}. Keep one.")
    return names


def _row(
    header: list[str], cells: tuple[str, ...], space: Space, dtype: DTypeLike | None
) -> tuple[Size, int]:
    if any(cells[len(header) :]) or any(
        cell and not name for name, cell in zip(header, cells, strict=False)
    ):
        raise RequestError("A value has no column. Name each column in the first line.")
    stated = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    if missing := [name for name in header if name in space.dims and name not in stated]:
        raise RequestError(f"The row has no {missing[0]}. Give a value for each dimension.")
    element = stated.pop("dtype", dtype)
    names = {
        n: stated.pop(n) for n in [*stated] if n in space.optional_dims and stated[n].isidentifier()
    }
    for name, cell in stated.items():
        if not _WHOLE.fullmatch(cell):
            raise RequestError(f"{name} is {cell!r}. Give a whole number, in digits alone.")
    numbers = {name: int(cell.partition(".")[0]) for name, cell in stated.items()}
    count = numbers.pop("count", 1)
    return space.size({**numbers, **names}, element), count


def render(space: Space, counts: Mapping[Size, int]) -> str:
    optional = (name for name in space.optional_dims if any(name in size.dims for size in counts))
    text = io.StringIO()
    writer = csv.DictWriter(text, [*space.dims, *optional, "dtype", "count"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({**size.dims, "dtype": size.dtype, "count": n} for size, n in counts.items())
    return text.getvalue()
