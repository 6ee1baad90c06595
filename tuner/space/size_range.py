"""Many sizes as one request: a range such as `m=1..4096`, or a CSV file of sizes with counts."""

import csv
import io
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.space.size import Size, parse_dims
from tuner.space.space import BaseSpace
from tuner.system.files import decoded

RangeLike = str | os.PathLike[str] | Mapping[str, int | range | tuple[int, int]]
Bounds = Mapping[str, tuple[int, int]]

_MOST_SIZES = 1200
# Larger sizes are not drawn, because their references would take most of a search's time.
_MOST_BYTES = {"cpu": 2**26, "gpu": 200 * 2**20}
_MOST_FLOPS = {"cpu": 2**34, "gpu": 2**38}
_DRAWS = 20_000
SPAN = re.compile(r"(\d+)\s*\.\.\s*(\d+)")
_ROUND = 16


@dataclass(frozen=True)
class SizeRange:
    # The least and the largest value of each dimension, but for optional ones that are not in use.
    bounds: Bounds
    dtype: str
    # The sizes of a file, with their counts. Empty for a range.
    counts: Mapping[Size, int]

    def sample(self, space: BaseSpace, device: Device) -> list[Size]:
        """The sizes to measure, the most important first. The same request gives the same ones."""
        if self.counts:
            load = {size: count * space.host_bytes(size) for size, count in self.counts.items()}
            return sorted(load, key=load.__getitem__, reverse=True)[:_MOST_SIZES]
        drawn = [*dict.fromkeys(islice(self._draws(space), _DRAWS // 5))]
        if not drawn:
            limits = "; ".join(limit.label for limit in space.size_limits)
            raise RequestError(f"{space.name} takes no size in {as_text(self.bounds)}: {limits}.")
        kind = "cpu" if device.kind == "cpu" else "gpu"
        excess = {
            size: max(
                space.host_bytes(size) / _MOST_BYTES[kind],
                (space.flops(size.context) or 0) / _MOST_FLOPS[kind],
            )
            for size in drawn
        }
        limit = max(1, sorted(excess.values())[len(excess) // 20])
        fitting = [size for size in drawn if excess[size] <= limit]
        # Draws on a log scale are mostly small, so every other size is the largest of several.
        blocks = [fitting[start : start + 6] for start in range(0, len(fitting), 6)]
        picks = (
            size for block in blocks for size in (block[0], max(block, key=excess.__getitem__))
        )
        return [*dict.fromkeys([*picks, *fitting])][:_MOST_SIZES]

    def _draws(self, space: BaseSpace) -> Iterator[Size]:
        rng, plain = np.random.default_rng(0), Size(space.dims, self.dtype, space.optional_dims)
        for _ in range(_DRAWS):
            # Programs have round sizes and ragged ones, and a kernel can suit only one kind.
            step = _ROUND if rng.random() < 0.5 else 1
            size = plain.changed({n: _draw(rng, *span, step) for n, span in self.bounds.items()})
            if not space.broken_limit(size):
                yield size


def _draw(rng: np.random.Generator, low: int, high: int, step: int) -> int:
    if low < 1:
        return int(rng.integers(low, high + 1))
    value = round(math.exp(rng.uniform(math.log(low - 0.5), math.log(high + 0.5))))
    return min(max(value if value < 2 * step else round(value / step) * step, low), high)


def as_text(bounds: Bounds) -> str:
    spans = {name: f"{low}..{high}" if low < high else low for name, (low, high) in bounds.items()}
    return ",".join(f"{name}={span}" for name, span in spans.items())


def from_text(text: str) -> Bounds:
    spans = {name: span.split("..") for name, span in (part.split("=") for part in text.split(","))}
    return {name: (int(ends[0]), int(ends[-1])) for name, ends in spans.items()}


def is_range(given: Any) -> bool:
    if isinstance(given, Mapping):
        return any(isinstance(span, range | tuple | list) for span in given.values())
    if isinstance(given, str):
        return given.startswith("@") or ".." in given
    return isinstance(given, os.PathLike)


def parse_range(space: BaseSpace, given: Any, dtype: DTypeLike | None) -> SizeRange:
    if not space.any_size:
        raise RequestError(
            f"A range runs each config at many sizes, and {space.name} does not have "
            "any_size=True. Add that, or search each size by itself."
        )
    if isinstance(given, Mapping):
        ends: list[Any] = [{n: _ends(n, span)[end] for n, span in given.items()} for end in (0, 1)]
    elif isinstance(given, str) and not given.startswith("@"):
        ends = [SPAN.sub(end, given) for end in (r"\1", r"\2")]
        if ".." in ends[0]:
            raise RequestError(f"Cannot read the range {given!r}. Write it as in n=1..4096.")
    else:
        name = given[1:] if isinstance(given, str) else given
        return _of_file(space, Path(name).expanduser(), dtype)
    low, high = ({**space.dims, **parse_dims(x, [*space.dims], space.optional_dims)} for x in ends)
    if name := next((name for name in low if low[name] > high[name]), ""):
        raise RequestError(
            f"The range of {name} ends before it starts. Write {high[name]}..{low[name]}."
        )
    bounds = {name: (low[name], high[name]) for name in low}
    return SizeRange(_in_order(space, bounds), space.size(dtype=dtype).dtype, {})


def _ends(name: str, span: Any) -> tuple[Any, ...]:
    if isinstance(span, range) and span.step == 1 and span:
        return span[0], span[-1]
    ends = tuple(span) if isinstance(span, tuple | list) else (span, span)
    if len(ends) != 2 or isinstance(span, range):
        raise RequestError(f"The range of {name} is {span!r}. Give its ends, as in (1, 4096).")
    return ends


def _in_order(space: BaseSpace, bounds: Bounds) -> Bounds:
    unused = {name: (value, value) for name, value in space.optional_dims.items()}
    names = (name for name in [*space.dims, *unused] if name in bounds)
    return {name: bounds[name] for name in names if bounds[name] != unused.get(name)}


def _of_file(space: BaseSpace, path: Path, dtype: DTypeLike | None) -> SizeRange:
    counts: Mapping[Size, int] = read_sizes(path, space, dtype)
    held = list(dict.fromkeys(size.dtype for size in counts))
    wanted = [space.size(dtype=dtype).dtype] if dtype is not None else held
    if len(wanted) > 1:
        raise RequestError(f"{path} has sizes of {' and '.join(held)}. Choose one with --dtype.")
    counts = {size: count for size, count in counts.items() if size.dtype in wanted and count}
    if not counts:
        raise RequestError(f"{path} has no size{f' of {wanted[0]}' if held else ''}. Add a row.")
    columns = {name: [size.values[name] for size in counts] for name in next(iter(counts)).values}
    bounds = {name: (min(values), max(values)) for name, values in columns.items()}
    return SizeRange(_in_order(space, bounds), wanted[0], counts)


MAX_BYTES = 2**22
_MAX_ROWS = 100_000
# pandas writes 8.0. But 8.000 could have a thousands separator.
_WHOLE = re.compile(r"[0-9]{1,18}(\.00?)?")


def read_sizes(path: Path, space: BaseSpace, dtype: DTypeLike | None = None) -> Counter[Size]:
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
        with decoded(path.open("rb")) as file:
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
    header: list[str], cells: tuple[str, ...], space: BaseSpace, dtype: DTypeLike | None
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


def sizes_as_csv(space: BaseSpace, counts: Mapping[Size, int]) -> str:
    optional = (name for name in space.optional_dims if any(name in size.dims for size in counts))
    text = io.StringIO()
    writer = csv.DictWriter(text, [*space.dims, *optional, "dtype", "count"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({**size.dims, "dtype": size.dtype, "count": n} for size, n in counts.items())
    return text.getvalue()
