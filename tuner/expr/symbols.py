"""Numbers that are known only when a C program runs, and the arithmetic on them.

An operation on a `Symbol` returns another, so a computation becomes a graph. The same operation on
the same operands gives the same object. A graph can be evaluated with NumPy, or printed as C.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from tuner.expr import operations as ops
from tuner.expr.operations import Operation, Range

# Answers the question whether a condition holds. Tracing sets it for each run of a function.
decide: ContextVar[Callable[["Symbol"], bool]] = ContextVar("decide")


# These two are no `Exception`, so that a traced function cannot catch them by accident.
class Unsupported(BaseException):
    """C has no such operation."""


class ValueNeeded(BaseException):
    """The function needs a real number in place of a variable, as `range(n)` does."""

    def __init__(self, variable: "Variable") -> None:
        self.variable = variable


_existing: WeakValueDictionary[object, "Symbol"] = WeakValueDictionary()


def _method(operation: Operation, swapped: bool = False) -> Any:
    def method(self: "Symbol", *others: Any) -> Any:
        return apply(operation, *(*others, self) if swapped else (self, *others))

    return method


def _methods(operation: Operation) -> tuple[Any, Any]:
    """The methods for `symbol + x` and for `x + symbol`."""
    return _method(operation), _method(operation, swapped=True)


class Symbol:
    # Makes NumPy's numbers leave an operation to this class.
    __array_ufunc__ = None

    def __init__(
        self, operation: Operation | None, operands: Sequence[Any], kind: str, ends: Range
    ) -> None:
        self.operation, self.operands, self.kind = operation, operands, kind
        # Such an operation is checked in C, which keeps its result within the range.
        self.can_overflow = kind == "int" and ops.magnitude(ends) > ops.LARGEST
        self.range = max(ends[0], -ops.LARGEST), min(ends[1], ops.LARGEST)

    __add__, __radd__ = _methods(ops.ADD)
    __sub__, __rsub__ = _methods(ops.SUBTRACT)
    __mul__, __rmul__ = _methods(ops.MULTIPLY)
    __truediv__, __rtruediv__ = _methods(ops.DIVIDE)
    __floordiv__, __rfloordiv__ = _methods(ops.FLOOR_DIVIDE)
    __mod__, __rmod__ = _methods(ops.MODULO)
    __and__, __rand__ = _methods(ops.BIT_AND)
    __or__, __ror__ = _methods(ops.BIT_OR)
    __xor__, __rxor__ = _methods(ops.BIT_XOR)
    __lt__, __le__, __gt__, __ge__ = map(
        _method, (ops.LESS, ops.AT_MOST, ops.GREATER, ops.AT_LEAST)
    )
    __neg__, bit_count, bit_length = map(_method, (ops.NEGATE, ops.BIT_COUNT, ops.BIT_LENGTH))

    def __eq__(self, other: Any) -> Any:
        return is_number(other) and apply(ops.EQUAL, self, other)

    def __ne__(self, other: Any) -> Any:
        return negation(self == other)

    def __pos__(self) -> Any:
        return self + 0

    def __invert__(self) -> Any:
        return -1 ^ self

    def __abs__(self) -> Any:
        return select(self < 0, -self, +self)

    def __floor__(self) -> Any:
        return apply(ops.FLOOR, self) if self.kind == "float" else +self

    def __ceil__(self) -> Any:
        return apply(ops.CEIL, self) if self.kind == "float" else +self

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __rlshift__(self, value: Any) -> Any:
        return value * 2**self

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __rrshift__(self, value: Any) -> Any:
        return value // 2**self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __pow__(self, exponent: Any) -> Any:
        count = operator.index(exponent)
        return math.prod([self] * count) if 0 <= count <= 8 else self.known() ** count

    def __rpow__(self, base: Any) -> Any:
        return (
            apply(ops.POWER_OF_TWO, self)
            if type(base) is int and base == 2
            else base ** self.known()
        )

    def __bool__(self) -> bool:
        holds = truth(self)
        return decide.get()(holds) if isinstance(holds, Symbol) else bool(holds)

    def known(self) -> Any:
        """Its real value in this run. That is possible if it only chooses among real values."""
        if self.kind == "bool":
            return bool(self)
        assert self.operation
        if self.operation is ops.SELECT:
            return _known(self.operands[1 if self.operands[0] else 2])
        return np.asarray(self.operation.evaluate(*map(_known, self.operands))).item()

    def __index__(self) -> int:
        return int(operator.index(self.known()))

    def __float__(self) -> float:
        return float(self.known())

    def __hash__(self) -> int:
        return hash(self.known())

    def __repr__(self) -> str:
        return repr(self.known())

    def __format__(self, form: str) -> str:
        return format(self.known(), form)


class Variable(Symbol):
    """`origin` is the C expression that gives its value. `values` are all that it can have."""

    def __init__(
        self,
        name: str,
        origin: str,
        ends: Range = ops.ANY,
        values: Sequence[Any] = (),
        kind: str = "int",
    ) -> None:
        super().__init__(None, (), kind, ends)
        self.name, self.origin, self.values = name, origin, values

    def known(self) -> NoReturn:
        raise ValueNeeded(self)


class OneOf:
    """One of several values that are no whole numbers, such as strings. C has its index."""

    def __init__(
        self, index: Variable, options: Sequence[Any], possible: Sequence[int] = ()
    ) -> None:
        self.index, self.options, self._possible = index, options, possible or index.values

    def __eq__(self, other: object) -> Any:
        if isinstance(other, OneOf | Symbol):
            self._needed()
        equal = [at for at in self._possible if self.options[at] == other]
        return len(equal) == len(self._possible) or any_of(*(self.index == at for at in equal))

    def __ne__(self, other: object) -> Any:
        return negation(self == other)

    def _needed(self, *_: Any) -> NoReturn:
        raise ValueNeeded(self.index)

    __getattr__ = __hash__ = __bool__ = __repr__ = __format__ = _needed


@dataclass(frozen=True, eq=False)
class Typed:
    """A NumPy scalar with a symbol for its value. It can only be a result."""

    dtype: np.dtype[Any]
    value: Any


def typed(kind: type[np.generic], value: Any) -> Any:
    return Typed(np.dtype(kind), value) if isinstance(value, Symbol) else kind(value)


def _known(value: Any) -> Any:
    return value.known() if isinstance(value, Symbol) else value


def is_number(value: Any) -> bool:
    return isinstance(value, Symbol | int | float | np.integer | np.bool_)


def kind_of(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.kind
    if isinstance(value, bool):
        return "bool"
    return "float" if isinstance(value, float) else "int"


def identity(value: Any) -> object:
    """A key that is equal for the same symbol or the same number."""
    return id(value) if isinstance(value, Symbol) else (type(value), value)


def _node(operation: Operation, operands: Sequence[Any], kind: str) -> Symbol:
    key = (operation.form, *map(identity, operands))
    if (symbol := _existing.get(key)) is None:
        ends = operation.range(*map(_range, operands)) if kind == "int" else ops.ANY
        symbol = _existing[key] = Symbol(operation, operands, kind, ends)
    return symbol


def _range(value: Any) -> Range:
    return value.range if isinstance(value, Symbol) else (value, value)


def _operand(value: Any) -> Any:
    if isinstance(value, Symbol):
        return _node(ops.WIDEN, [value], "int") if value.kind == "bool" else value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, float) or not is_number(value) or abs(int(value)) > ops.LARGEST:
        raise Unsupported
    return int(value)


def apply(operation: Operation, *given: Any) -> Any:
    """Does the operation, on symbols or on real numbers."""
    if operation is ops.MULTIPLY and isinstance(given[0], Symbol) != isinstance(given[1], Symbol):
        symbol, other = given if isinstance(given[0], Symbol) else given[::-1]
        if isinstance(other, str | list | tuple):
            return other * symbol.known()
    operands = [*map(_operand, given)]
    has_float = "float" in map(kind_of, operands)
    if operation.kind == "exact" and has_float:
        raise Unsupported
    if not any(isinstance(each, Symbol) for each in operands):
        return np.asarray(operation.evaluate(*operands)).item()
    if not has_float and (simpler := _simplified(operation, *operands)) is not None:
        return simpler
    kind = {"same": "float" if has_float else "int", "exact": "int"}.get(operation.kind)
    return _node(operation, operands, kind or operation.kind)


def _simplified(operation: Operation, a: Any, b: Any = None) -> Any:
    """A shorter form of an operation on whole numbers, or None."""
    left, right = (None if isinstance(x, Symbol) else x for x in (a, b))
    inner = a.operation if isinstance(a, Symbol) else None
    if operation is ops.MULTIPLY and 0 in (left, right):
        return 0
    if (operation, right) in (
        (ops.ADD, 0),
        (ops.SUBTRACT, 0),
        (ops.MULTIPLY, 1),
        (ops.FLOOR_DIVIDE, 1),
    ):
        return a
    if (operation, left) in ((ops.ADD, 0), (ops.MULTIPLY, 1)):
        return b
    if (operation, right) == (ops.MODULO, 1):
        return 0
    if operation.kind == "bool":
        low, high = (0, 0) if a is b else ops.SUBTRACT.range(_range(a), _range(b))
        outcomes = {operation.evaluate(x, 0) for x in (low, high, min(max(low, 0), high))}
        return outcomes.pop() if len(outcomes) == 1 else None
    if operation is ops.NEGATE and inner is ops.NEGATE:
        return a.operands[0]
    # So `-(-n // step)`, Python's way to round up, prints as one call.
    if operation is ops.FLOOR_DIVIDE and inner is ops.NEGATE:
        return -apply(ops.CEIL_DIVIDE, a.operands[0], b)
    return None


def truth(value: Any) -> Any:
    """A condition, or else True or False."""
    if not isinstance(value, Symbol):
        return bool(value)
    if value.operation is ops.WIDEN:
        return value.operands[0]
    return value if value.kind == "bool" else value != 0


def negation(condition: Any) -> Any:
    if not isinstance(condition, Symbol):
        return not condition
    if condition.operation is ops.NOT:
        return condition.operands[0]
    if condition.operation in ops.OPPOSITES and "float" not in map(kind_of, condition.operands):
        return _node(ops.OPPOSITES[condition.operation], condition.operands, "bool")
    return _node(ops.NOT, [condition], "bool")


def all_of(*conditions: Any) -> Any:
    result: Any = True
    for condition in conditions:
        result = select(result, condition, False)
    return result


def any_of(*conditions: Any) -> Any:
    result: Any = False
    for condition in conditions:
        result = select(result, True, condition)
    return result


def select(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, for numbers."""
    if not isinstance(condition, Symbol):
        return yes if condition else no
    if identity(yes) == identity(no):
        return yes
    if kind_of(yes) == kind_of(no) == "bool":
        return _select_condition(condition, yes, no)
    yes, no = _operand(yes), _operand(no)
    kind = "float" if "float" in (kind_of(yes), kind_of(no)) else "int"
    return _node(ops.SELECT, [condition, yes, no], kind)


