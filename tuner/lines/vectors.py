"""Translates statements on numbers into statements on vectors that mean the same in each lane.

OpenCL's vectors have other rules than its numbers: a true comparison is -1, small integers are not
promoted, and types do not mix. So this follows C's rules for each operation, and spells out each
conversion. A line with anything else, such as a loop, runs lane by lane instead.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.lines.tokens import ASSIGNMENTS, is_float, is_name, whole_number
from tuner.space.c_types import NUMBERS, c_number

Dtype = np.dtype[Any]
_INT, _LONG, _FLOAT, _DOUBLE, _BOOL = map(np.dtype, ("i4", "i8", "f4", "f8", "?"))
TYPES: dict[str, Dtype] = {
    "bool": _BOOL,
    **{c: np.dtype(x) for c, x in NUMBERS.items() if c != "half"},
}
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_COMPARISONS = ("==", "!=", "<", ">", "<=", ">=")
_ON_FLOATS = re.compile(
    r"(native_|half_)?(a?(sin|cos|tan)(h|pi)?|atan2|exp(2|10|m1)?|log(2|10|1p)?|r?sqrt|powr?|recip|divide)"
    r"|cbrt|ceil|copysign|degrees|erfc?|fabs|fdim|floor|fma|fmax|fmin|fmod|hypot|[lt]gamma|mad|mix"
    r"|radians|remainder|rint|round|sign|smoothstep|step|trunc"
)
_ON_ONE_TYPE = re.compile(
    r"min|max|clamp|abs(_diff)?|(add|sub|mad)_sat|r?hadd|mul_hi|rotate|clz|popcount"
)
_CONVERSION = re.compile(r"(convert_|as_)([a-z]+)((?:_sat)?(?:_rt[ezpn])?)")
_CONSTANTS = {r"M_\w+_F|FLT_(MAX|MIN|EPSILON)|INFINITY|NAN|MAXFLOAT": _FLOAT, r"M_\w+": _DOUBLE}


class UntranslatableError(Exception):
    pass


class _Value(NamedTuple):
    code: str
    dtype: Dtype
    # Whether it is the result of a comparison, with -1 in its true lanes. In C it is an int.
    is_mask: bool = False
    is_literal: bool = False

    @property
    def promoted(self) -> Dtype:
        return _INT if self.is_mask or self.dtype.itemsize < 4 else self.dtype


def _common(one: _Value, other: _Value) -> Dtype:
    """C's usual arithmetic conversions."""
    return max(
        one.promoted, other.promoted, key=lambda x: (x.kind == "f", x.itemsize, x.kind == "u")
    )


def _signed(dtype: Dtype) -> Dtype:
    return np.dtype(f"i{dtype.itemsize}")


