"""Traces an `Expression`: turns a user's function into symbols, from which a header gets C.

Functions such as `int` and `min` refuse a symbol, or branch on it. So the traced function is a copy
whose globals hold stand-ins for those, for its helpers and for its modules.
"""

import builtins
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tuner.expr import operations as ops
from tuner.expr import short_circuits, symbols
from tuner.expr.expression import SCALAR_TYPES, Combined, Expression
from tuner.expr.symbols import OneOf, Symbol, Unsupported
from tuner.expr.tracing import (
    MOST_RUNS,
    UntraceableError,
    ValuesOf,
    branches,
    choice,
    explore_checked,
    leaves,
    mapped,
    merged,
    own_values,
)

# Python makes these return a real number, so the traced function is given stand-ins for them.
_CONVERSIONS: dict[Any, Callable[..., Any]] = {
    int: lambda x: symbols.apply(ops.TO_INT, x) if x.kind == "float" else +x,
    float: partial(symbols.apply, ops.TO_FLOAT),
    math.sqrt: partial(symbols.apply, ops.SQRT),
    math.log2: partial(symbols.apply, ops.LOG2),
    math.gcd: lambda *values: reduce(partial(symbols.apply, ops.GCD), values),
    **{kind: partial(symbols.typed, kind) for kind in SCALAR_TYPES},
}
# These would tell a symbol from a number.
_INSPECTING = (isinstance, type, hasattr, getattr)


def trace(
    expression: Expression,
    values: Mapping[str, Any],
    example: Mapping[str, Any],
    convert: Callable[[Any], Any],
    values_of: ValuesOf = own_values,
) -> Any:
    """Returns the tree of the results where `values` hold symbols. `example` has real values.

    Each result goes through `convert`. Raises `UntraceableError` if C cannot compute it.
    """
    copy = _traceable(expression)
    return explore_checked(
        on_symbols=lambda given: convert(copy.apply(given)),
        on_numbers=lambda given: convert(expression.apply(given)),
        values={name: values[name] for name in expression.needs},
        example=example,
        values_of=values_of,
    )


def _traceable(expression: Expression) -> Expression:
    if isinstance(expression, Combined):
        expression = replace(expression, parts=tuple(map(_traceable, expression.parts)))
    return replace(expression, function=_with_stand_ins(expression.function, {}))


def _key(thing: Any) -> object:
    """Equal for equal arguments. Raises `TypeError` for one that could change unnoticed."""
    if isinstance(thing, Symbol | OneOf | SimpleNamespace):
        return id(thing)
    if type(thing) in (tuple, list, dict):
        return tuple(map(_key, thing.items() if type(thing) is dict else thing))
    if thing is None or isinstance(thing, int | float | str | np.dtype):
        return type(thing), thing
    raise TypeError


def _copy(thing: Any) -> Any:
    if type(thing) is dict:
        return {name: _copy(each) for name, each in thing.items()}
    return type(thing)(map(_copy, thing)) if type(thing) in (tuple, list) else thing


def _alternatives(tree: Any) -> tuple[Any, list[Any]]:
    """A tree as an index into its distinct results. If they can be merged, there is only one."""
    with suppress(UntraceableError):
        return 0, [merged(tree)]
    results = {_key(leaf): leaf for leaf in leaves(tree)}
    numbers = {key: number for number, key in enumerate(results)}
    return merged(mapped(tree, lambda leaf: numbers[_key(leaf)])), [*results.values()]


def _either(condition: Any, yes: Callable[[], Any] | None, no: Callable[[], Any] | None) -> Any:
    """`yes() if condition else no()`, without a branch if the two can be merged.

    A side that is None gives the condition itself, as in `a or b`.
    """
    yes, no = yes or (lambda: condition), no or (lambda: condition)
    if isinstance(condition, Symbol) and isinstance(holds := symbols.truth(condition), Symbol):
        with suppress(Exception):
            return choice(holds, merged(branches(yes, {})), merged(branches(no, {})))
    return yes() if condition else no()


def _not(condition: Any) -> Any:
    return symbols.negation(symbols.truth(condition))


