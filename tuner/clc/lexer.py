"""Presents OpenCL C to pycparser, which knows only C, in tokens that have the same grammar."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pycparser.c_lexer import CLexer, Token

from tuner.clc.types import Number, named_type

ADDRESS_SPACES = ("global", "local", "constant", "private", "generic")
_QUALIFIERS = (*ADDRESS_SPACES, "read_only", "write_only", "read_write")
# The C keyword that each word behaves like. The tree keeps the word itself.
_LIKE = {
    **{f"{start}{word}": "CONST" for word in _QUALIFIERS for start in ("", "__")},
    **dict.fromkeys(("__restrict", "__restrict__", "__const", "__volatile__"), "CONST"),
    **dict.fromkeys(("kernel", "__kernel", "__inline", "__inline__"), "INLINE"),
    **dict.fromkeys(("vec_step", "__alignof__", "__alignof"), "SIZEOF"),
    **dict.fromkeys(("__typeof__", "__typeof"), "TYPEOF"),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TAGS = ("struct", "union", "enum")


class Lexer(CLexer):
    """`prepare` reads all tokens ahead, because an attribute's meaning depends on what follows."""

    def __init__(self, error_func: Callable[[str, int, int], None], **dialect: Any) -> None:
        # The parser needs C23 for attributes, but its keywords are plain names in OpenCL C.
        super().__init__(error_func, dialect="legacy")
        self._waiting: Iterator[Token] = iter(())
        # The parser knows no type of OpenCL's, so a typedef for each comes before the source.
        self.type_names: list[str] = []
        self.last_line = 1

    def prepare(self, text: str, guesses_types: bool) -> None:
        super().input(text)
        tokens = _with_halves([*iter(super().token, None)])
        for at, token in enumerate(tokens):
            token.type = _LIKE.get(token.value, token.type)
            if token.value == "..." and _text(tokens, at - 1) != ",":
                # In `case 0 ... 3:`, it is like an operator that binds last.
                token.type = "LOR"
        tokens = _with_literals_in_brackets(self._with_attributes(tokens))
        names = [token.value for token in tokens if token.type == "ID"]
        self.type_names = [name for name in dict.fromkeys(names) if named_type(name)]
        if guesses_types:
            self.type_names += _undefined_types(tokens, self.type_names)
        typedefs = [
            Token(kind, value, 0, 0, "")
            for name in self.type_names
            for kind, value in (("TYPEDEF", "typedef"), ("INT", "int"), ("ID", name), ("SEMI", ";"))
        ]
        self._waiting = iter([*typedefs, *tokens])

    def input(self, text: str, filename: str = "") -> None:
        """`prepare` has read the text."""

    def token(self) -> Token | None:
        token = next(self._waiting, None)
        if token:
            self.last_line = token.lineno
        return token

    def _check_brackets(self, tokens: Sequence[Token]) -> None:
        opened: list[Token] = []
        for token in tokens:
            if token.value in _CLOSERS:
                opened.append(token)
            elif opened and token.value == _CLOSERS[opened[-1].value]:
                opened.pop()
            elif token.value in _CLOSERS.values():
                if token.value in (_CLOSERS[each.value] for each in opened):
                    break
                cause = f"A {token.value} closes nothing. Check its brackets."
                self.error_func(cause, token.lineno, 0)
        if opened:
            cause = f"A {opened[-1].value} is never closed. Check its brackets."
            self.error_func(cause, opened[-1].lineno, 0)

    def _with_attributes(self, tokens: list[Token]) -> list[Token]:
        """Makes one token of each run of `__attribute__((...))`, and of each `asm(...)`."""
        self._check_brackets(tokens)
        result: list[Token] = []
        at = 0
        while at < len(tokens):
            first, end = tokens[at], at
            while _text(tokens, end).startswith("__attribute") and _text(tokens, end + 1) == "(":
                end = _closing(tokens, end + 1) + 1
            if end > at:
                whole = replace(first, type="ID", value=_joined(tokens[at:end]))
                result += _attribute(whole, _text(tokens, at - 1), _text(tokens, end))
            elif first.value.strip("_") == "asm" and "(" in (x.value for x in tokens[at : at + 3]):
                end = _closing(tokens, at + 1 + (_text(tokens, at + 1) != "(")) + 1
                result.append(replace(first, value=_joined(tokens[at:end])))
            else:
                result.append(first)
            at = max(end, at + 1)
        return result


def _text(tokens: Sequence[Token], at: int) -> str:
    return tokens[at].value if 0 <= at < len(tokens) else ""


def _joined(tokens: Sequence[Token]) -> str:
    spaced = " ".join(token.value for token in tokens)
    return re.sub(r'("(?:\\.|[^"\\])*")|(?<=\() | (?=[(),])', r"\1", spaced)


def _closing(tokens: Sequence[Token], start: int) -> int:
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at].value in _CLOSERS) - (tokens[at].value in _CLOSERS.values())
        if not depth:
            return at
    return len(tokens)


def _attribute(whole: Token, before: str, after: str) -> list[Token]:
    """Among the words of a type it is like a qualifier, and elsewhere like `[[attribute]]`."""
    follows_a_word = before == "*" or (before.isidentifier() and before not in (*_TAGS, "else"))
    if follows_a_word and (after == "*" or after.isidentifier()):
        return [replace(whole, type="CONST")]
    return [replace(whole, type="ATTRIBUTE_BEGIN"), whole, replace(whole, type="ATTRIBUTE_END")]


def _with_halves(tokens: Sequence[Token]) -> list[Token]:
    """Joins the suffix of `1.5h` to its number."""
    result: list[Token] = []
    for token in tokens:
        if token.value in ("h", "H") and result and result[-1].type.endswith("FLOAT_CONST"):
            result[-1].value += token.value
        else:
            result.append(token)
    return result


def _with_literals_in_brackets(tokens: list[Token]) -> list[Token]:
    """In `(float2)(a, b).x`, OpenCL takes a lane of the vector, and C would take one of `b`."""
    vectors = set()
    for at, token in enumerate(tokens):
        known = named_type(token.value) if token.type == "ID" else None
        if token.value not in vectors and not (isinstance(known, Number) and known.lanes > 1):
            continue
        around = [_text(tokens, at + step) for step in (-1, 1, 2)]
        if around[0] == "typedef":
            vectors.add(around[1])
        elif around == ["(", ")", "("]:
            end = _closing(tokens, at + 2)
            if _text(tokens, end + 1) in (".", "[") and _text(tokens, at - 2) != "sizeof":
                tokens.insert(end, tokens[end])
                tokens.insert(at, tokens[at - 1])
    return tokens


def _undefined_types(tokens: Sequence[Token], known: Collection[str]) -> list[str]:
    """Only a type is followed by another name, or stands between a qualifier and a `*`."""
    found = [
        token.value
        for before, token, after in zip([*tokens[-1:], *tokens], tokens, tokens[1:], strict=False)
        if token.type == "ID"
        and before.value not in _TAGS
        and (after.type in ("ID", "CONST") or (before.type, after.value) == ("CONST", "*"))
    ]
    return [name for name in dict.fromkeys(found) if name not in known]
