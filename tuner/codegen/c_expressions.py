"""Prints symbols as C. The code computes in 64 bits, and needs `templates/host/arithmetic.h`."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tuner.codegen.c_text import WIDTH, number
from tuner.expr import operations as ops
from tuner.expr.symbols import Symbol, Variable

Print = Callable[[Any], str]

# How tightly an operation binds. All others are calls, which need no brackets.
_BINDING = {
    **dict.fromkeys((ops.NEGATE, ops.NOT, ops.WIDEN, ops.TO_FLOAT), 7),
    **dict.fromkeys((ops.MULTIPLY, ops.DIVIDE), 6),
    **dict.fromkeys((ops.ADD, ops.SUBTRACT), 5),
    **dict.fromkeys((ops.LESS, ops.AT_MOST, ops.GREATER, ops.AT_LEAST, ops.EQUAL, ops.UNEQUAL), 4),
    **dict.fromkeys((ops.BIT_AND, ops.BIT_OR, ops.BIT_XOR), 3),
    **dict.fromkeys((ops.AND, ops.OR), 2),
    ops.SELECT: 1,
}
_CALL = 8
_CHECKED = {ops.ADD: "cltune_plus", ops.SUBTRACT: "cltune_minus", ops.MULTIPLY: "cltune_times"}
_TYPES = {"int": "long long", "bool": "int", "float": "double"}
# A shorter term is repeated where it is used.
_SHORT = 24


def function_body(write: Callable[[Print], str]) -> str:
    """Declares the variables and shared terms of the code that `write` gives, and wraps its lines.

    `write` gets a function that prints a symbol or a number. The code has a `cltune_values *v`.
    """
    roots: list[Any] = []

    def note(value: Any) -> str:
        roots.append(value)
        return ""

    write(note)
    printer = _Printer(roots)
    body = write(printer.text)
    lines = [*printer.declarations, *body.splitlines()]
    unused = [] if any(re.search(r"\bv\b", line) for line in lines) else ["    (void)v;"]
    return "".join(f"{_wrapped(line)}\n" for line in [*unused, *lines])


def _wrapped(line: str) -> str:
    if len(line) <= WIDTH or '"' in line:
        return line
    indent = line.removesuffix(line.lstrip()) + "    "
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(line, WIDTH, subsequent_indent=indent, **options)


class _Printer:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.declarations: list[str] = []
        self._uses: Counter[int] = Counter()
        # For each symbol: its text, how tightly that binds, and whether it needs a loop's variable.
        self._printed: dict[int, tuple[str, int, bool]] = {}
        self._terms = 0
        # Keeps the symbols alive, so that `write` gets the same objects again.
        self._roots = list(roots)
        for root in self._roots:
            self._count(root)

    def _count(self, value: Any) -> None:
        if isinstance(value, Symbol):
            self._uses[id(value)] += 1
            for operand in value.operands if self._uses[id(value)] == 1 else ():
                self._count(operand)

    def text(self, value: Any) -> str:
        return self._print(value)[0]

    def _print(self, value: Any) -> tuple[str, int, bool]:
        if not isinstance(value, Symbol):
            return number(value), _BINDING[ops.NEGATE] if value < 0 else _CALL, False
        if id(value) not in self._printed:
            self._printed[id(value)] = self._declared(value)
        return self._printed[id(value)]

    def _declared(self, symbol: Symbol) -> tuple[str, int, bool]:
        if isinstance(symbol, Variable):
            name, text = symbol.name, symbol.origin
            if not text:
                return name, _CALL, True
        else:
            text, binding, is_local = self._spelt(symbol)
            if is_local or self._uses[id(symbol)] < 2 or len(text) <= _SHORT:
                return text, binding, is_local
            self._terms += 1
            name = f"t{self._terms}"
        self.declarations.append(f"    const {_TYPES[symbol.kind]} {name} = {text};")
        return name, _CALL, False

    def _spelt(self, symbol: Symbol) -> tuple[str, int, bool]:
        operation = symbol.operation
        assert operation
        texts, bindings, local = zip(*map(self._print, symbol.operands), strict=True)
        if symbol.can_overflow:
            return f"{_CHECKED[operation]}(v, {', '.join(texts)})", _CALL, any(local)
        own = _BINDING.get(operation, _CALL)
        parts = [
            f"({text})" if self._needs_brackets(symbol, at, binding) else text
            for at, (text, binding) in enumerate(zip(texts, bindings, strict=True))
        ]
        # Two `int` literals would make the choice an `int`, whose products could overflow.
        if operation is ops.SELECT and all(type(each) is int for each in symbol.operands[1:]):
            parts[1] += "LL"
        return operation.form.format(*parts), own, any(local)

    def _needs_brackets(self, symbol: Symbol, position: int, binding: int) -> bool:
        """Also where C needs none, but compilers warn."""
        operation, operand = symbol.operation, symbol.operands[position]
        if operation not in _BINDING or binding == _CALL:
            return False
        if operation is ops.SELECT:
            return binding == _BINDING[ops.SELECT] and position < 2
        if operation in (ops.AND, ops.OR) and getattr(operand, "operation", None) is operation:
            return False
        own = _BINDING[operation]
        if operation is ops.DIVIDE or own == _BINDING[ops.BIT_AND]:
            return True
        chains = position == 0 and operation in _CHECKED
        return binding < own or (binding == own and not chains)
