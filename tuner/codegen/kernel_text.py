"""Reads the kernels, structs and undefined macros of OpenCL C, from its text alone.

A compiler cannot help: the source does not compile until those macros have values.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.space.c_types import built_in
from tuner.space.expression import MAX_CHARACTERS

_COMMENT_OR_STRING = re.compile(
    r"/\*.*?\*/|//[^\n]*|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'", re.S
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(.*)$", re.M)
_DEFINITION = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?(.*)")
_TOKEN = re.compile(r"\.?\d(?:[eEpP][+-]|[\w.])*|\w+|->|\S")
_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(")
_STRUCT = re.compile(r"\b(typedef\s+)?struct\s*(\w*)\s*\{([^{}]*)\}\s*(\w*)")
_QUALIFIER = re.compile(
    r"(?:__)?(global|local|constant|private|generic|read_only|write_only|read_write|const|volatile"
    r"|restrict|static|inline|extern|signed|struct|union|enum|typedef|kernel)(?:__)?"
)
_STATEMENTS = {
    *("return", "else", "case", "goto", "do", "sizeof", "if", "for", "while", "switch"),
    *("break", "continue", "default", "defined", "asm"),
}
_OTHER_TYPES = re.compile(r"void|bool|unsigned|\w+_t|atomic_\w+|cl_mem_fence_flags")
_PREDEFINED = re.compile(
    r"__\w+|(CLK?|cl|FLT|DBL|HALF|M|FP|ATOMIC|memory_order|memory_scope)_\w+|CHAR_BIT"
    r"|(U?CHAR|SCHAR|U?SHRT|U?INT|U?LONG)_M(AX|IN)|MAXFLOAT|HUGE_VALF?|INFINITY|NAN|NULL|true|false"
)
_MOST_ALIASES = 8
_ALIASES = {
    "size_t": "ulong",
    "bool": "uchar",
    "atomic_int": "int",
    "atomic_uint": "uint",
}


class Declaration(NamedTuple):
    """A kernel's parameter or a struct's field."""

    name: str
    # After typedefs and macros. It may be a struct's name, or one that the source does not define.
    c_type: str
    qualifiers: frozenset[str]
    is_pointer: bool
    # Such as "[3]".
    lengths: str


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: list[Declaration]
    body: str
    # The arguments of its `reqd_work_group_size`.
    required_group: list[str]


@dataclass
class Macro:
    """A name that the source uses and does not define, or defines only under `#ifndef`."""

    default: str = ""
    is_a_type: bool = False
    # False if only the preprocessor's conditions use it.
    is_in_code: bool = False
    # False if only `#ifdef` and the like ask for it, so that any value turns it on.
    has_value: bool = False
    # The numbers that `#if` compares it with.
    compared_with: tuple[int, ...] = ()


class KernelText:
    def __init__(self, source: str) -> None:
        text = _COMMENT_OR_STRING.sub(" ", source.replace("\\\n", " "))
        self.words = set(re.findall(r"\w+", text))
        self._directives: list[tuple[str, str]] = _DIRECTIVE.findall(text)
        self._with_attributes = _DIRECTIVE.sub("", text)
        self._code = _without_attributes(self._with_attributes)
        self._aliases = {
            found[2]: found[1]
            for found in reversed([*re.finditer(r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;", self._code)])
        }
        self._definitions = [
            found
            for kind, rest in self._directives
            if kind == "define" and (found := _DEFINITION.match(rest))
        ]
        # Of several definitions under `#if`, the first counts.
        self._aliases |= {x[1]: x[3].strip() for x in reversed(self._definitions) if x[2] is None}
        self.structs = {
            (found[4] if found[1] else found[2]): self._declarations(found[3].split(";"))
            for found in _STRUCT.finditer(self._code)
        }
        self._aliases |= {
            x[2]: x[4] for x in _STRUCT.finditer(self._code) if x[1] and x[2] not in ("", x[4])
        }

    def kernels(self) -> dict[str, Kernel]:
        found: dict[str, Kernel] = {}
        for start in _KERNEL.finditer(self._code):
            end = closing(self._code, start.end() - 1)
            if not (rest := self._code[end + 1 :].lstrip()).startswith(";"):
                parameters = self._declarations(_split(self._code[start.end() : end]))
                body = rest[: closing(rest, 0)]
                found.setdefault(
                    start[1], Kernel(start[1], parameters, body, self._group(start[1]))
                )
        return found

    def _group(self, kernel: str) -> list[str]:
        text = self._with_attributes
        header = re.search(rf"reqd_work_group_size\s*(\()[^{{;]*?\b{kernel}\s*\(", text)
        return _split(text[header.end(1) : closing(text, header.start(1))]) if header else []

    def _declarations(self, texts: Sequence[str]) -> list[Declaration]:
        """Of two with one name, as in the branches of an `#if`, the first counts."""
        found: dict[str, Declaration] = {}
        for text in texts:
            stem: list[str] = []
            for part in _split(text):
                *words, name = re.findall(r"\w+", re.sub(r"\[.*\]", "", part)) or [""]
                if stem := words or stem:
                    lengths = "".join(
                        f"[{self._resolved([n])[0]}]" for n in re.findall(r"\[\s*(\w+)\s*\]", part)
                    )
                    found.setdefault(name, self._declaration(name, stem, "*" in part, lengths))
        return [*found.values()]

    def _declaration(
        self, name: str, words: list[str], is_pointer: bool, lengths: str
    ) -> Declaration:
        words = self._resolved(words)
        qualifiers = frozenset(found[1] for word in words if (found := _QUALIFIER.fullmatch(word)))
        rest = [word for word in words if not _QUALIFIER.fullmatch(word)] or ["int"]
        # In `unsigned long int`, the word in the middle decides.
        plain = [word for word in rest if word != "unsigned"] or ["int"]
        known = next((word for word in plain if built_in(word)), plain[-1])
        c_type = "u" * ("unsigned" in rest) + known
        return Declaration(name, _ALIASES.get(c_type, c_type), qualifiers, is_pointer, lengths)

    def _resolved(self, words: Sequence[str], seen: frozenset[str] = frozenset()) -> list[str]:
        return [
            each
            for word in words
            for each in (
                self._resolved(re.findall(r"\w+", self._aliases[word]), seen | {word})
                if word in self._aliases and word not in seen and len(seen) < _MOST_ALIASES
                else [word]
            )
        ]

    def value_of(self, text: str) -> str:
        """Writes out the macros that the source itself defines."""
        open_to_tuning = dict(self._defaults())

        def written_out(word: re.Match[str]) -> str:
            is_fixed = word[0] in self._aliases and word[0] not in open_to_tuning
            return f"({self._aliases[word[0]]})" if is_fixed else word[0]

        for _ in range(_MOST_ALIASES):
            text = re.sub(r"\w+", written_out, text[:MAX_CHARACTERS])
        return re.sub(r"\((\w+)\)", r"\1", text)

    def macros(self) -> dict[str, Macro]:
        """In the order of their first use."""
        bodies = [f"; {_without_attributes(x[3])} ;" for x in self._definitions]
        pragmas = [
            rest.replace("unroll", ";", 1)
            for kind, rest in self._directives
            if kind == "pragma" and rest.split()[:1] == ["unroll"]
        ]
        groups = [
            f"; {size} ;" for kernel in self.kernels().values() for size in kernel.required_group
        ]
        tokens = _TOKEN.findall(" ".join([self._code, *bodies, *pragmas, *groups]))
        types = {*_type_names(tokens), *self.structs}
        own = {word for x in self._definitions for word in (x[1], *re.findall(r"\w+", x[2] or ""))}
        own |= {*_declared(tokens, types | self._aliases.keys()), *self.structs}
        enums = re.findall(r"\benum\b[^{;]*\{([^}]*)\}", self._code)
        own |= {word for body in enums for word in re.findall(r"(?:^|,)\s*(\w+)", body)}
        found = {
            token: Macro(is_a_type=token in types, is_in_code=True, has_value=True)
            for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False)
            if before not in (".", "->", "goto") and after != "(" and _may_be_a_macro(token)
        }
        for kind, rest in self._directives:
            for word in re.findall(r"\w+", rest) if kind.startswith(("if", "elif")) else ():
                if _may_be_a_macro(word):
                    macro = found.setdefault(word, Macro())
                    valued = re.sub(r"\bdefined\W*\w+", "", rest) if kind in ("if", "elif") else ""
                    macro.has_value |= word in re.findall(r"\w+", valued)
                    numbers = re.findall(rf"\b{word}\s*[=!<>]=?\s*(\d+)\b", valued)
                    macro.compared_with += tuple(map(int, numbers))
        for name, default in self._defaults():
            found.setdefault(name, Macro()).default = default
        return {name: macro for name, macro in found.items() if macro.default or name not in own}

    def _defaults(self) -> Iterator[tuple[str, str]]:
        """The numbers that the source defines unless somebody else has."""
        for (kind, rest), (next_kind, text) in zip(
            self._directives, self._directives[1:], strict=False
        ):
            if (kind, next_kind) == ("ifndef", "define") and re.fullmatch(
                rf"\s*{re.escape(rest.strip())}\s+\d+\s*", text
            ):
                yield rest.strip(), text.split()[1]


def _is_a_type(word: str) -> bool:
    return bool(built_in(word) or _OTHER_TYPES.fullmatch(word) or _QUALIFIER.fullmatch(word))


def _is_a_name(token: str) -> bool:
    return token.isidentifier() and token not in _STATEMENTS


def _may_be_a_macro(token: str) -> bool:
    return (
        _is_a_name(token)
        and token.isascii()
        and not (_is_a_type(token) or _PREDEFINED.fullmatch(token))
    )


def _type_names(tokens: Sequence[str]) -> Iterator[str]:
    """Only a type is followed by another name, or stands between a qualifier and a `*`."""
    for before, token, after in zip(["", *tokens], tokens, tokens[1:], strict=False):
        if _is_a_name(token) and (
            _is_a_name(after) or (after == "*" and _QUALIFIER.fullmatch(before))
        ):
            yield token


def _declared(tokens: Sequence[str], types: set[str]) -> Iterator[str]:
    """Yields each name that follows a type, or a comma in a list of declarations."""
    depth, listing_at = 0, None
    for at, token in enumerate(tokens[:-1]):
        depth += (token in "([{") - (token in ")]}")
        if token == ";" or (listing_at is not None and depth < listing_at):
            listing_at = None
        if not (at and _is_a_name(token) and tokens[at + 1] in "=,;[(){:"):
            continue
        before = next((x for x in reversed(tokens[max(at - 4, 0) : at]) if x != "*"), "")
        follows_a_type = _is_a_name(tokens[at - 1]) or before in types or _is_a_type(before)
        is_a_label = tokens[at + 1] == ":" and before in ";{}"
        if follows_a_type or is_a_label or before == "}" or (before == "," and listing_at == depth):
            listing_at = depth
            yield token


def closing(text: str, start: int) -> int:
    """The place of the bracket that closes the one at `start`."""
    depth = 0
    for found in re.compile(r"[({\[\]})]").finditer(text, start):
        depth += 1 if found[0] in "([{" else -1
        if not depth:
            return found.start()
    return len(text)


def _split(text: str) -> list[str]:
    """Splits at the commas that are in no brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "([") - (letter in ")]")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts]


def _without_attributes(code: str) -> str:
    while found := re.search(r"\b__attribute(?:__)?\s*\(", code):
        code = f"{code[: found.start()]} {code[closing(code, found.end() - 1) + 1 :]}"
    return code
