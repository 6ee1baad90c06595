"""OpenCL C as a list of tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuner.space.c_types import NUMBERS

_COMMENT = re.compile(r"""/\*.*?\*/|//[^\n]*|(?P<literal>"(?:\\.|[^"\\\n])*")""", re.S)
_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\\\n)*)(?P<text>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'"""
    r"|\.?\d(?:[eEpP][+-]|[\w.])*|\w+|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|&&|\|\||\+\+|--|->|\S)"
)
_TYPE = re.compile(
    rf"(?:{'|'.join(NUMBERS)})(?:2|3|4|8|16)?|bool|void|size_t|ptrdiff_t|unsigned|signed"
)
_WHOLE = re.compile(r"(?P<digits>0[xX][\da-fA-F]+|\d+)(?P<suffix>[uU]?[lL]?|[lL][uU])")
ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")
QUALIFIERS = (
    *("const", "volatile", "restrict", "static", "inline", "struct", "union", "enum", "typedef"),
    *(f"{start}{x}" for start in ("", "__") for x in ("private", "constant", "global", "local")),
)
KEYWORDS = (
    *("if", "else", "for", "while", "do", "switch", "case", "default", "break", "continue"),
    *("return", "goto", "sizeof", "true", "false", *QUALIFIERS),
)


class Token(NamedTuple):
    text: str
    # The white space before it.
    space: str = ""


def without_comments(text: str) -> str:
    """Keeps the line numbers."""
    return _COMMENT.sub(lambda found: found["literal"] or "\n" * found[0].count("\n") or " ", text)


def tokenize(text: str) -> list[Token]:
    return [Token(x["text"], x["space"]) for x in _TOKEN.finditer(without_comments(text).rstrip())]


def joined(tokens: Iterable[Token]) -> str:
    return "".join(token.space + token.text for token in tokens)


def is_type(word: str) -> bool:
    return bool(_TYPE.fullmatch(word))


def is_name(word: str) -> bool:
    return word.isidentifier() and word not in KEYWORDS and not is_type(word)


def is_float(word: str) -> bool:
    return bool(re.match(r"\.?\d", word)) and not _WHOLE.fullmatch(word)


def whole_number(word: str) -> tuple[int, str] | None:
    """The value and the suffix of an integer literal."""
    found = _WHOLE.fullmatch(word)
    if not found or re.fullmatch(r"0\d+", found["digits"]):
        return None
    return int(found["digits"], 0), found["suffix"].lower()


def end_of_expression(words: Sequence[str], start: int) -> int:
    """The position of the comma, semicolon or closing bracket that ends it."""
    depth = 0
    for at in range(start, len(words)):
        if not depth and words[at] in (",", ";", *CLOSERS):
            return at
        depth += (words[at] in OPENERS) - (words[at] in CLOSERS)
    return len(words)
