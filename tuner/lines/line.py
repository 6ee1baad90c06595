"""Reads a user's line: which arrays it reads, at which offsets, and which it writes."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, NoReturn

from tuner.errors import RequestError
from tuner.lines import tokens
from tuner.lines.tokens import ASSIGNMENTS, CLOSERS, OPENERS, Token, is_name, is_type

MOST_CHARACTERS, MOST_ARRAYS, MOST_OFFSET, MOST_TAPS = 20_000, 12, 31, 512
# OpenCL's own constants, such as M_PI_F and UCHAR_MAX.
_CONSTANT = re.compile(
    r"(M|FLT|DBL|HALF|CLK|FP|HUGE|U?(CHAR|SHRT|INT|LONG))_\w+|NAN|INFINITY|MAXFLOAT"
)
_OFFSETS = re.compile(r"[-+]?\d{1,9}(,[-+]?\d{1,9}){0,2}")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.M)


class Tap(NamedTuple):
    """One value that a line reads. Outside a stencil, its offset is empty."""

    array: str
    offset: tuple[int, ...]

    @property
    def name(self) -> str:
        """What the rewritten line calls it. The element itself keeps the array's name."""
        steps = (f"m{-n}" if n < 0 else str(n) for n in self.offset)
        return "_".join([self.array, "at", *steps]) if any(self.offset) else self.array


@dataclass(frozen=True)
class Line:
    # As the user wrote them, without comments.
    text: str
    preamble: str
    # The statements, with a tap's name in place of each `u[-1,0]`.
    tokens: tuple[Token, ...]
    # Each in the order of first use. An array that changes in place is in both.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    taps: tuple[Tap, ...]
    # The number of offsets in a tap.
    rank: int
    # What the preamble defines.
    own_names: tuple[str, ...]
    macros: tuple[str, ...]

    @property
    def fresh_outputs(self) -> list[str]:
        return [name for name in self.outputs if name not in self.inputs]

    @property
    def arrays(self) -> list[str]:
        return [*self.inputs, *self.fresh_outputs]

    @property
    def summary(self) -> str:
        return " ".join(self.text.split())

    def reach(self, axis: int) -> int:
        return max(abs(tap.offset[axis]) for tap in self.taps)


