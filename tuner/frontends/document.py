"""What the readers of TOML and T1 files share: tables that know their keys, and lists of values.

A list such as `[2**i for i in range(6)]` is evaluated without running it. This module walks the
lists, ranges and comprehensions, and each single value is an `Expression`.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression, Scope, parse
from tuner.frontends.space import dims_of
from tuner.space.argument_types import ANYTHING, TEXT, ArgumentType, instance, list_of
from tuner.space.declarations import MAX_VALUES, Buffer
from tuner.space.geometry import extent
from tuner.space.source import read_source

_TABLE = instance("a table of keys and values", dict)
NUMBER = instance("a number", int, float)
EXPRESSION_TEXT = TEXT.called("an expression in a string")

MAX_PARAMETERS = 200
# Of one list or table, such as the constraints. A parameter's values have their own limit.
_MAX_ENTRIES = 1000
_MAX_ITEMS = 200_000
# tomllib's memory grows with the square of a dotted key's parts.
_MAX_KEY_PARTS = 16
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MAX_KEY_PARTS}}}")
# TOML's strings and comments, which include JSON's strings. One that is not closed matches too.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.S,
)


class Table:
    """A TOML table or a JSON object. Each error names the whole key."""

    def __init__(
        self,
        key: str,
        items: Any,
        known: Collection[str] | None = None,
        ignored: dict[str, None] | None = None,
    ) -> None:
        """Refuses a key that is not `known`. With `ignored`, it is added to those instead."""
        _TABLE.require(key or "The file", items)
        self.key, self._ignored = key, ignored
        self.items: dict[str, Any] = items
        if known is None:
            return
        for name in items:
            if name in known:
                self.limit(name, MAX_VALUES if name == "Values" else _MAX_ENTRIES)
            elif ignored is None:
                raise UnknownKeyError(self.key_of(name), suggestion(name, known))
            else:
                ignored[self.key_of(name)] = None

    def limit(self, name: str, most: int) -> None:
        value = self.items.get(name)
        if isinstance(value, list | dict) and len(value) > most:
            raise RequestError(
                f"{self.key_of(name)} has {len(value):,} entries, and the limit is {most:,}. "
                "Give fewer."
            )

    def key_of(self, name: str) -> str:
        return f"{self.key}.{name}" if self.key else name

    def __contains__(self, name: str) -> bool:
        return self.items.get(name) is not None

    def get(self, name: str, kind: ArgumentType = ANYTHING, default: Any = None) -> Any:
        if name not in self:
            return default
        kind.require(self.key_of(name), self.items[name])
        return self.items[name]

    def require(self, name: str, kind: ArgumentType) -> Any:
        if name not in self:
            raise RequestError(f"{self.key_of(name)} is missing. Give {kind.wanted}.")
        return self.get(name, kind)

    def among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.items.items() if name in names}

    def table(self, name: str, known: Collection[str] | None = None) -> "Table":
        return Table(self.key_of(name), self.get(name, default={}), known, self._ignored)

    def tables(self, name: str, known: Collection[str]) -> list["Table"]:
        listed = self.get(name, list_of("a list of tables", ANYTHING), [])
        key = self.key_of(name)
        return [Table(f"{key}[{at}]", x, known, self._ignored) for at, x in enumerate(listed)]

    @contextmanager
    def naming(self, name: str = "") -> Iterator[None]:
        """Puts the key in front of an error from code that does not know it."""
        key = self.key_of(name) if name else self.key
        try:
            yield
        except RequestError as error:
            if not key or str(error).startswith(key):
                raise
            raise RequestError(f"{key}: {error}") from None


class UnknownKeyError(RequestError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"{key} is unknown. {hint}")
        self.key = key


def read_document(path: Path, loads: Callable[[str], Any], remedy: str) -> Any:
    text = read_source(path)
    _check_extent(text)
    try:
        return loads(text)
    except RecursionError:
        raise RequestError(f"It is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise RequestError(f"It cannot be read: {error}. {remedy}") from None


def _check_extent(text: str) -> None:
    """Refuses a text that would take its parser too much time or memory."""
    bare, strings = _STRING_OR_COMMENT.subn("s", text, _MAX_ITEMS + 1)
    if max(strings, sum(map(bare.count, ",.=[{\n"))) > _MAX_ITEMS:
        raise RequestError(
            f"It is over the limit of {_MAX_ITEMS:,} keys, values and lines in all. Shorten it."
        )
    if _LONG_KEY.search(bare):
        raise RequestError(f"A dotted key is over the limit of {_MAX_KEY_PARTS} parts. Shorten it.")


def with_fixed_dims(
    buffers: Sequence[Buffer], constants: Mapping[str, Any]
) -> tuple[list[Buffer], dict[str, int]]:
    """Gives each axis a dimension, as `define` does. So results of another size stay apart."""
    named = []
    dims: dict[str, int] = {}
    for buffer in buffers:
        if buffer.role != "scratch":
            shape = Scope((), constants).expression(f"The shape of {buffer.name}", buffer.shape)
            own = dims_of(buffer.name, extent(shape.label, shape({})))
            dims |= own
            buffer = replace(buffer, shape=list(own))
        named.append(buffer)
    return named, dims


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
