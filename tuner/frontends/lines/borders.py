"""What a line gets outside an array: the choice `border`, and the scalar `cval`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tuner.clc.types import promoted
from tuner.expr.formula import Formula, SaturatedFormula
from tuner.frontends.lines.typed_line import TypedLine
from tuner.space.built_in_geometry import BORDERS
from tuner.space.scalars import Scalar


class Border:
    """`given` has the public function's arguments."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        default, self._cval = given["border"], given["cval"]
        # The values of the dimension `border`.
        self.names = [default, *(name for name in BORDERS if name != default)]
        # A user's reference may know only its own value.
        tests = [3] if given["reference"] is None and default == "constant" else []
        outside = _BorderValue("cval", 0).converted(self._cval)
        self.scalar = _BorderValue("cval", outside, test_values=tests, optional=True)

    def keywords(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For a user's reference."""
        border = self.names[values.get("border", 0)]
        return {"border": border, "cval": values.get("cval", self._cval)}


class _BorderValue(Scalar):
    """A double, or a 64-bit integer where a double would round it."""

    def converted(self, given: Any) -> np.generic:
        if isinstance(given, int | np.integer) and abs(int(given)) > 2**53:
            for kind in (np.int64, np.uint64):
                if np.iinfo(kind).min <= int(given) <= np.iinfo(kind).max:
                    return kind(given)
        return _DOUBLE.converted(given)


_DOUBLE = Scalar("cval", np.float64(0))


def border_value(name: str, line: TypedLine) -> Formula:
    """`cval` in the type of one array. An integer cuts off a fraction, and saturates."""
    dtype = line.types[name]
    if dtype.kind == "f":
        return Formula(f"{dtype.name}(cval)", ("cval",))
    if dtype.kind == "b":
        return Formula("int32(1 if cval != 0 else 0)", ("cval",))
    if dtype.itemsize == 8:
        # A header can turn a double into an integer only below 9e18.
        most = 8.9e18
        clamped = f"min(max(cval, {-most if dtype.kind == 'i' else 0.0}), {most})"
        return SaturatedFormula(f"{dtype.name}(int({clamped}) if cval == cval else 0)", ("cval",))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    nearest = (
        f"{high} if cval >= {high} else int(cval) if cval > {low} else {low} if cval < 0 else 0"
    )
    # As an argument, a byte is 5% slower than an int on NVIDIA's GPUs.
    return Formula(f"{promoted(dtype).name}({nearest})", ("cval",))
