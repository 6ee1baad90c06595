"""Finds out what a Python function computes, by calling it with symbols in place of numbers.

When the function branches on a symbol, it is run once for each outcome. When it needs a real value,
as `range(n)` does, it is run once for each value that the variable can have. The result is a tree.
"""

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tuner.space import short_circuits, symbols
from tuner.space.symbols import OneOf, Symbol, Typed, Unsupported, ValueNeeded, Variable, select

_SCALARS: list[type[np.generic]] = [
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float32, np.float64),
]
# Python makes these return a real number, so the traced function is given stand-ins for them.
CONVERSIONS: dict[Any, Callable[..., Any]] = {
    int: lambda x: symbols.apply(symbols.TO_INT, x) if x.kind == "float" else +x,
    float: partial(symbols.apply, symbols.TO_FLOAT),
    math.sqrt: partial(symbols.apply, symbols.SQRT),
    math.log2: partial(symbols.apply, symbols.LOG2),
    math.gcd: lambda *values: reduce(partial(symbols.apply, symbols.GCD), values),
    **{kind: partial(symbols.typed, kind) for kind in _SCALARS},
}
# These would tell a symbol from a number.
_INSPECTING = (isinstance, type, hasattr, getattr)
_MOST_RUNS, _MOST_DECISIONS = 20_000, 100
# The result where the function raises an error, or a variable has none of the listed values.
FAILED: Any = object()

# The values for which a function is run if it needs that variable. It may have others too.
ValuesOf = Callable[[Variable], Sequence[Any]]
_Path = dict[int, tuple[Symbol, bool]]


class UntraceableError(Exception):
    """`variable` is the one that the function needs a real value of, if that is the cause."""

    def __init__(self, variable: Variable | None = None) -> None:
        self.variable = variable


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Symbol
    yes: Any
    no: Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Branch):
        yield from leaves(tree.yes)
        yield from leaves(tree.no)
    elif tree is not FAILED:
        yield tree


def mapped(tree: Any, function: Callable[[Any], Any], failed: Any = FAILED) -> Any:
    if isinstance(tree, Branch):
        return Branch(tree.condition, *(mapped(x, function, failed) for x in (tree.yes, tree.no)))
    return failed if tree is FAILED else function(tree)


def merged(tree: Any) -> Any:
    """One value for a whole tree, with a choice for each number. It leaves out failed runs."""
    if not isinstance(tree, Branch):
        return tree
    return _choice(tree.condition, merged(tree.yes), merged(tree.no))


def succeeds(tree: Any) -> Any:
    """The condition under which the tree has a result."""
    return merged(mapped(tree, lambda _: True, False))


def _choice(condition: Any, yes: Any, no: Any) -> Any:
    if yes is FAILED or no is FAILED:
        return no if yes is FAILED else yes
    if isinstance(yes, Typed | np.number) and isinstance(no, Typed | np.number):
        if yes.dtype == no.dtype:
            values = (x.value if isinstance(x, Typed) else x.item() for x in (yes, no))
            return Typed(yes.dtype, _choice(condition, *values))
    elif symbols.is_number(yes) and symbols.is_number(no):
        with suppress(Unsupported):
            return select(condition, yes, no)
    elif type(yes) is type(no) and type(yes) in (tuple, list) and len(yes) == len(no):
        return type(yes)(map(partial(_choice, condition), yes, no))
    elif type(yes) is type(no) is dict and [*yes] == [*no]:
        return {key: _choice(condition, yes[key], no[key]) for key in yes}
    elif yes is no or (type(yes) is type(no) is str and yes == no):
        return yes
    raise UntraceableError


def _branches(run: Callable[[], Any], path: _Path) -> Any:
    """Runs it for each outcome of each condition that `path` has not decided."""
    taken = dict(path)

    def decide(condition: Symbol) -> bool:
        if id(condition) not in taken:
            if opposite := taken.get(id(symbols.negation(condition))):
                return not opposite[1]
            if len(taken) >= _MOST_DECISIONS:
                raise Unsupported
            taken[id(condition)] = condition, True
        return taken[id(condition)][1]

    token = symbols.decide.set(decide)
    try:
        tree = run()
    finally:
        symbols.decide.reset(token)
    if isinstance(tree, _Continuation):
        tree = tree.resume(dict(taken))
    while len(taken) > len(path):
        key, (condition, _) = taken.popitem()
        tree = Branch(condition, tree, _branches(run, {**taken, key: (condition, False)}))
    return tree


