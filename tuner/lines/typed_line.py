"""A line with a type for each array, and its text for numbers and for vectors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tuner.lines import tokens
from tuner.lines.line import Line
from tuner.lines.tokens import ASSIGNMENTS, Token
from tuner.lines.vectors import TYPES, Dtype, Translator, UntranslatableError, converted_through
from tuner.space.c_types import c_number
from tuner.space.source import AS_WRITTEN, GENERATED, origin_mark

# Clang refuses brackets that are nested over 256 deep.
_MOST_NESTING = 200
_DOUBLE = re.compile(r"\b(convert_|as_)?double(\d*|_rt[ezpn])\b")
_DOUBLE_CONSTANT = re.compile(
    r"M_(E|LOG2E|LOG10E|LN2|LN10|PI(_[24])?|[12]_PI|2_SQRTPI|SQRT(2|1_2))"
)


class VectorText(NamedTuple):
    helpers: str
    statements: str


class TypedLine:
    """It also has the attributes of its `Line`. `types` has the arrays and the scalars."""

    def __init__(self, line: Line, types: Mapping[str, Dtype], scalars: Sequence[str]) -> None:
        self._line, self.types, self.scalars = line, types, scalars
        names_doubles = bool(_DOUBLE.search(f"{line.text} {line.preamble}"))
        self.has_doubles = names_doubles or any(x.name == "float64" for x in types.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._line, name)

    @property
    def itemsize(self) -> int:
        """Of the widest array."""
        return max(self.types[name].itemsize for name in self._line.arrays)

    def piece(self, lanes: int) -> int:
        """The most elements in one aligned access, which has up to 16 bytes."""
        return min(lanes, 16 // min(self.types[name].itemsize for name in self._line.arrays))

    def _in_precision(self, given: Sequence[Token]) -> list[Token]:
        """Without doubles, 0.5 is a float. So a line means the same on a device that has none."""

        def spelt(word: str) -> str:
            if tokens.is_float(word) and word[-1] in ".0123456789":
                return f"{word}f"
            return f"{word}_F" if _DOUBLE_CONSTANT.fullmatch(word) else word

        return [x if self.has_doubles else Token(spelt(x.text), x.space) for x in given]

    @cached_property
    def preamble(self) -> str:
        text = tokens.joined(self._in_precision(tokens.tokenize(self._line.preamble)))
        return text and f"{origin_mark('your preamble', 1)}{text}\n{origin_mark(GENERATED, 1)}\n"

    @cached_property
    def statements(self) -> str:
        own = tokens.joined(self._wrapping(self._in_precision(self._line.tokens))).split("\n")
        lines = (
            new
            if new.strip().rstrip(";") == old.strip().rstrip(";")
            else new + AS_WRITTEN + old.strip()
            for new, old in zip(own, self._line.text.split("\n"), strict=False)
        )
        body = "".join(f"    {line.strip()}\n" for line in lines)
        return f"{origin_mark('your code', 1)}{body}{origin_mark(GENERATED, 1)}"

    def _wrapping(self, given: Sequence[Token]) -> Iterator[Token]:
        """Adds the casts of `converted_through` to each cast and assignment that may need one."""
        words, ends = [token.text for token in given], list[int]()
        targets = {name: self.types[name] for name in self._line.outputs}
        for at, token in enumerate(given):
            while at in ends:
                ends.remove(at)
                yield Token(")")
            through = (
                converted_through(targets[words[at - 1]]) if words[at - 1] in targets else None
            )
            if through and token.text in ASSIGNMENTS[:5]:
                old = "" if token.text == "=" else f"{words[at - 1]} {token.text[0]} ("
                yield Token(f"= ({c_number(through)})({old}", token.space)
                ends += [tokens.end_of_expression(words, at)] * (1 + bool(old))
                continue
            yield token
            before = words[max(at - 2, 0) : at]
            if len(before) == 2 and token.text == ")" and before[0] == "(" and before[1] in TYPES:
                through = converted_through(TYPES[before[1]])
                if through and words[at - 3] != "sizeof":
                    yield Token(f"({c_number(through)})")
            elif token.text in TYPES and words[at + 1] != ")":
                targets[words[at + 1]] = TYPES[token.text]

    def _translated(self, lanes: int) -> Translator | None:
        line = self._line
        variables = {x.name: self.types[x.array] for x in line.taps}
        variables |= {name: self.types[name] for name in line.outputs}
        words, preamble = (
            [token.text for token in self._in_precision(each)]
            for each in (line.tokens, tokens.tokenize(line.preamble))
        )
        scalars = {name: self.types[name] for name in self.scalars}
        try:
            return Translator(words, variables, scalars, lanes, preamble).translate()
        except (UntranslatableError, RecursionError):
            return None

    def for_vectors(self, lanes: int) -> VectorText | None:
        """None if the line must run lane by lane."""
        done = self._translated(lanes)
        if done is None or done.may_divide_by_zero:
            return None
        helpers = "".join(text for text, *_ in done.helpers.values())
        text = VectorText(helpers, "".join(f"{line}\n" for line in done.lines))
        depths = accumulate((each == "(") - (each == ")") for each in "".join(text))
        return text if max(depths, default=0) <= _MOST_NESTING else None

    def float_outputs(self) -> set[str]:
        """The outputs that get a float. If that is not known, all of them, where a float occurs."""
        if done := self._translated(2):
            return done.assigned_floats
        words = [x.text for x in tokens.tokenize(f"{self._line.text}\n{self._line.preamble}")]
        is_named = any(tokens.is_float(x) or re.search("float|double|^M_", x) for x in words)
        has_floats = is_named or any(dtype.kind == "f" for dtype in self.types.values())
        return set(self._line.outputs) if has_floats else set()

    @property
    def float_type(self) -> Dtype:
        return np.dtype(
            "float64" if any(x.name == "float64" for x in self.types.values()) else "float32"
        )
