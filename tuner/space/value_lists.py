"""Evaluates a list of values from a file, such as `[2**i for i in range(6)]`, without running it.

This module walks the lists, ranges and comprehensions. Each single value is an `Expression`.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from tuner.errors import RequestError
from tuner.space.declarations import MAX_VALUES
from tuner.space.expression import Expression, Scope, parse

MAX_STEPS = 100_000
# A parameter's 4,096 values may be written out.
_MOST_CHARACTERS = 100_000
# `parse` searches from each # to the end of its line.
_MOST_COMMENTS = 1000
_OF_A_LIST: dict[str, Any] = {"min": min, "max": max, "len": len, "sum": sum}


def without_lists(label: str, text: str, lists: Mapping[str, Sequence[Any]]) -> str:
    """Replaces each `name[0]`, and each `max(name)` and the like, by its number."""

    def is_a_list(node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in lists

    class Folding(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            if not is_a_list(node.value):
                return node
            return _literal(lists[ast.unparse(node.value)][ast.literal_eval(node.slice)])

        def visit_Call(self, node: ast.Call) -> ast.AST:
            function = _OF_A_LIST.get(ast.unparse(node.func))
            if not (function and len(node.args) == 1 and is_a_list(node.args[0])):
                return self.generic_visit(node)
            return _literal(function(lists[ast.unparse(node.args[0])]))

    tree = parse(label, text)
    try:
        return ast.unparse(Folding().visit(tree))
    except (IndexError, TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{label} is {text!r}, which fails: {error}. Write a number.") from None


def _literal(value: Any) -> ast.expr:
    return parse("", repr(value))


class ValueLists:
    """Evaluates the lists of one file. They share one limit on steps."""

    def __init__(self, constants: Mapping[str, Any]) -> None:
        self._constants, self._label, self._steps = constants, "", 0
        self._translated: dict[ast.expr, Expression] = {}
        # A TOML file's lists are asked for again for its reference.
        self._evaluated: dict[str, list[Any]] = {}

    def evaluate(self, label: str, text: str) -> list[Any]:
        if text in self._evaluated:
            return self._evaluated[text]
        if text.count("#") > _MOST_COMMENTS:
            raise RequestError(f"{label} has over {_MOST_COMMENTS:,} # signs. Remove the comments.")
        self._label, tree = label, parse(label, text, _MOST_CHARACTERS)
        try:
            self._evaluated[text] = self._values(tree, self._constants)
        except RequestError:
            raise
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise RequestError(
                f"{label} cannot be evaluated: {error}. Write out the list."
            ) from None
        return self._evaluated[text]

    def _values(self, node: ast.expr, names: Mapping[str, Any]) -> list[Any]:
        values = list(islice(self._items(node, names), MAX_VALUES + 1))
        if len(values) > MAX_VALUES:
            raise RequestError(f"{self._label} has over {MAX_VALUES:,} values. Give fewer.")
        return values

    def _items(self, node: ast.expr, names: Mapping[str, Any]) -> Iterator[Any]:
        match node:
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
                for part in parts:
                    if isinstance(part, ast.Starred):
                        yield from self._items(part.value, names)
                    else:
                        yield self._value(part, names)
            case ast.BinOp(left, ast.Add(), right):
                yield from self._items(left, names)
                yield from self._items(right, names)
            case ast.ListComp(x, loops) | ast.GeneratorExp(x, loops) | ast.SetComp(x, loops):
                yield from (self._value(x, each) for each in self._bindings(loops, names))
            case ast.Call(ast.Name("range"), arguments, []):
                yield from range(*(self._value(each, names) for each in arguments))
            case ast.Call(ast.Name("list" | "tuple" | "set"), [inner], []):
                yield from self._items(inner, names)
            case ast.Call(ast.Name("sorted"), [inner], []):
                yield from sorted(self._values(inner, names))
            case _:
                raise RequestError(
                    f"{self._label} has `{ast.unparse(node)[:80]}`, which is no list. Use [...], "
                    "range, list, sorted, a comprehension, and + between those."
                )

    def _bindings(
        self, loops: Sequence[ast.comprehension], names: Mapping[str, Any]
    ) -> Iterator[Mapping[str, Any]]:
        if not loops:
            yield names
            return
        loop = loops[0]
        if not isinstance(loop.target, ast.Name):
            raise RequestError(f"{self._label} has a `for` with several names. Give it one.")
        for value in self._items(loop.iter, names):
            self._count_step()
            inner = {**names, loop.target.id: value}
            if all(self._value(condition, inner) for condition in loop.ifs):
                yield from self._bindings(loops[1:], inner)

    def _value(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        self._count_step()
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return node.value
        if node not in self._translated:
            self._translated[node] = Scope(names).expression(self._label, ast.unparse(node))
        value = self._translated[node](names)
        # Values feed each other, so a long one could grow without limit.
        if isinstance(value, list | tuple) or len(str(value)) > MAX_VALUES:
            raise RequestError(
                f"{self._label} has a value that is a list, or too long. Simplify it."
            )
        return value

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise RequestError(
                f"With {self._label}, the lists take over {MAX_STEPS:,} steps. Write out the list."
            )