@dataclass(frozen=True)
class _Continuation:
    """The result of a run that could not end. It gives the tree, from the decisions so far."""

    resume: Callable[[_Path], Any]


def own_values(variable: Variable) -> Sequence[Any]:
    return variable.values


def explore(
    function: Callable[[dict[str, Any]], Any],
    values: Mapping[str, Any],
    values_of: ValuesOf = own_values,
) -> Any:
    """Returns the tree of the function's results. `values` may hold symbols, also in namespaces."""
    runs = iter(range(_MOST_RUNS))

    def run(given: dict[str, Any]) -> Any:
        if next(runs, None) is None:
            raise UntraceableError
        try:
            return function(given)
        except ValueNeeded as needed:
            return _Continuation(partial(for_each_value, given, needed.variable))
        except (Unsupported, TypeError, AttributeError) as error:
            if isinstance(getattr(error, "obj", None), SimpleNamespace):
                raise UntraceableError from None
            # It may work on real numbers. Variables with few values are the cheapest to try.
            left = sorted(_variables(given), key=lambda x: len(x.values) or math.inf)
            return _Continuation(partial(for_each_value, given, left[0])) if left else FAILED
        except Exception:
            return FAILED

    def for_each_value(given: dict[str, Any], variable: Variable, path: _Path) -> Any:
        if not (listed := values_of(variable)):
            raise UntraceableError(variable)
        tree = FAILED
        for value in reversed([x for x in listed if _is_possible(variable, x, path)]):
            own = _branches(partial(run, _replaced(given, variable, value)), path)
            is_last = tree is FAILED and listed is variable.values
            tree = own if is_last else Branch(symbols.truth(variable == value), own, tree)
        return tree

    try:
        return _branches(partial(run, dict(values)), {})
    except RecursionError:
        raise UntraceableError from None


def explore_checked(
    on_symbols: Callable[[dict[str, Any]], Any],
    on_numbers: Callable[[dict[str, Any]], Any],
    values: Mapping[str, Any],
    example: Mapping[str, Any],
    values_of: ValuesOf = own_values,
) -> Any:
    """As `explore`, for two forms of one function. `example` has a real value for each name.

    A function can tell a symbol or a stand-in from the real thing, as `type(n) is int` does. If the
    tree is wrong for the example, the function is run only on real values.
    """

    def run(may_trace: bool, given: dict[str, Any]) -> Any:
        if not any(_are_symbolic(given.values())):
            return on_numbers(given)
        if not may_trace:
            raise Unsupported
        return on_symbols(given)

    assigned, left_out = dict(_assignments(values, example)), []

    def noting(variable: Variable) -> Sequence[Any]:
        listed = values_of(variable)
        left_out.append(assigned.get(variable.name) not in listed)
        return listed

    tree = explore(partial(run, True), values, noting)
    try:
        result = _evaluated(tree, symbols.evaluator(assigned))
        is_right = result == on_numbers({name: example[name] for name in values})
    except Exception:
        return tree
    if is_right or (result is FAILED and any(left_out)):
        return tree
    return explore(partial(run, False), values, values_of)


def _are_symbolic(things: Iterable[Any]) -> Iterator[bool]:
    for thing in things:
        if isinstance(thing, SimpleNamespace | tuple):
            yield from _are_symbolic(thing if isinstance(thing, tuple) else vars(thing).values())
        yield isinstance(thing, Symbol | OneOf)


def _assignments(symbolic: Any, real: Any) -> Iterator[tuple[str, Any]]:
    """The value of each variable in `symbolic`, from the same place in `real`."""
    if isinstance(symbolic, Variable):
        yield symbolic.name, real
    elif isinstance(symbolic, OneOf):
        yield symbolic.index.name, symbolic.options.index(real)
    elif isinstance(symbolic, SimpleNamespace):
        yield from _assignments(vars(symbolic), vars(real))
    elif isinstance(symbolic, Mapping | tuple):
        for key in symbolic if isinstance(symbolic, Mapping) else range(len(symbolic)):
            yield from _assignments(symbolic[key], real[key])


def _evaluated(tree: Any, evaluate: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Branch):
        return _evaluated(tree.yes if evaluate(tree.condition) else tree.no, evaluate)
    if isinstance(tree, Typed):
        return tree.dtype.type(evaluate(tree.value))
    if type(tree) in (tuple, list):
        return type(tree)(_evaluated(each, evaluate) for each in tree)
    return evaluate(tree)


