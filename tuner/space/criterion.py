"""Decides whether a run's outputs are right: by bounds, or by the user's own function."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tuner import host
from tuner.space.dtypes import as_numbers, column_views, columns, leaves
from tuner.space.plan import Array, Arrays

# Temporary arrays of this many values fit in the cache.
_BLOCK = 2**16


def blocks(*arrays: Array) -> Iterator[tuple[int, list[Array]]]:
    """Yields matching slices of flat arrays, each with the index at which it starts."""
    for start in range(0, len(arrays[0]), _BLOCK):
        yield start, [array[start : start + _BLOCK] for array in arrays]


@dataclass(frozen=True)
class Bounds:
    """Flat arrays of the output's own number type. Where NaN is right, both bounds are NaN."""

    low: Array
    high: Array

    def poison(self, output: Array) -> None:
        """Fills `output` with values that are wrong everywhere."""

        def fill(part: Array, high: Array) -> None:
            part[:] = np.where(np.isnan(high), 0, np.nan) if high.dtype.kind == "f" else high + 1

        host.in_parts(fill, as_numbers(output), self.high)

    def holds(self, output: Array) -> bool:
        def has_wrong(*parts: Array) -> bool:
            return any(_outside(*block).any() for _, block in blocks(*parts))

        return not any(host.in_parts(has_wrong, as_numbers(output), self.low, self.high))

    def share_outside(self, output: Array) -> float:
        return float(np.mean(_outside(as_numbers(output), self.low, self.high)))

    def describe_mismatch(
        self, name: str, output: Array, allowed: int = 0, advice: str = ""
    ) -> str:
        """Describes the worst value. Returns "" if at most `allowed` are wrong, and none is NaN."""
        if self.holds(output):
            return ""
        values = as_numbers(output)
        count, worst, most, has_nan = 0, 0, -1.0, False
        for start, block in blocks(values, self.low, self.high):
            wrong = _outside(*block)
            count += int(np.count_nonzero(wrong))
            has_nan |= bool(np.isnan(block[0][wrong]).any())
            if most < np.inf and wrong.any():
                excess = _excess(*block)
                # A NaN counts as the worst value.
                at = int(excess.argmax())
                # A correct value can have an excess of NaN too, such as an expected infinity.
                if not wrong[at]:
                    at = int(np.where(wrong, excess, -1).argmax())
                if not excess[at] <= most:
                    worst, most = start + at, excess[at]
        if count <= allowed and not has_nan:
            return ""
        element, part = divmod(worst, values.size // output.size)
        index = ", ".join(map(str, np.unravel_index(element, output.shape)))
        fields = [
            path for path, view in leaves(np.empty((), output.dtype)) for _ in as_numbers(view)
        ]
        low, high = self.low[worst], self.high[worst]
        wanted = f"from {low!s} to {high!s}" if low < high else f"{low!s}"
        way_out = "rtol= and atol= set" if low.dtype.kind == "f" else f"atol={{{name!r}: N}} sets"
        advice = advice or f"{way_out} what is allowed."
        excused = f" mismatches= allows {allowed:,}, and no NaN." if allowed else ""
        return (
            f"{name}[{index}]{fields[part]} is {values[worst]!s}, and should be {wanted}. "
            f"{count:,} of {values.size:,} values are wrong or unwritten, and that is the worst. "
            f"{advice}{excused}"
        )


@np.errstate(all="ignore")
def _excess(values: Array, low: Array, high: Array) -> Array:
    """How far each value is outside its range, in widths of the range or at least one rounding."""
    step = np.finfo(high.dtype).eps if high.dtype.kind == "f" else 0
    wide = np.result_type(high, np.float32)
    values, low, high = (array.astype(wide, copy=False) for array in (values, low, high))
    widths = np.maximum(high - low, step * np.abs(high) if step else 1)
    excess: Array = np.maximum(low - values, values - high)
    return np.asarray(np.divide(excess, widths, out=excess))


def _outside(values: Array, low: Array, high: Array) -> Array:
    with np.errstate(invalid="ignore"):
        wrong: Array = ~((values >= low) & (values <= high))
        if values.dtype.kind == "f" and wrong.any():
            wrong &= ~(np.isnan(values) & np.isnan(low))
    return wrong


# Returns what is wrong with the outputs, or "".
Verifier = Callable[[Arrays], str]


@dataclass(frozen=True)
class Allowance:
    """How many of an output's values may be out of bounds."""

    share: float = 0.0
    # On data that the user has not seen, the count may be higher by chance.
    has_margin: bool = False
    # What to do about a wrong value, for a space that has no rtol and atol.
    advice: str = ""

    def of(self, values: int) -> int:
        expected = self.share * values
        margin = 4 * math.sqrt(expected) + 1 if self.has_margin and self.share else 0
        # A product such as 0.29 * 100 falls just short of the whole number.
        return min(math.floor(expected + margin + 1e-9), values - 1)


@dataclass(frozen=True)
class Criterion:
    # By column. It is empty until there is a reference, and if `verifier` decides.
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    allowance: Allowance = Allowance()
    verifier: Verifier | None = None
    # False where the verifier decides which values count, as in a compaction.
    needs_all_values: bool = True

    def covers(self, name: str) -> bool:
        return bool(self.verifier) or any(path.partition(".")[0] == name for path in self.bounds)

    def poison(self, name: str, output: Array) -> None:
        """Fills an output with values that are wrong."""
        if name in self.bounds:
            return self.bounds[name].poison(output)
        output.reshape(-1).view(np.uint8)[:] = 0xFF
        for path, view in column_views(name, output).items():
            if path in self.bounds:
                self.bounds[path].poison(column := view.copy())
                view[...] = column
        return None

    def holds(self, outputs: Arrays) -> bool:
        """Whether every value is within its bounds, with no mismatch excused."""
        return all(bounds.holds(column) for _, bounds, column in self._bounded(outputs))

    def error(self, outputs: Arrays) -> str:
        """Returns what is wrong, or ""."""
        if self.verifier:
            return self.verifier(outputs)
        allowance = self.allowance
        errors = (
            bounds.describe_mismatch(path, column, allowance.of(bounds.low.size), allowance.advice)
            for path, bounds, column in self._bounded(outputs)
        )
        return next(filter(None, errors), "")

    def _bounded(self, outputs: Arrays) -> list[tuple[str, Bounds, Array]]:
        return [(n, self.bounds[n], x) for n, x in columns(outputs).items() if n in self.bounds]
