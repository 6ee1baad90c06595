"""What is known of a value in a line: its type in C, its type in NumPy, and its range."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.clc.inference import quotient
from tuner.clc.tree import Node
from tuner.clc.types import BOOL, DOUBLE, FLOAT, INT, LONG, ULONG, Dtype, limits, promoted

Range = tuple[int, int]


@dataclass(frozen=True)
class Value:
    node: Node
    dtype: Dtype
    # The type that NumPy would give it. Bytes are added as `int` in C, and as bytes in NumPy.
    numpy_dtype: Dtype
    # The least and the largest that it can be. A float has no use for them.
    low: int = 0
    high: int = 0
    # Like a Python number in NumPy, a weak value takes on the type of what it meets.
    is_weak: bool = False
    # Whether the user wrote its type, in a cast, a declaration or a suffix. C's rules then hold.
    is_written: bool = False
    # Whether it comes from an array of integers that a float cannot hold.
    is_from_wide_integers: bool = False
    # The node itself, if it casts the result of an unsigned operation back to a signed type.
    cast_back: Node | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def needs_a_double(self) -> bool:
        return self.is_from_wide_integers and not self.is_float and not self.fits(FLOAT)

    def fits(self, dtype: Dtype) -> bool:
        """Whether the type holds each value that this one can have."""
        if self.is_float:
            return dtype.kind == "f" and dtype.itemsize >= self.numpy_dtype.itemsize
        if dtype.kind == "f":
            return bool(max(-self.low, self.high) <= 2 ** (np.finfo(dtype).nmant + 1))
        return limits(dtype)[0] <= self.low and self.high <= limits(dtype)[1]

    def within(self, low: int, high: int) -> "Value":
        return replace(self, low=low, high=high)


def any_value(node: Node, dtype: Dtype, is_written: bool = True) -> Value:
    low, high = (0, 0) if dtype.kind == "f" else limits(dtype)
    return Value(node, dtype, dtype, low, high, is_written=is_written)


def either(one: Value, other: Value) -> Value:
    """What is known of a variable where two paths meet."""
    return replace(
        one.within(min(one.low, other.low), max(one.high, other.high)),
        is_from_wide_integers=one.is_from_wide_integers or other.is_from_wide_integers,
    )


def numpy_dtype_of(values: Sequence[Value], always_adapts: bool = False) -> Dtype:
    """NumPy's result type. A literal that the other type cannot hold widens the result."""
    strong = [value.numpy_dtype for value in values if not value.is_weak]
    dtype = np.result_type(*strong) if strong else LONG
    for value in values:
        if value.is_weak and dtype == BOOL:
            dtype = LONG
        elif value.is_weak and value.low == value.high and not (always_adapts or value.fits(dtype)):
            dtype = np.result_type(dtype, value.dtype)
    return dtype


def range_of(op: str, left: Value, right: Value) -> Range:
    """The range of an operation on integers, before it wraps."""
    if op in ("+", "-", "*"):
        ends = [(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        results = [a + b if op == "+" else a - b if op == "-" else a * b for a, b in ends]
        return min(results), max(results)
    most, is_signed = max(-left.low, left.high), min(left.low, right.low) < 0
    if op == "/" and right.low > 0:
        results = [quotient(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        return min(results), max(results)
    if op == "/":
        return (-most, most) if is_signed else (0, most)
    if op == "%":
        most = min(most, max(-right.low, right.high, 1) - 1)
        return (-most, most) if left.low < 0 else (0, most)
    if op == "&" and max(left.low, right.low) >= 0:
        return 0, min(each.high for each in (left, right) if each.low >= 0)
    top = 2 ** max(left.high, right.high, ~left.low, ~right.low, 0).bit_length()
    return (-top, top - 1) if is_signed else (0, top - 1)


def range_where(op: str, value: Value, other: Value) -> Value:
    """Narrows an integer's range to where `value op other` is true."""
    low, high = value.low, value.high
    if op in ("<", "<=", "=="):
        high = min(high, other.high - (op == "<"))
    if op in (">", ">=", "=="):
        low = max(low, other.low + (op == ">"))
    return value.within(low, high) if low <= high else value


def holding_dtype(usual: Dtype, values: Sequence[Value], may_wrap: bool) -> Dtype:
    """The type of an output: `usual`, unless that loses one of the values that are assigned.

    With `may_wrap`, it may lose what NumPy would lose too, as in a sum of two bytes.
    """

    def holds(dtype: Dtype, value: Value) -> bool:
        if value.fits(dtype):
            return True
        wraps_in_numpy = dtype.kind != "f" and np.can_cast(value.numpy_dtype, dtype)
        return may_wrap and wraps_in_numpy and not value.is_weak

    if any(value.is_float for value in values):
        choices = [FLOAT, DOUBLE]
    else:
        in_numpy = np.result_type(BOOL, *(value.numpy_dtype for value in values))
        size = max((promoted(value.dtype).itemsize for value in values), default=4)
        choices = (
            [in_numpy] if may_wrap and in_numpy.kind != "f" and in_numpy.itemsize <= size else []
        )
        choices += [dtype for dtype in (INT, LONG, ULONG) if dtype.itemsize >= size]
    holding = (x for x in (usual, *choices) if all(holds(x, value) for value in values))
    return next(holding, DOUBLE)