def _select_condition(condition: Symbol, yes: Any, no: Any) -> Any:
    """A choice between conditions becomes `&&` or `||` where one of the two is known."""
    if yes is condition:
        yes = True
    if no is condition:
        no = False
    if isinstance(yes, bool) and isinstance(no, bool):
        if yes == no:
            return yes
        return condition if yes else negation(condition)
    if yes is True:
        return _node(ops.OR, [condition, no], "bool")
    if yes is False:
        return _node(ops.AND, [negation(condition), no], "bool")
    if no is True:
        return _node(ops.OR, [negation(condition), yes], "bool")
    if no is False:
        return _node(ops.AND, [condition, yes], "bool")
    return _node(ops.SELECT, [condition, yes, no], "bool")


def evaluator(values: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Evaluates symbols for a number or an array of each variable. Raises `KeyError` without."""
    results: dict[int, tuple[Symbol, Any]] = {}

    def evaluate(symbol: Any) -> Any:
        if not isinstance(symbol, Symbol):
            return symbol
        if isinstance(symbol, Variable):
            return values[symbol.name]
        if id(symbol) not in results:
            assert symbol.operation
            operands = [*map(evaluate, symbol.operands)]
            # Both sides of a choice are computed, and the other may divide by zero.
            with np.errstate(all="ignore"):
                results[id(symbol)] = symbol, symbol.operation.evaluate(*operands)
        return results[id(symbol)][1]

    return evaluate
