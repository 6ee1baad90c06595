"""Finds out what a Python function computes, by calling it with symbols in place of numbers.

When the function branches on a symbol, it is run once for each outcome. When it needs a real value,
as `range(n)` does, it is run once for each value that the variable can have. The result is a tree.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tuner.expr import symbols
from tuner.expr.symbols import OneOf, Symbol, Typed, Unsupported, ValueNeeded, Variable, select

MOST_RUNS, _MOST_DECISIONS = 20_000, 100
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


def branch(condition: Any, yes: Any, no: Any) -> Any:
    """A `Branch`, unless the condition is known."""
    if isinstance(condition, Symbol):
        return Branch(condition, yes, no)
    return yes if condition else no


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
    return choice(tree.condition, merged(tree.yes), merged(tree.no))


def succeeds(tree: Any) -> Any:
    """The condition under which the tree has a result."""
    return merged(mapped(tree, lambda _: True, False))


def choice(condition: Any, yes: Any, no: Any) -> Any:
    """Like `select`, also for lists and dicts. Raises `UntraceableError` if their forms differ."""
    if yes is FAILED or no is FAILED:
        return no if yes is FAILED else yes
    if isinstance(yes, Typed | np.number) and isinstance(no, Typed | np.number):
        if yes.dtype == no.dtype:
            values = (x.value if isinstance(x, Typed) else x.item() for x in (yes, no))
            return Typed(yes.dtype, choice(condition, *values))
    elif symbols.is_number(yes) and symbols.is_number(no):
        with suppress(Unsupported):
            return select(condition, yes, no)
    elif type(yes) is type(no) and type(yes) in (tuple, list) and len(yes) == len(no):
        return type(yes)(map(partial(choice, condition), yes, no))
    elif type(yes) is type(no) is dict and [*yes] == [*no]:
        return {key: choice(condition, yes[key], no[key]) for key in yes}
    elif yes is no or (type(yes) is type(no) is str and yes == no):
        return yes
    raise UntraceableError


def branches(run: Callable[[], Any], path: _Path) -> Any:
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
        tree = Branch(condition, tree, branches(run, {**taken, key: (condition, False)}))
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
    runs = iter(range(MOST_RUNS))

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
            own = branches(partial(run, _replaced(given, variable, value)), path)
            is_last = tree is FAILED and listed is variable.values
            tree = own if is_last else Branch(symbols.truth(variable == value), own, tree)
        return tree

    try:
        return branches(partial(run, dict(values)), {})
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
        for name, own in vars(symbolic).items():
            yield from _assignments(own, getattr(real, name))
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
