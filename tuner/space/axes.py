"""Finds dimensions from the lengths of axes, such as `rows` from an axis of `rows + 1`."""

import ast
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.errors import RequestError
from tuner.space.expression import Expression, Scope, parse
from tuner.space.size import MAX_DIMENSION


def _names_in(label: str, text: str) -> list[str]:
    """The names of values in an expression, without those of functions."""
    nodes = list(ast.walk(parse(label, text)))
    called = [x for node in nodes if isinstance(node, ast.Call) for x in ast.walk(node.func)]
    return [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]


def default_dims(
    shapes: Sequence[tuple[Sequence[str | int], Sequence[int]]],
    stated: Mapping[str, int],
    constants: Mapping[str, Any],
) -> dict[str, int]:
    """Adds to `stated` the dimensions that shapes name. Each comes with an array's lengths."""
    pairs = (pair for shape, lengths in shapes for pair in zip(shape, lengths, strict=True))
    axes = [(axis, length) for axis, length in pairs if isinstance(axis, str)]
    names = [x for axis, _ in axes for x in _names_in("A shape", axis) if x not in constants]
    found = solve_axes(axes, Scope(names, constants), stated)
    if missing := [name for name in names if name not in found]:
        raise RequestError(f"The arrays do not tell the dimension {missing[0]}. Give it in dims.")
    return {**stated, **{name: found[name] for name in names}}


def solve_axes(
    axes: Sequence[tuple[str, int]], scope: Scope, known: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds to `known` each dimension for which just one value gives an axis its length."""
    found = dict(known)
    for axis, length in axes:
        if axis in scope.names:
            found.setdefault(axis, length)
    rules = [(scope.expression("A shape", axis), n) for axis, n in axes if axis not in scope.names]
    # One solution can make another axis solvable.
    for rule, length in rules * len(rules):
        unknown = [name for name in rule.needs if name not in found]
        if len(unknown) == 1 and (value := _solution(rule, unknown[0], length, found)):
            found[unknown[0]] = value
    return found


def _solution(rule: Expression, name: str, length: int, known: Mapping[str, Any]) -> int | None:
    """Assumes that the axis grows with the dimension."""

    def axis(value: int) -> Any:
        return rule({**known, name: value})

    try:
        high = next(
            2**bits for bits in range(MAX_DIMENSION.bit_length()) if axis(2**bits) >= length
        )
        value = bisect_left(range(high + 1), length, lo=1, key=axis)
        return value if axis(value) == length != axis(value + 1) else None
    except (RequestError, StopIteration, TypeError):
        return None
