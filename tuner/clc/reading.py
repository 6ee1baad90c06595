"""From the text of OpenCL C to its tree."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import cast

from pycparser import CParser, c_ast
from pycparser.c_parser import ParseError

from tuner.clc.lexer import Lexer
from tuner.clc.tree import (
    MOST_DEPTH,
    Node,
    SourceError,
    arguments_of,
    deep_trees,
    find,
    line_number,
)

# What a source sees while its device is not known.
ANY_DEVICE = ("__OPENCL_VERSION__=120", "__ENDIAN_LITTLE__", "__IMAGE_SUPPORT__", "cl_khr_fp64")
_KERNEL_EXEC = "__kernel __attribute__((work_group_size_hint(n, 1, 1), vec_type_hint(type)))"
_VERSIONS = ("1.0", "1.1", "1.2", "2.0", "3.0")
COMMENT = re.compile(r"""/\*.*?\*/|//[^\n]*|(?P<literal>"(?:\\.|[^"\\\n])*")""", re.S)


def without_comments(text: str) -> str:
    """Keeps the line numbers."""
    return COMMENT.sub(lambda found: found["literal"] or "\n" * found[0].count("\n") or " ", text)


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
    parser = CParser(lexer=Lexer, dialect="c23")
    lexer = cast(Lexer, parser.clex)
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
    depths = accumulate((letter == "(") - (letter == ")") for letter in rest.lstrip("_ "))
    end = next((at for at, depth in enumerate(depths) if not depth), 0)
    if not (found and end):
        return []
    code = f"int value = f{rest.lstrip('_ ')[: end + 1]};"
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
