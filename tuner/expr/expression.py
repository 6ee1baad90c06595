"""The one type for constraints, grids, shapes and scalar arguments.

An `Expression` is made from a constant, from a string such as "n // VEC", or from a callable such
as `lambda n, VEC: n // VEC`. For a header, `stand_ins.trace` gives it as symbols.
"""

import ast
import inspect
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Self

import numpy as np

from tuner.errors import RequestError, suggestion

MAX_CHARACTERS = 2000
_MAX_BITS = 1024
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# A result of these types is one condition. Testing for them first keeps constraints fast.
_CONDITION_TYPES = {bool, np.bool_, int, float, str, type(None)}
_ATTRIBUTES = {
    "dtype": ["itemsize", "kind", "name"],
    "device": [
        "kind", "vendor", "compute_units", "vector_width", "max_group_size", "local_memory",
        "constant_memory", "max_image", "float64",
    ],
}  # fmt: skip
# The syntax that needs no further check. `_Translator` has a method for the rest that is allowed.
_PLAIN_SYNTAX = (
    ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List, ast.Load,
    ast.boolop, ast.unaryop, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In,
    ast.NotIn, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow,
    ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr, ast.BitXor,
)  # fmt: skip


@dataclass(frozen=True)
class Expression:
    """A function of named values: parameters, dimensions, `dtype` and `device`."""

    # Names it in messages, such as "global_size of gemm".
    label: str
    needs: tuple[str, ...]
    function: Callable[..., Any]
    # Whether the function takes its needs by position. Otherwise they are passed by name.
    positional: bool = False

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return self.apply(values)
        except RequestError:
            raise
        except Exception as error:
            shown = ", ".join(f"{name}={values[name]}" for name in self.needs)
            raise RequestError(
                f"{self.label} raised {type(error).__name__}: {error}, given {shown or 'nothing'}. "
                "Fix it, or rule those values out with an earlier constraint."
            ) from error

    def apply(self, values: Mapping[str, Any]) -> Any:
        """As a call, but the function's errors pass through unchanged."""
        if self.positional:
            return self.function(*[values[name] for name in self.needs])
        return self.function(**{name: values[name] for name in self.needs})

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Evaluates a condition. Refuses `a, b`, because Python counts that tuple as true."""
        result = self(values)
        if type(result) not in _CONDITION_TYPES and _is_several_conditions(result):
            raise RequestError(
                f"{self.label} gives several conditions, as `a, b` does. "
                "Join them into one with `and`, or with all() in a function."
            )
        return bool(result)

    def truths(self, columns: Sequence[Iterable[Any]]) -> list[bool]:
        """As `holds`, for many rows of values. There is one column for each need."""
        if self.positional:
            # This is ten times as fast. After an error, the loop below names the values at fault.
            with suppress(Exception):
                results = list(map(self.function, *columns))
                if set(map(type, results)) <= _CONDITION_TYPES:
                    return list(map(bool, results))
        rows = zip(*columns, strict=False)
        return [self.holds(dict(zip(self.needs, row, strict=True))) for row in rows]


@dataclass(frozen=True)
class Combined(Expression):
    """Its function gets the results of other expressions, and then its own needs by name."""

    parts: tuple[Expression, ...] = ()
    own_needs: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        label: str,
        function: Callable[..., Any],
        own: Iterable[str],
        parts: Sequence[Expression],
    ) -> Self:
        own_needs = tuple(own)
        needs = dict.fromkeys([*own_needs, *(name for part in parts for name in part.needs)])
        return cls(label, tuple(needs), function, parts=tuple(parts), own_needs=own_needs)

    def apply(self, values: Mapping[str, Any]) -> Any:
        results = [part.apply(values) for part in self.parts]
        return self.function(*results, **{name: values[name] for name in self.own_needs})


def _is_several_conditions(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return bool(result) and all(isinstance(each, bool | np.bool_) for each in result)
    return result.size != 1 if isinstance(result, np.ndarray) else isinstance(result, Iterator)


@dataclass(frozen=True)
class Scope:
    """The names that an expression may use."""

    names: Collection[str]
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Named scalars, which it may not use. They get a message of their own.
    scalars: Collection[str] = ()

    def expression(self, label: str, given: Any) -> Expression:
        """`given` is a constant, a callable, a string, or a list of strings and whole numbers."""
        is_list = isinstance(given, tuple | list)
        if isinstance(given, str) or (is_list and any(isinstance(x, str) for x in given)):
            return _Translator(label, self).translate(given)
        if callable(given):
            return self._of_callable(label, given)
        return Expression(label, (), lambda: given, positional=True)

    def _of_callable(self, label: str, given: Callable[..., Any]) -> Expression:
        # The common case avoids `inspect.signature`, which would slow a first lookup.
        if inspect.isfunction(given):
            code = given.__code__
            names = code.co_varnames[: code.co_argcount]
            is_plain = not (code.co_flags & _VARIADIC or code.co_kwonlyargcount)
            if is_plain and all(name in self.names for name in names):
                return Expression(label, names, given, positional=True)
        try:
            parameters = inspect.signature(given).parameters
        except ValueError:
            raise RequestError(
                f"{label} is {given!r}, whose arguments have no names. Wrap it in a lambda."
            ) from None
        known, wanted = [*self.names, *self.constants], []
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                wanted = known
                break
            if name in known:
                wanted.append(name)
            elif parameter.default is parameter.empty:
                raise self.unknown(label, name)
        constants = {name: self.constants[name] for name in wanted if name in self.constants}
        needs = tuple(name for name in wanted if name not in constants)
        return Expression(label, needs, partial(given, **constants) if constants else given)

    def unknown(self, label: str, name: str) -> RequestError:
        if name in self.scalars:
            return RequestError(
                f"{label} asks for the scalar {name!r}, which is known only in a call. Only a "
                "string in a launch's args or repeat can use it. For a size, use a dimension."
            )
        hint = suggestion(name, [*self.names, *self.constants])
        return RequestError(f"{label} asks for unknown name {name!r}. {hint}")


def parse(label: str, text: str, most: int = MAX_CHARACTERS) -> ast.expr:
    if len(text) > most:
        raise RequestError(f"{label} has over {most:,} characters. Shorten it, or use a function.")
    try:
        # Comments are dropped, so that the lines can be joined.
        lines = (line.strip() for line in re.sub(r"(?m)#[^'\"\n]*$", "", text).splitlines())
        return ast.parse(" ".join(lines).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise RequestError(
            f"{label} is {text!r}, which cannot be read. Write it as in Python, with `and`, `or`, "
            "`not` and `a if b else c`. For example: WG * VEC <= 256 and n % VEC == 0"
        ) from None


def _power(base: Any, exponent: Any) -> Any:
    # Only integers can grow without limit. For floats and symbols, `index` raises TypeError.
    with suppress(TypeError):
        if operator.index(base).bit_length() * operator.index(exponent) > _MAX_BITS:
            raise OverflowError("the power is too large")
    return base**exponent


def _shift(value: Any, bits: Any) -> Any:
    with suppress(TypeError):
        if operator.index(bits) > _MAX_BITS:
            raise OverflowError("the shift is too large")
    return value << bits


def _name(dtype: Any) -> Any:
    # NumPy imports a module for this, which code without builtins cannot do.
    return dtype.name


SCALAR_TYPES: list[type[np.generic]] = [
    np.int8,
    np.int16,
    np.int32,
    np.int64,
    np.uint8,
    np.uint16,
    np.uint32,
    np.uint64,
    np.float32,
    np.float64,
]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (min, max, abs, math.ceil, math.floor)},
    "pow": _power,
    "ceil_div": lambda a, b: -(-a // b),
    **{each.__name__: each for each in (int, float, math.sqrt, math.log2, math.gcd)},
    **{each.__name__: each for each in SCALAR_TYPES},
}
# The only objects that a translated string can reach. Python's builtins are not among them.
_GLOBALS = {"__builtins__": {}, "_power": _power, "_shift": _shift, "_name": _name, **_FUNCTIONS}


class _Translator(ast.NodeTransformer):
    """Turns a string into a Python function, after it has checked every node of the syntax tree."""

    def __init__(self, label: str, scope: Scope) -> None:
        self._label, self._scope = label, scope
        self._needs: list[str] = []

    def translate(self, given: str | Sequence[str | int]) -> Expression:
        try:
            if isinstance(given, str):
                body = self._tree(given)
            else:
                body = ast.Tuple([self._tree(part) for part in given], ast.Load())
            arguments = [ast.arg(f"${name}") for name in self._needs]
            function = ast.Lambda(ast.arguments([], arguments, None, [], [], None, []), body)
            outer = compile(ast.fix_missing_locations(ast.Expression(function)), "", "eval")
        except RecursionError:
            raise RequestError(f"{self._label} is nested too deeply. Use a function.") from None
        code = next(each for each in outer.co_consts if isinstance(each, CodeType))
        return Expression(self._label, tuple(self._needs), FunctionType(code, _GLOBALS), True)

    def _tree(self, given: str | int) -> Any:
        if not isinstance(given, str):
            return ast.Constant(operator.index(given))
        # A name is not parsed, because it may be a Python keyword.
        is_name = given in self._scope.names
        return self.visit(ast.Name(given) if is_name else parse(self._label, given))

    def _refuse(self, node: ast.AST) -> RequestError:
        return RequestError(
            f"{self._label} has `{ast.unparse(node) or type(node).__name__}`, which is not "
            "allowed in a string. Use names, numbers, operators and the functions "
            f"{', '.join(_FUNCTIONS)}. For anything else, give a Python function."
        )

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, _PLAIN_SYNTAX):
            raise self._refuse(node)
        return super().generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if not (node.value is None or isinstance(node.value, int | float | str)):
            raise self._refuse(node)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self._scope.constants:
            return ast.Constant(self._scope.constants[node.id])
        if node.id not in self._scope.names:
            raise self._scope.unknown(self._label, node.id)
        if node.id not in self._needs:
            self._needs.append(node.id)
        # The prefix keeps a parameter called `min` apart from the function.
        return ast.Name(f"${node.id}", ast.Load())

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        allowed = _ATTRIBUTES.get(ast.unparse(node.value))
        if allowed is None:
            raise self._refuse(node)
        if node.attr not in allowed:
            hint = suggestion(node.attr, allowed)
            raise RequestError(f"{self._label} asks for `{ast.unparse(node)}`. {hint}")
        if node.attr == "name":
            return ast.Call(ast.Name("_name", ast.Load()), [self.visit(node.value)], [])
        return ast.Attribute(self.visit(node.value), node.attr, ast.Load())

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value) != "device.max_image":
            raise self._refuse(node)
        return super().generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, operation, right = map(self.visit, (node.left, node.op, node.right))
        if isinstance(operation, ast.Pow | ast.LShift):
            limited = "_power" if isinstance(operation, ast.Pow) else "_shift"
            return ast.Call(ast.Name(limited, ast.Load()), [left, right], [])
        # A unary plus makes sure of a number. Multiplying a string or a list could fill the memory.
        if isinstance(operation, ast.Mult | ast.Mod):
            left, right = ast.UnaryOp(ast.UAdd(), left), ast.UnaryOp(ast.UAdd(), right)
        return ast.BinOp(left, operation, right)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        module, _, name = ast.unparse(node.func).rpartition(".")
        if name not in _FUNCTIONS or module not in ("", "np", "math") or node.keywords:
            raise self._refuse(node)
        return ast.Call(ast.Name(name, ast.Load()), [*map(self.visit, node.args)], [])