class Translator:
    """Translates one block. `variables` are vectors, and `scalars` are the same in all lanes."""

    def __init__(
        self,
        words: Sequence[str],
        variables: Mapping[str, Dtype],
        scalars: Mapping[str, Dtype],
        lanes: int,
        preamble: Sequence[str],
    ) -> None:
        self._words, self._at, self._lanes = [*words, "", ""], 0, lanes
        self._variables, self._scalars, self._preamble = dict(variables), scalars, preamble
        self.lines: list[str] = []
        # The vector form of each helper function that was called, after those that it calls.
        self.helpers: dict[str, tuple[str, Dtype, list[Dtype]]] = {}
        self.assigned_floats: set[str] = set()
        # Vectors take both sides of a condition, where a guarded division could meet a zero.
        self.may_divide_by_zero = False

    def translate(self) -> "Translator":
        while self._words[self._at]:
            self._statement(None)
        return self

    def _take(self, *expected: str) -> str:
        word = self._words[self._at]
        if not word or (expected and word not in expected):
            raise UntranslatableError
        self._at += 1
        return word

    def _skips(self, word: str) -> bool:
        return self._words[self._at] == word and bool(self._take())

    def _vector(self, dtype: Dtype) -> str:
        return f"{c_number(dtype)}{self._lanes}"

    # Statements

    def _statement(self, condition: _Value | None) -> None:
        if self._skips("{"):
            outer = dict(self._variables)
            self.lines.append("{")
            start = len(self.lines)
            while not self._skips("}"):
                self._statement(condition)
            self.lines[start:] = [*(f"    {line}" for line in self.lines[start:]), "}"]
            self._variables = outer
        elif self._skips("if"):
            self._branches(condition)
        elif self._skips("const") or self._words[self._at] in TYPES:
            self._declaration(TYPES[self._take(*TYPES)])
        elif not self._skips(";"):
            self._assignment(condition)

    def _branches(self, outer: _Value | None) -> None:
        self._take("(")
        test, name = self._mask(self._expression()), f"cltune_if{len(self.lines)}"
        self._take(")")
        self.lines.append(f"const {self._vector(test.dtype)} {name} = {test.code};")
        for code in (name, f"~{name}"):
            own = test._replace(code=code)
            self._statement(self._binary("&&", outer, own) if outer else own)
            if code != name or not self._skips("else"):
                break

    def _declaration(self, dtype: Dtype) -> None:
        while True:
            name = self._take()
            value = self._as(dtype, self._expression()).code if self._skips("=") else "0"
            self._variables[name] = dtype
            self.lines.append(f"{self._vector(dtype)} {name} = {value};")
            if self._take(",", ";") == ";":
                return

    def _assignment(self, condition: _Value | None) -> None:
        name, sign = self._take(*self._variables), self._take(*ASSIGNMENTS)
        old, value = _Value(name, self._variables[name]), self._expression()
        self._take(";")
        if sign != "=":
            value = self._binary(sign[:-1], old, value)
        if value.promoted.kind == "f":
            self.assigned_floats.add(name)
        value = self._as(old.dtype, value)
        self.lines.append(
            f"{name} = {(self._choice(condition, value, old) if condition else value).code};"
        )

    # Expressions

    def _expression(self) -> _Value:
        value = self._operation(0)
        if not self._skips("?"):
            return value
        yes, _, no = self._expression(), self._take(":"), self._expression()
        dtype = _common(yes, no)
        return self._choice(value, self._as(dtype, yes), self._as(dtype, no))

    def _operation(self, least: int) -> _Value:
        value = self._operand()
        while (level := _PRECEDENCE.get(self._words[self._at], -1)) >= least:
            value = self._binary(self._take(), value, self._operation(level + 1))
        return value

    def _operand(self) -> _Value:
        word = self._take()
        if word == "!":
            mask = self._mask(self._operand())
            return mask._replace(code=f"(~{mask.code})")
        if word in ("+", "-", "~"):
            value = self._operand()
            return _Value(f"({word}{self._as(value.promoted, value).code})", value.promoted)
        if word == "(" and self._words[self._at] in TYPES:
            dtype, _ = TYPES[self._take()], self._take(")")
            return self._as(dtype, self._operand())
        if word == "(":
            value, _ = self._expression(), self._take(")")
            return value
        if is_name(word) and self._skips("("):
            arguments = [self._expression()]
            while self._take(",", ")") == ",":
                arguments.append(self._expression())
            return self._call(word, arguments)
        if word in self._variables:
            return _Value(word, self._variables[word])
        dtype = self._scalars[word] if word in self._scalars else _type_of_constant(word)
        return _Value(f"({self._vector(dtype)})({word})", dtype, is_literal=word[0].isdigit())

    def _as(self, dtype: Dtype, value: _Value) -> _Value:
        if dtype == _BOOL and value.dtype != _BOOL:
            value = self._mask(value)
        if value.is_mask:
            value = _Value(f"(-{value.code})", value.dtype)
        if value.dtype.kind == "f" and (through := converted_through(dtype)):
            value = self._as(through, value)
        if c_number(value.dtype) == c_number(dtype):
            return value._replace(dtype=dtype)
        return _Value(f"CONVERT({value.code}, {self._vector(dtype)})", dtype)

    def _mask(self, value: _Value, like: Dtype | None = None) -> _Value:
        """Whether each lane is true, in integers as wide as `like`."""
        if not value.is_mask:
            code = f"({value.code} != ({self._vector(value.dtype)})(0))"
            value = _Value(code, _signed(value.dtype))
        wanted = value.dtype if like is None else _signed(like)
        return self._as(wanted, value._replace(is_mask=False))._replace(is_mask=True)

    def _choice(self, test: _Value, yes: _Value, no: _Value) -> _Value:
        return _Value(f"({self._mask(test, yes.dtype).code} ? {yes.code} : {no.code})", yes.dtype)

    def _binary(self, sign: str, left: _Value, right: _Value) -> _Value:
        if sign in ("&&", "||"):
            mask = self._mask(left)
            return mask._replace(
                code=f"({mask.code} {sign[0]} {self._mask(right, mask.dtype).code})"
            )
        dtype = left.promoted if sign in ("<<", ">>") else _common(left, right)
        self.may_divide_by_zero |= sign in ("/", "%") and dtype.kind != "f" and not right.is_literal
        code = f"({self._as(dtype, left).code} {sign} {self._as(dtype, right).code})"
        return _Value(code, _signed(dtype), True) if sign in _COMPARISONS else _Value(code, dtype)

    def _call(self, name: str, arguments: list[_Value]) -> _Value:
        types = [_INT if x.is_mask else TYPES[c_number(x.dtype)] for x in arguments]
        floats, result = {dtype for dtype in types if dtype.kind == "f"}, types[0]
        if helper := self._helper(name):
            name, (_, result, types) = f"cltune_vector_{name}", helper
        elif (found := _CONVERSION.fullmatch(name)) and found[2] in TYPES:
            name, result = f"{found[1]}{found[2]}{self._lanes}{found[3]}", TYPES[found[2]]
        elif name in ("isnan", "isinf", "isfinite", "signbit") and floats:
            return _Value(f"{name}({arguments[0].code})", _signed(result), True)
        elif name in ("pown", "rootn", "ldexp") and result.kind == "f":
            types = [result, _INT]
        elif _ON_FLOATS.fullmatch(name) and len(floats) == 1:
            result = floats.pop()
            types = [result] * len(types)
        elif not (_ON_ONE_TYPE.fullmatch(name) and len(set(types)) == 1):
            raise UntranslatableError
        elif name.startswith("abs"):
            result = np.dtype(f"u{result.itemsize}")
        if len(types) != len(arguments):
            raise UntranslatableError
        given = (value.code for value in map(self._as, types, arguments))
        return _Value(f"{name}({', '.join(given)})", result)

    def _helper(self, name: str) -> tuple[str, Dtype, list[Dtype]] | None:
        """Translates a function of the preamble that takes numbers and ends in its one `return`."""
        words = self._preamble
        named = (at for at in range(1, len(words) - 1) if words[at] == name)
        places = [at for at in named if words[at - 1] in TYPES and words[at + 1] == "("]
        # A macro can give any name another meaning, and `unsigned` any type.
        if len(places) > 1 or (name in words and {"#", "unsigned"} & {*words}):
            raise UntranslatableError
        if name in self.helpers or not places:
            return self.helpers.get(name)
        result = TYPES[words[places[0] - 1]]
        # It sees only what comes before it, which also rules out recursion.
        own = Translator(words[places[0] + 1 :], {}, {}, self._lanes, words[: places[0] - 1])
        own.helpers, types = self.helpers, own._parameters()
        parameters = ", ".join(f"{self._vector(x)} {n}" for n, x in own._variables.items())
        while not own._skips("return"):
            own._statement(None)
        own.lines.append(f"return {own._as(result, own._expression()).code};")
        own._take(";")
        self.may_divide_by_zero |= own.may_divide_by_zero
        body = "".join(f"    {line}\n" for line in own.lines)
        text = f"{self._vector(result)} cltune_vector_{name}({parameters})\n{{\n{body}}}\n\n"
        self.helpers[name] = text, result, types
        return self.helpers[name]

    def _parameters(self) -> list[Dtype]:
        while self._take("(", ",", ")") != ")":
            self._skips("const")
            dtype = TYPES[self._take(*TYPES)]
            self._variables[self._take()] = dtype
        self._take("{")
        return [*self._variables.values()]


def converted_through(dtype: Dtype) -> Dtype | None:
    """The type through which a float becomes this one, so that a value out of range wraps.

    C leaves that undefined, and a CPU would wrap in one variant and saturate in another.
    """
    if dtype.kind not in "iu" or dtype == _INT or dtype.itemsize == 8:
        return None
    return _INT if dtype.itemsize < 4 else _LONG


def _type_of_constant(word: str) -> Dtype:
    if whole := whole_number(word):
        value, suffix = whole
        signs = "u" if "u" in suffix else "iu" if word[:2] in ("0x", "0X") else "i"
        types = (np.dtype(f"{s}{size}") for size in (4, 8)["l" in suffix :] for s in signs)
        return next((dtype for dtype in types if value <= np.iinfo(dtype).max), np.dtype("u8"))
    if is_float(word) and word[-1] in "fF.0123456789" and not word.isdigit():
        return _FLOAT if word[-1] in "fF" else _DOUBLE
    for pattern, dtype in _CONSTANTS.items():
        if re.fullmatch(pattern, word):
            return dtype
    raise UntranslatableError