def _extreme(real: Any, *arguments: Any, key: Any = None, **rest: Any) -> Any:
    """`min` or `max`, without a branch for each item."""
    items = list(arguments[0] if len(arguments) == 1 else arguments)
    pairs = [(key(item) if key else item, item) for item in items]
    if not (items and all(symbols.is_number(rank) for rank, _ in pairs)):
        return real(items, key=key, **rest)
    if key is None and "float" not in map(symbols.kind_of, items):
        operation = ops.MINIMUM if real is min else ops.MAXIMUM
        has_symbol = any(isinstance(item, Symbol) for item in items)
        return reduce(partial(symbols.apply, operation), items) if has_symbol else real(items)
    best = pairs[0]
    for pair in pairs[1:]:
        is_better = pair[0] < best[0] if real is min else pair[0] > best[0]
        try:
            best = choice(is_better, pair, best)
        except UntraceableError:
            best = pair if is_better else best
    return best[1]


class _StandIn:
    """Takes the place of a conversion, a function or a module in the traced function."""

    def __init__(self, real: Any, known: dict[int, "_StandIn"]) -> None:
        self._real, self._known = real, known
        self._copy: FunctionType | None = None
        # By the key of some arguments: those arguments, and what `_alternatives` gave, or None.
        self._results: dict[object, tuple[object, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        # NumPy takes an object with this attribute as a dtype, as in `dtype == np.float32`.
        if name == "dtype" and isinstance(self._real, type):
            return np.dtype(self._real)
        return _with_stand_ins(getattr(self._real, name), self._known)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        real = self._real
        if isinstance(real, FunctionType):
            self._copy = self._copy or self._copied(real)
            return self._merged(partial(self._copy, *arguments, **keywords), (arguments, keywords))
        if real in (min, max):
            return _extreme(real, *arguments, **keywords)
        if not any(isinstance(each, Symbol | OneOf) for each in arguments):
            return real(*arguments, **keywords)
        if real in _INSPECTING:
            raise Unsupported
        return {**_CONVERSIONS, bool: symbols.truth, operator.index: operator.pos}[real](*arguments)

    def _merged(self, call: Callable[[], Any], arguments: object) -> Any:
        """Explores a helper on its own. Else its branches would multiply those of the caller."""
        try:
            key = _key(arguments)
        except TypeError:
            return call()
        if key not in self._results:
            runs = iter(range(MOST_RUNS))

            def run() -> Any:
                next(runs)
                result = call()
                if _key(arguments) != key:
                    raise Unsupported
                return result

            self._results[key] = _copy(arguments), None
            with suppress(Exception):
                self._results[key] = _copy(arguments), _alternatives(branches(run, {}))
        if (found := self._results[key][1]) is None:
            return call()
        index, results = found
        return _copy(next((x for at, x in enumerate(results[:-1]) if index == at), results[-1]))

    def _copied(self, function: FunctionType) -> FunctionType:
        """Returns a copy of the function whose globals and closure hold stand-ins."""
        names = {**vars(builtins), **function.__globals__}
        swap = partial(_with_stand_ins, known=self._known)
        scope = {name: swap(value) for name, value in names.items() if name != "__builtins__"}
        cells = tuple(CellType(swap(cell.cell_contents)) for cell in function.__closure__ or ())
        # NumPy imports through this entry, as it does for `dtype.name`.
        scope["__builtins__"] = builtins
        scope |= {short_circuits.EITHER: _either, short_circuits.NOT: _not}
        code = short_circuits.rewritten(function.__code__)
        copy = FunctionType(code, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


def _with_stand_ins(value: Any, known: dict[int, _StandIn]) -> Any:
    """Prepares a function for `explore`. `known` lets its helpers share their results."""
    if isinstance(value, partial):
        return partial(_with_stand_ins(value.func, known), *value.args, **value.keywords)
    special = (*_CONVERSIONS, *_INSPECTING, min, max, bool, operator.index)
    if isinstance(value, FunctionType | ModuleType) or any(value is each for each in special):
        return known.setdefault(id(value), _StandIn(value, known))
    return value