def read_line(
    text: str, preamble: str, scalars: Collection[str], has_offsets: bool = False, result: str = ""
) -> Line:
    """With `result`, the last statement may be a bare expression, which is assigned to that."""
    if len(text) + len(preamble) > MOST_CHARACTERS:
        raise RequestError(
            f"The line and its preamble have over {MOST_CHARACTERS:,} characters. "
            "For a longer kernel, use tuner.define."
        )
    text, preamble = (
        tokens.without_comments(x.lstrip("\ufeff").replace("\r\n", "\n")) for x in (text, preamble)
    )
    macros = tuple(dict.fromkeys(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", preamble, re.M)))
    own_names = tuple(name for name in dict.fromkeys(_defined_in(preamble)) if name not in macros)
    reader = _Reader(text, result, has_offsets)
    reader.read({*macros, *own_names}, scalars)
    inputs = tuple(name for name in reader.order if name in reader.read_first)
    rank = reader.rank or 0
    taps = (Tap(name, offset or (0,) * rank) for name, offset in reader.taps if name in inputs)
    line = Line(
        *(text, preamble, tuple(reader.rewritten), inputs, tuple(reader.written)),
        *(tuple(dict.fromkeys(taps)), rank, own_names, macros),
    )
    if cause := _fault_of(line, has_offsets, [x for x in scalars if x not in reader.words]):
        raise RequestError(f"The line {cause}\n    {line.summary}")
    return line


def _fault_of(line: Line, has_offsets: bool, unused: Sequence[str]) -> str:
    if not line.outputs:
        return "assigns to no array. Write it as in: out = 2 * x"
    if not line.inputs:
        return "reads no array, so nothing tells its size. Write it as in: out = 2 * x"
    if has_offsets and not line.rank:
        return "has no offset, so nothing tells its dimensions. Write one as in u[-1,0]."
    if len(line.arrays) > MOST_ARRAYS or len(line.taps) > MOST_TAPS:
        return f"may have at most {MOST_ARRAYS} arrays and read {MOST_TAPS} values. Split it."
    for name in (x for x in unused if not re.search(rf"\b{re.escape(x)}\b", line.preamble)):
        return f"does not use the scalar {name!r}. Check its spelling, or leave it out."
    return ""


def _defined_in(preamble: str) -> Iterator[str]:
    """The functions, types, variables and enum values that it defines outside functions."""
    words = [token.text for token in tokens.tokenize(_DIRECTIVE.sub("", preamble))]
    opened: list[bool] = []
    for at, (word, following) in enumerate(pairwise(words)):
        if word in OPENERS:
            opened.append(word == "{" and "enum" in words[max(at - 2, 0) : at])
        elif word in CLOSERS:
            opened = opened[:-1]
        elif all(opened) and is_name(word) and following in ("(", "[", "=", ",", ";", "}"):
            is_declared = at and (
                words[at - 1].isidentifier() or words[at - 1] in ("*", ",", "{", "}")
            )
            if is_declared and not word.startswith("__"):
                yield word


class _Reader:
    """Needs no grammar, so that a line may have any statement of OpenCL C."""

    def __init__(self, text: str, result: str, has_offsets: bool) -> None:
        self._text, self._has_offsets = text, has_offsets
        self._tokens = tokens.tokenize(_DIRECTIVE.sub("", text))
        self.words = [token.text for token in self._tokens]
        self._check_tokens()
        if self.words[-1:] not in ([";"], ["}"]):
            self._insert(len(self.words), Token(";"))
        if result:
            self._assign_last_expression(result)
        self.rewritten: list[Token] = []
        self.order: dict[str, None] = {}
        self.written: dict[str, None] = {}
        self.read_first: set[str] = set()
        self.taps: list[tuple[str, tuple[int, ...]]] = []
        self.rank: int | None = None
        # Where the first assignment to each array has ended.
        self._assigned_from: dict[str, int] = {}

    def _assign_last_expression(self, result: str) -> None:
        words = self.words
        last = max((at + 1 for at, word in enumerate(words[:-1]) if word in (";", "}")), default=0)
        if (
            words[last:-1]
            and words[last] not in ("if", "else")
            and words[last + 1] not in ASSIGNMENTS
        ):
            first = self._tokens[last]
            self._tokens[last] = Token(first.text, " ")
            self._insert(last, Token(result, first.space), Token("=", " "))

    def _insert(self, at: int, *new: Token) -> None:
        self._tokens[at:at], self.words[at:at] = new, [token.text for token in new]

    def _refuse(self, at: int, cause: str) -> NoReturn:
        number = tokens.joined(self._tokens[: at + 1]).count("\n")
        shown = self._text.split("\n")[number].strip()
        raise RequestError(f"The line {cause}\n    {shown}")

    def _check_tokens(self) -> None:
        opened: list[int] = []
        for at, word in enumerate(self.words):
            if not word.isascii() or word in ("\\", "#", "@", "`", "$", "'", '"'):
                self._refuse(at, f"has {word!r}, which is not OpenCL C. Type it again.")
            if word in ("return", "goto"):
                self._refuse(at, f"has a {word}. Assign the result instead, as in: out = 2 * x")
            if word in ("and", "or", "not") or self.words[at : at + 2] == ["*", "*"]:
                self._refuse(at, "is OpenCL C, and not Python. Write &&, ||, ! and pow(x, y).")
            if word in OPENERS:
                opened.append(at)
            elif word in CLOSERS and not (
                opened and self.words[opened.pop()] == OPENERS[CLOSERS.index(word)]
            ):
                self._refuse(at, f"has a {word} that closes nothing. Check its brackets.")
        for at in opened:
            self._refuse(at, f"has a {self.words[at]} that is never closed. Check its brackets.")
        if "#" in self._text and re.search(r"^[ \t]*#(?![ \t]*pragma)", self._text, re.M):
            raise RequestError("The line has a # directive. Move it to preamble=.")

    def read(self, defined: set[str], scalars: Collection[str]) -> None:
        words, at = self.words, 0
        known = {*defined, *self._variables(defined)}
        while at < len(words):
            word, end = words[at], at + 1
            is_other = word in known or _CONSTANT.fullmatch(word) or words[at - 1] in (".", "->")
            if not is_name(word) or is_other or words[end] == "(":
                self.rewritten.append(self._tokens[at])
            elif word in scalars:
                if words[end] in ASSIGNMENTS:
                    self._refuse(at, f"assigns to the scalar {word}. Assign to another name.")
                self.rewritten.append(self._tokens[at])
            else:
                offset, end = self._offset(at)
                self._use(at, end, offset)
                self.rewritten.append(Token(Tap(word, offset).name, self._tokens[at].space))
            at = end
        for name, _ in (tap for tap in self.taps if any(tap[1]) and tap[0] in self.written):
            self._refuse(
                words.index(name),
                f"writes {name} while its neighbours are read. Write to another array.",
            )

    def _variables(self, types: Collection[str]) -> Iterator[str]:
        """The names that the line declares, as in `float a = 1, b[2];`."""
        words = self.words
        for start, word in enumerate(words[:-1]):
            if not (
                is_type(word) or (is_name(word) and (word in types or words[start - 1] == "struct"))
            ):
                continue
            at = start + 1
            while True:
                while words[at] == "const" or (words[at] == "*" and is_type(word)):
                    at += 1
                if not is_name(words[at]):
                    break
                yield words[at]
                if words[at := tokens.end_of_expression(words, at)] != ",":
                    break
                at += 1

    def _offset(self, at: int) -> tuple[tuple[int, ...], int]:
        """Returns the offsets after an array's name, and where they end."""
        name, end = self.words[at], at + 1
        if self.words[end] != "[":
            return (), end
        if not self._has_offsets:
            self._refuse(
                at, f"indexes {name}. Write {name} alone. For neighbours, use tuner.stencil."
            )
        end = self.words.index("]", at) + 1
        stated = "".join(self.words[at + 2 : end - 1])
        if not _OFFSETS.fullmatch(stated) or self.words[end] == "[":
            self._refuse(
                at, f"needs 1 to 3 whole numbers as offsets of {name}, as in {name}[-1,0]."
            )
        offset = tuple(map(int, stated.split(",")))
        if max(map(abs, offset)) > MOST_OFFSET:
            self._refuse(at, f"reaches too far. Use offsets from -{MOST_OFFSET} to {MOST_OFFSET}.")
        if self.rank not in (None, len(offset)):
            self._refuse(
                at,
                f"mixes {self.rank} and {len(offset)} offsets. Give as many everywhere.",
            )
        self.rank = len(offset)
        return offset, end

    def _use(self, at: int, end: int, offset: tuple[int, ...]) -> None:
        words, name = self.words, self.words[at]
        self.order[name] = None
        # A function such as sincos writes through a pointer.
        is_set = words[end] == "=" or (words[at - 1] == "&" and words[at - 2] in ("(", ","))
        if is_set or words[end] in (*ASSIGNMENTS, "++", "--") or words[at - 1] in ("++", "--"):
            if any(offset):
                self._refuse(at, f"writes a neighbour. Assign to {name} with no offset.")
            self.written[name] = None
        if is_set:
            self._assigned_from.setdefault(name, tokens.end_of_expression(words, end))
            return
        self.taps.append((name, offset))
        if at < self._assigned_from.get(name, len(words)):
            self.read_first.add(name)