def _variables(values: Mapping[str, Any]) -> Iterator[Variable]:
    for value in values.values():
        if isinstance(value, OneOf | Variable):
            yield value.index if isinstance(value, OneOf) else value
        elif isinstance(value, SimpleNamespace):
            yield from _variables(vars(value))


def _is_possible(variable: Variable, value: Any, path: _Path) -> bool:
    evaluate = symbols.evaluator({variable.name: value})
    for condition, outcome in path.values():
        with suppress(KeyError):
            if evaluate(condition) != outcome:
                return False
    return True


def _replaced(thing: Any, variable: Variable, value: Any) -> Any:
    if isinstance(thing, OneOf):
        return thing.options[value] if thing.index is variable else thing
    if isinstance(thing, SimpleNamespace):
        return SimpleNamespace(**_replaced(vars(thing), variable, value))
    if isinstance(thing, dict):
        return {name: _replaced(each, variable, value) for name, each in thing.items()}
    if type(thing) is tuple:
        return tuple(_replaced(each, variable, value) for each in thing)
    return value if thing is variable else thing


# Stand-ins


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
    """`yes() if condition else no()`, without a branch if the two can be merged."""
    sides = [side or (lambda: condition) for side in (yes, no)]
    if isinstance(condition, Symbol) and isinstance(holds := symbols.truth(condition), Symbol):
        with suppress(Exception):
            return _choice(holds, *(merged(_branches(side, {})) for side in sides))
    return sides[not condition]()


def _not(condition: Any) -> Any:
    return symbols.negation(symbols.truth(condition))


def _extreme(real: Any, *arguments: Any, key: Any = None, **rest: Any) -> Any:
    """`min` or `max`, without a branch for each item."""
    items = list(arguments[0] if len(arguments) == 1 else arguments)
    pairs = [(key(item) if key else item, item) for item in items]
    if not (items and all(symbols.is_number(rank) for rank, _ in pairs)):
        return real(items, key=key, **rest)
    if key is None and "float" not in map(symbols.kind_of, items):
        operation = symbols.MINIMUM if real is min else symbols.MAXIMUM
        has_symbol = any(isinstance(item, Symbol) for item in items)
        return reduce(partial(symbols.apply, operation), items) if has_symbol else real(items)
    best = pairs[0]
    for pair in pairs[1:]:
        is_better = pair[0] < best[0] if real is min else pair[0] > best[0]
        try:
            best = _choice(is_better, pair, best)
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
        return with_stand_ins(getattr(self._real, name), self._known)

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
        return {**CONVERSIONS, bool: symbols.truth, operator.index: operator.pos}[real](*arguments)

    def _merged(self, call: Callable[[], Any], arguments: object) -> Any:
        """Explores a helper on its own. Else its branches would multiply those of the caller."""
        try:
            key = _key(arguments)
        except TypeError:
            return call()
        if key not in self._results:
            runs = iter(range(_MOST_RUNS))

            def run() -> Any:
                next(runs)
                result = call()
                if _key(arguments) != key:
                    raise Unsupported
                return result

            self._results[key] = _copy(arguments), None
            with suppress(Exception):
                self._results[key] = _copy(arguments), _alternatives(_branches(run, {}))
        if (found := self._results[key][1]) is None:
            return call()
        index, results = found
        return _copy(next((x for at, x in enumerate(results[:-1]) if index == at), results[-1]))

    def _copied(self, function: FunctionType) -> FunctionType:
        """Returns a copy of the function whose globals and closure hold stand-ins."""
        names = {**vars(builtins), **function.__globals__}
        swap = partial(with_stand_ins, known=self._known)
        scope = {name: swap(value) for name, value in names.items() if name != "__builtins__"}
        cells = tuple(CellType(swap(cell.cell_contents)) for cell in function.__closure__ or ())
        scope |= {short_circuits.EITHER: _either, short_circuits.NOT: _not}
        code = short_circuits.rewritten(function.__code__)
        copy = FunctionType(code, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


def with_stand_ins(value: Any, known: dict[int, _StandIn]) -> Any:
    """Prepares a function for `explore`. `known` lets its helpers share their results."""
    if isinstance(value, partial):
        return partial(with_stand_ins(value.func, known), *value.args, **value.keywords)
    special = (*CONVERSIONS, *_INSPECTING, min, max, bool, operator.index)
    if isinstance(value, FunctionType | ModuleType) or any(value is each for each in special):
        return known.setdefault(id(value), _StandIn(value, known))
    return value
