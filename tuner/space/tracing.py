"""Prints a Python function as a C expression, by calling it with symbols in place of numbers.

Each operation on a `Symbol` returns a new one that holds the C text. When the function branches on
a symbol, as `if` and `min` do, it is run once for each outcome, and the results are joined by `?:`.
"""

import builtins
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

# Python makes these return a real number, so the traced function is given stand-ins for them.
CONVERSIONS: dict[Any, str] = {
    **{int: "((long long){})", float: "((double){})"},
    **{math.sqrt: "sqrt({})", math.log2: "log2({})", math.gcd: "cltune_gcd({}, {})"},
    **{kind: f"(({kind.__name__}_t){{}})" for kind in (np.int8, np.int16, np.int32, np.int64)},
    **{kind: f"(({kind.__name__}_t){{}})" for kind in (np.uint8, np.uint16, np.uint32, np.uint64)},
    **{np.float32: "((float){})", np.float64: "((double){})"},
}
# These would tell a symbol from a number.
_INSPECTING = (isinstance, type, hasattr, getattr)
_MOST_RUNS = 256


# Not an `Exception`, so that the traced function cannot catch it by accident.
class _Untraceable(BaseException):
    pass


class _Undecided(BaseException):
    """The function branches on a condition for which this run has no outcome yet."""


def _operator(form: str, kind: str | None = None, swapped: bool = False) -> Any:
    def method(self: "Symbol", *others: Any) -> "Symbol":
        return self.derive(form, kind, *(*others, self) if swapped else (self, *others))

    return method


def _operators(form: str, kind: str | None = None) -> tuple[Any, Any]:
    """The methods for `symbol + x` and for `x + symbol`."""
    return _operator(form, kind), _operator(form, kind, swapped=True)


class Symbol:
    """A number that is known only when the C program runs.

    `kind` is "int", "float" or "bool", or "scalar" for a NumPy scalar, which can only be a result.
    """

    # Makes NumPy's numbers leave an operation to this class.
    __array_ufunc__ = None
    _negation: "Symbol | None" = None

    def __init__(self, text: str, kind: str, outcomes: Mapping[str, bool]) -> None:
        self.text, self.kind, self.outcomes = text, kind, outcomes

    def derive(self, form: str, kind: str | None, *operands: Any) -> "Symbol":
        """Puts the operands into `form`. The kind "exact" is an int that takes no float operand."""
        texts, kinds = zip(*map(_operand, operands), strict=True)
        if form.count("{}") != len(texts) or (kind == "exact" and "float" in kinds):
            raise _Untraceable
        if kind is None or kind == "exact":
            kind = "float" if "float" in kinds else "int"
        return Symbol(form.format(*texts), kind, self.outcomes)

    __add__, __radd__ = _operators("({} + {})")
    __sub__, __rsub__ = _operators("({} - {})")
    __mul__, __rmul__ = _operators("({} * {})")
    __truediv__, __rtruediv__ = _operators("((double){} / {})", "float")
    # Python rounds a quotient down, and C rounds it toward zero.
    _floor_div, __rfloordiv__ = _operators("cltune_floor_div({}, {})", "exact")
    __mod__, __rmod__ = _operators("cltune_mod({}, {})", "exact")
    __lshift__, __rlshift__ = _operators("({} * (1LL << {}))", "exact")
    __rshift__, __rrshift__ = _operators("((long long){} >> {})", "exact")
    __and__, __rand__ = _operators("({} & {})", "exact")
    __or__, __ror__ = _operators("({} | {})", "exact")
    __xor__, __rxor__ = _operators("({} ^ {})", "exact")
    __lt__, __gt__ = _operators("({} < {})", "bool")
    __le__, __ge__ = _operators("({} <= {})", "bool")
    __eq__, __ne__ = _operator("({} == {})", "bool"), _operator("({} != {})", "bool")
    __pos__, __invert__ = _operator("{}"), _operator("(~{})", "exact")
    __ceil__ = _operator("((long long)ceil({}))", "int")
    __floor__ = _operator("((long long)floor({}))", "int")

    def __bool__(self) -> bool:
        condition = self.text if self.kind == "bool" else f"({self.text} != 0)"
        if condition not in self.outcomes:
            raise _Undecided(condition)
        return self.outcomes[condition]

    def __abs__(self) -> "Symbol":
        return self.derive("fabs({})" if self.kind == "float" else "llabs({})", None, self)

    def __neg__(self) -> "Symbol":
        if self._negation is not None:
            return self._negation
        negated = self.derive("(-{})", None, self)
        negated._negation = +self
        return negated

    def __floordiv__(self, other: Any) -> Any:
        if self._negation is None:
            return self._floor_div(other)
        # So `-(-n // step)`, Python's way to round up, prints as one call.
        return -self.derive("cltune_ceil_div({}, {})", "exact", self._negation, other)

    def __pow__(self, exponent: Any) -> Any:
        if not (isinstance(exponent, int) and 0 <= exponent <= 8):
            raise _Untraceable
        return math.prod([self] * exponent)

    def __rpow__(self, base: Any) -> Any:
        if not (isinstance(base, int) and base == 2):
            raise _Untraceable
        return 1 << self

    def _refuse(self, *_: Any) -> NoReturn:
        raise _Untraceable

    __hash__ = __repr__ = __format__ = _refuse


