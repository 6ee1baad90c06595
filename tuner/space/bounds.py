"""The range of values that counts as right for each element of an output."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner import host
from tuner.space.plan import Array


def comparable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The plain number type of which an output's elements are made."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if dtype.fields:
        return comparable(dtype[0].base)
    return np.dtype("uint8") if dtype.kind == "b" else dtype


def as_numbers(array: Array) -> Array:
    return array.reshape(-1).view(comparable(array.dtype))


@dataclass(frozen=True)
class Bounds:
    """Flat arrays of the output's own number type. Both are NaN where NaN is right."""

    low: Array
    high: Array

    def poison(self, output: Array) -> None:
        """Fills `output` with values that are wrong everywhere."""

        def fill(part: Array, high: Array) -> None:
            part[:] = np.where(np.isnan(high), 0, np.nan) if high.dtype.kind == "f" else high + 1

        host.in_parts(fill, as_numbers(output), self.high)

    def complaint(self, name: str, output: Array) -> str:
        """What is wrong with `output`, or nothing."""
        values = as_numbers(output)
        if not any(
            host.in_parts(lambda *parts: _outside(*parts).any(), values, self.low, self.high)
        ):
            return ""
        wrong = _outside(values, self.low, self.high)
        first = int(wrong.argmax())
        index = np.unravel_index(first * output.size // values.size, output.shape)
        low, high = self.low[first], self.high[first]
        wanted = f"from {low!s} to {high!s}" if low < high else f"{low!s}"
        return (
            f"{name}[{', '.join(map(str, index))}] is {values[first]!s}, and should be {wanted}. "
            f"{np.count_nonzero(wrong):,} of {values.size:,} values are wrong or unwritten."
        )


def _outside(values: Array, low: Array, high: Array) -> Array:
    with np.errstate(invalid="ignore"):
        wrong: Array = ~((values >= low) & (values <= high))
        if values.dtype.kind == "f" and wrong.any():
            wrong &= ~(np.isnan(values) & np.isnan(low))
    return wrong
