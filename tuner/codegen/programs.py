"""The OpenCL programs of a header. A config has several if size or device shapes its source."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tuner.codegen import c_text, variables
from tuner.codegen.included import MOST_VALUES, PROBED_VALUES, IncludedSizes
from tuner.codegen.tables import ConfigRow
from tuner.codegen.traced_space import TracedSpace, untraceable
from tuner.errors import RequestError
from tuner.expr import symbols, tracing
from tuner.expr.symbols import Variable
from tuner.hardware.device import KINDS
from tuner.space.source import GENERATED, Includes

MOST_PROGRAMS = 20_000
# The usual length of a list of lines.
_LIST_LENGTH = 4
# The devices and sizes on which a config is tried, to find the values of a dimension that it takes.
_SAMPLES = 64


@cache
def _pyopencl_headers() -> Includes:
    # Without importing it, which needs an OpenCL library.
    found = importlib.util.find_spec("pyopencl")
    return Includes([Path(found.origin).parent / "cl"] if found and found.origin else [])


def self_contained(source: str) -> str:
    """Copies in pyopencl's own files, such as pyopencl-complex.h, which only pyopencl finds."""
    return _pyopencl_headers().expand(source, GENERATED)


class Programs:
    """Sources differ in few lines, so they share their lines, and their lists of lines.

    In `lists`, each list starts with its length. An item from 0 up is the number of a line. A
    negative one is the position of another list. A program is a source with its compiler options.
    """

    def __init__(self, alignment_of: Callable[[str, Sequence[str]], int]) -> None:
        self._alignment_of = alignment_of
        self._numbers: dict[tuple[str, tuple[str, ...]], int] = {}
        self._known: dict[str | tuple[int, ...], int] = {}
        self.lines: list[str] = []
        self.lists = [0]
        # Each different set of compiler options, with its number.
        self.options: dict[tuple[str, ...], int] = {}
        # For each program: its list, the alignment that its buffers need, and its options' number.
        self.programs: list[tuple[int, int, int]] = []

    def number(self, source: str, options: tuple[str, ...]) -> int:
        if (source, options) not in self._numbers:
            if len(self.programs) == MOST_PROGRAMS:
                raise RequestError(
                    f"The header would hold over {MOST_PROGRAMS:,} programs. "
                    "Include fewer devices, or fewer values."
                )
            items = [*map(self._line, c_text.pieces(self_contained(source)))]
            while self.programs and len(items) > 2 * _LIST_LENGTH:
                items = [*map(self._list, _cut(items))]
            alignment = self._alignment_of(source, options)
            options_number = self.options.setdefault(options, len(self.options))
            self._numbers[source, options] = len(self.programs)
            self.programs.append((self._list(tuple(items)), alignment, options_number))
        return self._numbers[source, options]

    def _line(self, text: str) -> int:
        """The first program is written out in full, to be read."""
        if text in self._known and self.programs:
            return self._known[text]
        self._known.setdefault(text, len(self.lines))
        self.lines.append(text)
        return len(self.lines) - 1

    def _list(self, items: tuple[int, ...]) -> int:
        if len(items) == 1:
            return items[0]
        if items not in self._known:
            self._known[items] = -len(self.lists)
            self.lists += [len(items), *items]
        return self._known[items]


def _cut(items: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The items themselves say where a list ends, so equal stretches give equal lists."""
    start = 0
    for end, item in enumerate(items, 1):
        is_last = item * 2654435761 % 2**32 < 2**32 // _LIST_LENGTH and end > start + 1
        if is_last or end == len(items):
            yield tuple(items[start:end])
            start = end


class SourceTracer:
    """Gives each config an expression for the number of its program, which is -1 if it has none."""

    def __init__(
        self,
        traced: TracedSpace,
        sizes: IncludedSizes,
        dims: Mapping[str, Any],
        drawer: variables.SampleDrawer,
        programs: Programs,
    ) -> None:
        self._space, self._sizes, self._dims = traced.space, sizes, dims
        self._drawer, self._programs = drawer, programs
        self._fits = traced.fits
        # The dimensions whose values are written into a source.
        self.shaping: set[str] = set()

    def program_of(self, row: ConfigRow) -> Any:
        if row.extent is None:
            return -1
        # With one value, a dimension need not be traced.
        fixed = {name: min(values) for name, values in row.extent.items() if len(values) == 1}
        applies = symbols.all_of(*(self._dims[name] == value for name, value in fixed.items()))
        return symbols.select(applies, self._traced(row, {**self._dims, **fixed}), -1)

    def _traced(self, row: ConfigRow, dims: Mapping[str, Any]) -> Any:
        kinds = [kind for kind in KINDS if kind in row.kinds]

        def render(values: dict[str, Any]) -> str:
            try:
                return self._space.render(row.config, values)
            except RequestError as error:
                # Tracing tells by the kind of an error whether a real number would do.
                raise error.__cause__ or error from None

        taken: dict[str, Sequence[int]] = {}

        def values_of(variable: Variable) -> Sequence[int]:
            if variable.name not in taken:
                taken[variable.name] = self._values_taken(variable, row)
            return taken[variable.name]

        values = {**dims, "device": variables.device_variables(kinds)}
        real = {name: x for name, x in dims.items() if not isinstance(x, Variable)}
        example = {
            **self._sizes.example.context,
            **real,
            "device": variables.plain_device(kinds[0]),
        }
        try:
            tree = tracing.explore_checked(render, render, values, example, values_of)
        except tracing.UntraceableError as error:
            raise untraceable(f"The source of {self._space.name}", error) from None
        number = partial(self._programs.number, options=self._space.options_of(row.config))
        return tracing.merged(tracing.mapped(tree, number, -1))

    def _values_taken(self, variable: Variable, row: ConfigRow) -> Sequence[int]:
        """Of a dimension that shapes the source: the values at which the config can run."""
        name = variable.name.removesuffix("_")
        if variable is not self._dims.get(name):
            return variable.values or self._drawer.usual_values(variable)
        self.shaping.add(name)
        if needed := (row.extent or {}).get(name):
            return sorted(needed)
        listed = self._sizes.values[name]
        tried = np.array(listed or PROBED_VALUES[1:])
        samples = self._drawer.draw(_SAMPLES, [*row.kinds]) | variables.codes_of(
            self._space, [row.config]
        )
        if not listed:
            # The other dimensions are large, as the long side of a narrow matrix is.
            free = (x for x, own in self._sizes.values.items() if not own)
            samples |= variables.lengths_of({x: self._sizes.example.values[x] for x in free})
        fits = symbols.evaluator(samples | {variable.name: tried[:, None]})(self._fits)
        values: list[int] = tried[np.broadcast_to(fits, (len(tried), _SAMPLES)).any(1)].tolist()
        if listed:
            return values or [listed[0]]
        return values if values and max(values) <= MOST_VALUES else []
