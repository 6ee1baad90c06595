"""Expressions whose values are known only during a call, because they use its named scalars."""

import ast
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from tuner.errors import RequestError
from tuner.expr.expression import Expression, Scope, parse

# In a repeated launch, the number of the repetition. The first is 0.
ITERATION = "iteration"

Scalars = Mapping[str, np.generic]


@dataclass(frozen=True)
class Formula:
    """An expression of scalars and `iteration` alone. As text, it can go to a worker, or into C."""

    text: str
    names: tuple[str, ...]

    @property
    def expression(self) -> Expression:
        return _translated(self.text, self.names)

    def __call__(self, scalars: Scalars) -> Any:
        """Its value in a call's first repetition."""
        if self.text in scalars:
            return scalars[self.text]
        return self.expression(self.numbers(scalars))

    def numbers(self, scalars: Scalars) -> dict[str, Any]:
        return {name: 0 if name == ITERATION else scalars[name].item() for name in self.names}


@dataclass(frozen=True)
class BoundedFormula(Formula):
    """A formula of one scalar, which a call must keep within limits."""

    low: int
    high: int
    advice: str

    def __call__(self, scalars: Scalars) -> Any:
        (name,) = self.names
        if not self.low <= int(scalars[name]) <= self.high:
            limits = f"from {self.low} to {self.high}"
            raise RequestError(f"{name} is {scalars[name]}, and must be {limits}. {self.advice}")
        return super().__call__(scalars)


class SaturatedFormula(Formula):
    """One scalar as a 64-bit integer, clamped exactly. Its text, for a header, only comes close."""

    def __call__(self, scalars: Scalars) -> Any:
        dtype, value = np.dtype(self.text.partition("(")[0]), scalars[self.names[0]].item()
        limits = np.iinfo(dtype)
        return dtype.type(0 if math.isnan(value) else min(max(value, limits.min), limits.max))


@lru_cache(1024)
def _translated(text: str, names: tuple[str, ...]) -> Expression:
    return Scope(names).expression(f"`{text}`", text)


def deferred(label: str, given: Any, scope: Scope, scalars: Scalars, repeats: bool) -> Expression:
    """As `scope.expression`. But a string that uses a scalar or `iteration` gives a `Formula`."""
    if not isinstance(given, str):
        return scope.expression(label, given)
    late = [*scalars]
    if repeats and ITERATION not in (*scope.names, *scope.constants):
        late.append(ITERATION)
    whole = Scope((*scope.names, *late), scope.constants).expression(label, given)
    used = tuple(name for name in whole.needs if name in late)
    if not used:
        return whole
    for name in (name for name in used if name in scalars and name != given):
        if scalars[name].dtype.kind not in "biuf":
            raise RequestError(
                f"{label} computes with {name}, which is no real number. Pass it as is."
            )
    early = tuple(name for name in whole.needs if name not in late)
    return Expression(label, early, partial(_formula, given, used, scope.constants))


def is_deferred(expression: Expression) -> bool:
    return getattr(expression.function, "func", None) is _formula


def undeferred(expression: Expression) -> Expression:
    """The same expression, with its scalars and `iteration` among its needs."""
    if not is_deferred(expression):
        return expression
    text, late, constants = cast("partial[Formula]", expression.function).args
    return Scope((*expression.needs, *late), constants).expression(expression.label, text)


def _formula(
    text: str, late: tuple[str, ...], constants: Mapping[str, Any], /, **values: Any
) -> Formula:
    tree = _Substitution(late, {**constants, **values}).visit(parse(text, text))
    return Formula(ast.unparse(tree), late)


class _Substitution(ast.NodeTransformer):
    """Writes in the values of all names but the `late` ones."""

    def __init__(self, late: Collection[str], values: Mapping[str, Any]) -> None:
        self._late, self._values = late, values

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Call(node.func, [*map(self.visit, node.args)], [])

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self._late else self._literal(node)

    def _literal(self, node: ast.expr) -> ast.AST:
        value = Scope(self._values).expression("", ast.unparse(node))(self._values)
        # Parsed, so that a negative number gets its brackets.
        return parse("", repr(value.name if isinstance(value, np.dtype) else value))

    visit_Attribute = visit_Subscript = _literal
