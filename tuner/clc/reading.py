"""From the text of OpenCL C to its tree.

pycparser knows only C. So the lexer presents OpenCL's words as C tokens with the same grammar.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

from pycparser import CParser, c_ast
from pycparser.c_lexer import CLexer, Token
from pycparser.c_parser import ParseError

from tuner.clc.tree import (
    MOST_DEPTH,
    Node,
    SourceError,
    arguments_of,
    deep_trees,
    find,
    line_number,
)
from tuner.clc.types import Number, named_type

# What a source sees while its device is not known.
ANY_DEVICE = ("__OPENCL_VERSION__=120", "__ENDIAN_LITTLE__", "__IMAGE_SUPPORT__", "cl_khr_fp64")
_KERNEL_EXEC = "__kernel __attribute__((work_group_size_hint(n, 1, 1), vec_type_hint(type)))"
_VERSIONS = ("1.0", "1.1", "1.2", "2.0", "3.0")
COMMENT = re.compile(r"""/\*.*?\*/|//[^\n]*|(?P<literal>"(?:\\.|[^"\\\n])*")""", re.S)

_ADDRESS_SPACES = ("global", "local", "constant", "private", "generic")
_QUALIFIERS = (*_ADDRESS_SPACES, "read_only", "write_only", "read_write")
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


def without_comments(text: str) -> str:
    """Keeps the line numbers."""
    return COMMENT.sub(lambda found: found["literal"] or "\n" * found[0].count("\n") or " ", text)


def bracket_depths(words: Iterable[str]) -> Iterator[int]:
    """How many round brackets are open after each word or letter."""
    steps = {"(": 1, ")": -1}
    return accumulate(steps.get(word, 0) for word in words)


def option_macros(options: Sequence[str]) -> dict[str, str]:
    """What the compiler's `-D` options define."""
    words = iter(options)
    stated = (word[2:].strip() or next(words, "") for word in words if word.startswith("-D"))
    return _as_macros([*filter(None, stated)])


def _as_macros(definitions: Sequence[str]) -> dict[str, str]:
    parts = (each.partition("=") for each in definitions)
    return {name: value if sign else "1" for name, sign, value in parts}


def predefined_macros(device_macros: Sequence[str], options: Sequence[str]) -> dict[str, str]:
    """The macros that are defined before a source's first line."""
    macros = _as_macros(device_macros)
    macros.setdefault("__OPENCL_C_VERSION__", "120")
    for version in _VERSIONS:
        number = version.replace(".", "") + "0"
        macros[f"CL_VERSION_{version.replace('.', '_')}"] = number
        if f"-cl-std=CL{version}" in options:
            macros["__OPENCL_C_VERSION__"] = number
    macros |= dict.fromkeys(("kernel_exec(n, type)", "__kernel_exec(n, type)"), _KERNEL_EXEC)
    if "-cl-fast-relaxed-math" in options:
        macros["__FAST_RELAXED_MATH__"] = "1"
    return macros | option_macros(options)


def read(
    source: str, options: Sequence[str] = (), device_macros: Sequence[str] = ANY_DEVICE
) -> Node:
    """Preprocesses and parses. `source` has its includes written out, as `Source.render` does."""
    code = without_comments(source)
    macros = predefined_macros(device_macros, options)
    words = {*re.findall(r"\w+|[#\\]", code)}
    if words & {"#", "\\", "__LINE__", *(name.partition("(")[0] for name in macros)}:
        # Loading pcpp takes longer than a lookup, so it waits until a source needs it.
        from tuner.clc.preprocessing import Preprocessor

        preprocessor = Preprocessor(source, macros, {})
        code = preprocessor.run()
        if preprocessor.refusals:
            raise preprocessor.refusals[0]
    return parse(code, source)


@deep_trees()
def parse(code: str, source: str, guesses_types: bool = False) -> Node:
    """Parses preprocessed `code`, which has the line numbers of `source`.

    With `guesses_types`, an undefined name may be a type.
    """
    parser = CParser(lexer=_Lexer, dialect="c23")
    lexer = cast(_Lexer, parser.clex)
    try:
        lexer.prepare(code, guesses_types)
        tree = c_ast.FileAST(parser.parse(code).ext[len(lexer.type_names) :])
    except (ParseError, RecursionError) as error:
        found = re.fullmatch(r"(?::(\d+)(?::\d+)?)?: (.*)", str(error), re.S)
        line = int(found[1]) if found and found[1] else lexer.last_line
        cause = _plainer(found[2]) if found else "This is nested too deeply. Use variables."
        raise SourceError(cause, source, line) from None
    _check_depth(tree, source)
    return tree


def attribute(declaration: Node, name: str) -> list[Node]:
    """The arguments of a declaration's attribute, which the tree has as text. [] if it has none."""
    words = [*declaration.quals, *(each.name for each in find(declaration, c_ast.Attribute))]
    _, found, rest = " ".join(words).partition(name)
    rest = rest.lstrip("_ ")
    end = next((at for at, depth in enumerate(bracket_depths(rest)) if not depth), 0)
    if not (found and end):
        return []
    code = f"int value = f{rest[: end + 1]};"
    return arguments_of(parse(code, code).ext[0].init)


def _plainer(message: str) -> str:
    if message.startswith("Illegal character "):
        return f"It has {message.split(' ', 2)[2]}, which is not OpenCL C. Type it again."
    if message.startswith("before: "):
        return f"Syntax error before {message.removeprefix('before: ')!r}."
    return message if message.endswith(".") else f"Syntax error: {message[0].lower()}{message[1:]}."


def _check_depth(tree: Node, source: str) -> None:
    level = [tree]
    for _ in range(MOST_DEPTH):
        if not (level := [child for node in level for child in node]):
            return
    cause = f"An expression is over {MOST_DEPTH:,} operations deep. Split it with variables."
    raise SourceError(cause, source, line_number(level[0]))


# The lexer


class _Lexer(CLexer):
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
                # A word such as `volatile` may stand before the bracket.
                bracket = at + 1 if _text(tokens, at + 1) == "(" else at + 2
                end = _closing(tokens, bracket) + 1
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
    """The place of the `)` that closes the `(` at `start`."""
    depths = bracket_depths(tokens[at].value for at in range(start, len(tokens)))
    return next((at for at, depth in enumerate(depths, start) if not depth), len(tokens))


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