def _operand(value: Any) -> tuple[str, str]:
    """The C text of a number or a symbol, and its kind."""
    if isinstance(value, Symbol) and value.kind != "scalar":
        # A comparison is an `int` in C, and arithmetic on it could overflow.
        return (
            (f"((long long){value.text})", "int")
            if value.kind == "bool"
            else (value.text, value.kind)
        )
    if isinstance(value, int | np.integer | np.bool_) and abs(int(value)) < 2**63:
        return (str(int(value)) if value >= 0 else f"({int(value)}LL)"), "int"
    if isinstance(value, float) and math.isfinite(value):
        return f"({float(value)!r})", "float"
    raise _Untraceable


class _StandIn:
    """Takes the place of a conversion, a function or a module in the traced function."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        # NumPy takes an object with this attribute as a dtype, as in `dtype == np.float32`.
        if name == "dtype" and isinstance(self._real, type):
            return np.dtype(self._real)
        return _substitute(getattr(self._real, name))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        real = self._real
        if isinstance(real, FunctionType):
            return _with_stand_ins(real)(*arguments, **keywords)
        symbol = next((each for each in arguments if isinstance(each, Symbol)), None)
        if symbol is None:
            return real(*arguments, **keywords)
        if real not in CONVERSIONS:
            raise _Untraceable
        if real is int and symbol.kind == "int":
            return symbol
        floats = (float, math.sqrt, math.log2)
        kind = "float" if real in floats else {int: "int", math.gcd: "exact"}.get(real, "scalar")
        return symbol.derive(CONVERSIONS[real], kind, *arguments)


def _substitute(value: Any) -> Any:
    if isinstance(value, partial):
        return partial(_substitute(value.func), *value.args, **value.keywords)
    is_special = any(value is each for each in (*CONVERSIONS, *_INSPECTING))
    return _StandIn(value) if is_special or isinstance(value, FunctionType | ModuleType) else value


def _with_stand_ins(function: FunctionType) -> FunctionType:
    """Returns a copy of the function whose globals and closure hold stand-ins."""
    names = {**vars(builtins), **function.__globals__}
    scope = {name: _substitute(value) for name, value in names.items() if name != "__builtins__"}
    cells = tuple(CellType(_substitute(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def trace(
    function: Callable[..., Any],
    apply: Callable[[Callable[..., Any], Mapping[str, Any]], Any],
    values: Mapping[str, Any],
    variables: Collection[str],
    spellings: Mapping[str, str],
) -> list[str] | None:
    """See `Expression.as_c`. `apply(function, values)` calls the function with named values."""
    traced, runs = _substitute(function), iter(range(_MOST_RUNS))
    kinds = {name: "float" if isinstance(values.get(name), float) else "int" for name in variables}

    def run(outcomes: dict[str, bool]) -> list[str]:
        next(runs)
        symbols = {
            name: Symbol(spellings.get(name, name), kinds[name], outcomes) for name in variables
        }
        try:
            result = apply(traced, {**values, **symbols})
        except _Undecided as undecided:
            (condition,) = undecided.args
            both = zip(*[run({**outcomes, condition: each}) for each in (True, False)], strict=True)
            return [yes if yes == no else f"({condition} ? {yes} : {no})" for yes, no in both]
        return [*map(_result_text, result if isinstance(result, tuple | list) else [result])]

    try:
        # A stand-in could change the result, as in `dtype.type is np.float32`.
        return run({}) if apply(traced, values) == apply(function, values) else None
    except (Exception, _Untraceable):
        return None


def _result_text(value: Any) -> str:
    if isinstance(value, np.number) and type(value) in CONVERSIONS:
        return CONVERSIONS[type(value)].format(_operand(value.item())[0])
    return value.text if isinstance(value, Symbol) else _operand(value)[0]
