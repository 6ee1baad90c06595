"""The operations on symbols: each with its C text, its NumPy function and its range of results."""

import operator
from collections.abc import Callable
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np

LARGEST = 2**63 - 1
Range = tuple[float, float]
ANY: Range = (-LARGEST, LARGEST)


class Operation(NamedTuple):
    # The C text, with `{}` for each operand.
    form: str
    evaluate: Callable[..., Any]
    # "int", "float" or "bool". "same" is a float if an operand is one, and "exact" takes none.
    kind: str
    # The least and the largest result, from those of the operands.
    range: Callable[..., Range] = lambda *_: ANY


def _at_corners(function: Callable[..., float]) -> Callable[..., Range]:
    """The range of a function that only rises or falls along each operand."""

    def extremes(*ranges: Range) -> Range:
        values = [*starmap(function, product(*ranges))]
        return min(values), max(values)

    return extremes


def _quotients(function: Callable[..., float]) -> Callable[..., Range]:
    return lambda a, b: _at_corners(function)(a, b) if b[0] > 0 else (-magnitude(a), magnitude(a))


def magnitude(*ranges: Range) -> float:
    return max(abs(end) for ends in ranges for end in ends)


def _ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def _to_int(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(function(x)).astype(np.int64)


def _monotone(form: str, function: Callable[..., Any]) -> Operation:
    return Operation(form, function, "same", _at_corners(function))


ADD = _monotone("{} + {}", operator.add)
SUBTRACT = _monotone("{} - {}", operator.sub)
MULTIPLY = _monotone("{} * {}", operator.mul)
NEGATE = _monotone("-{}", operator.neg)
DIVIDE = Operation("(double){} / {}", np.true_divide, "float")
# Python rounds a quotient down, and C rounds it toward zero.
FLOOR_DIVIDE = Operation(
    "cltune_floor_div({}, {})", np.floor_divide, "exact", _quotients(operator.floordiv)
)
CEIL_DIVIDE = Operation(
    "cltune_ceil_div({}, {})",
    lambda a, b: _ceil_div(np.asarray(a), b),
    "exact",
    _quotients(_ceil_div),
)
MODULO = Operation(
    "cltune_mod({}, {})", np.mod, "exact", lambda _, b: (0, b[1] - 1) if b[0] > 0 else ANY
)
GCD = Operation("cltune_gcd({}, {})", np.gcd, "exact", lambda a, b: (a[0] > 0, magnitude(a, b)))
POWER_OF_TWO = Operation("cltune_power_of_two({})", lambda n: np.left_shift(1, n), "exact")
BIT_COUNT = Operation("cltune_bit_count({})", np.bitwise_count, "exact", lambda _: (0, 64))
BIT_LENGTH = Operation(
    "cltune_bit_length({})", lambda n: np.frexp(n)[1], "exact", lambda _: (0, 64)
)
BIT_AND = Operation("{} & {}", operator.and_, "exact")
BIT_OR = Operation("{} | {}", operator.or_, "exact")
BIT_XOR = Operation("{} ^ {}", operator.xor, "exact")
MINIMUM = Operation("cltune_min({}, {})", np.minimum, "exact", _at_corners(min))
MAXIMUM = Operation("cltune_max({}, {})", np.maximum, "exact", _at_corners(max))
FLOOR = Operation("cltune_floor({})", _to_int(np.floor), "int")
CEIL = Operation("cltune_ceil({})", _to_int(np.ceil), "int")
TO_INT = Operation("cltune_trunc({})", _to_int(np.trunc), "int")
TO_FLOAT = Operation("(double){}", lambda x: np.asarray(x, float), "float")
SQRT = Operation("sqrt({})", np.sqrt, "float")
LOG2 = Operation("log2({})", np.log2, "float")
# A comparison is an `int` in C, and arithmetic on it could overflow.
WIDEN = Operation("(long long){}", _to_int(np.asarray), "int", lambda _: (0, 1))
LESS = Operation("{} < {}", operator.lt, "bool")
AT_MOST = Operation("{} <= {}", operator.le, "bool")
GREATER = Operation("{} > {}", operator.gt, "bool")
AT_LEAST = Operation("{} >= {}", operator.ge, "bool")
EQUAL = Operation("{} == {}", operator.eq, "bool")
UNEQUAL = Operation("{} != {}", operator.ne, "bool")
AND = Operation("{} && {}", np.logical_and, "bool")
OR = Operation("{} || {}", np.logical_or, "bool")
NOT = Operation("!{}", np.logical_not, "bool")
SELECT = Operation("{} ? {} : {}", np.where, "same", lambda _, a, b: (min(*a, *b), max(*a, *b)))
OPPOSITES = {LESS: AT_LEAST, AT_MOST: GREATER, EQUAL: UNEQUAL}
OPPOSITES |= {opposite: comparison for comparison, opposite in OPPOSITES.items()}
