"""Expands macros and takes the active branch of each `#if`, with pcpp."""

import re
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import pcpp
import pcpp.parser

from tuner.clc import built_ins
from tuner.clc.tree import SourceError
from tuner.clc.types import BOOL, DOUBLE

# Macros that use each other can double their length at each level.
_MOST_TOKENS, _MOST_TOKENS_FOR_A_CHARACTER = 200_000, 10


@cache
def _lexer() -> Any:
    """pcpp's own lexer splits `^=`, `...` and `0.5f`, whose `f` a macro could replace."""

    def number(token: Any) -> Any:
        return token

    vars(number)["regex"] = r"\.?\d(?:[eEpP][+-]|[\w.])*"
    rules = {**vars(pcpp.parser), "t_CPP_INTEGER": number, "t_CPP_XOREQUAL": r"\^="}
    rules["t_CPP_DOT"] = r"\.\.\.|\."
    lex = pcpp.parser.lex
    return lex.lex(module=SimpleNamespace(**rules), errorlog=lex.NullLogger())


class Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    """`source` has its includes written out. `macros` are defined before its first line.

    A name in `tunable` counts as defined and has that value in an `#if`, but stays a name in code.
    """

    def __init__(self, source: str, macros: Mapping[str, str], tunable: Mapping[str, int]) -> None:
        super().__init__(_lexer().clone())
        self._text, self._tunable = source, tunable
        self._has_doubles = "cl_khr_fp64" in macros
        self._tokens_left = _MOST_TOKENS + _MOST_TOKENS_FOR_A_CHARACTER * len(source)
        # Each directive as its name and the rest of its line, also those in inactive branches.
        self.directives: list[tuple[str, str]] = []
        # The `#error` directives that were reached.
        self.refusals: list[SourceError] = []
        for name, value in {**macros, **{name: name for name in tunable}}.items():
            self.define(f"{name} {value}")

    def run(self) -> str:
        """Returns the code. Each token stays on its line, so that errors can point to it."""
        lines: list[list[str]] = [[] for _ in self._text.split("\n")]
        # pcpp would count these characters as line ends.
        self.parse(re.sub("[\r\v\f\x1c-\x1e\x85\u2028\u2029]", " ", self._text))
        number = 1
        try:
            while token := self.token():
                if token.value.strip():
                    number = max(number, token.lineno)
                    lines[number - 1].append(token.value)
        except (IndexError, AttributeError):
            self.on_error("", self.lastdirective.lineno, "This directive is not complete")
        except RecursionError:
            self.on_error("", number, "The macros are nested too deeply")
        return "\n".join(map(" ".join, lines))

    def expand_macros(self, tokens: list[Any], expanding_from: Any = ()) -> Any:
        self._tokens_left -= len(tokens)
        if self._tokens_left < 0:
            self.on_error("", self.linemacro, "The macros expand to too much code")
        return super().expand_macros(tokens, [*expanding_from])

    def on_error(self, file: str, line: int, msg: str) -> NoReturn:
        # pcpp adds the internals of its evaluator.
        cause = re.sub(r" due to .*", "", msg.strip(), flags=re.S)
        line = line or getattr(self.lastdirective, "lineno", 1)
        raise SourceError(f"{cause}.", self._text, line)

    def on_file_open(self, is_system_include: bool, includepath: str) -> NoReturn:
        """An include that is left names a file that was not found."""
        raise FileNotFoundError(includepath)

    def on_unknown_macro_in_defined_expr(self, tok: Any) -> bool:
        """OpenCL's constants are macros. They stay unexpanded, so the tree has their names."""
        known = built_ins.constant(tok.value)
        return bool(known and known[0] != BOOL) and (known != (DOUBLE, None) or self._has_doubles)

    def on_unknown_macro_in_expr(self, ident: str) -> int:
        known = built_ins.constant(ident)
        return (known[1] or 0) if known else self._tunable.get(ident, 0)

    def on_directive_handle(self, directive: Any, toks: list[Any], *context: Any) -> bool:
        self.lastdirective = directive
        self.directives.append((directive.value, "".join(token.value for token in toks)))
        return True

    def on_directive_unknown(self, directive: Any, toks: list[Any], *context: Any) -> bool | None:
        """Returns None to keep the directive, and True to drop it."""
        if directive.value == "pragma":
            # In `#pragma OPENCL EXTENSION cl_khr_fp64`, the name is a macro too, but must stay.
            words = toks if toks[0].value == "OPENCL" else self.expand_macros([*toks])
            directive.value = "pragma " + "".join(word.value for word in words).replace("\n", " ")
            for token in toks:
                token.value = ""
            return None
        if directive.value == "error":
            cause = "The source stops with #error. Define the macros that it needs."
            self.refusals.append(SourceError(cause, self._text, directive.lineno))
        elif directive.value not in ("warning", "line") and not directive.value.isdigit():
            self.on_error("", directive.lineno, f"#{directive.value} is no directive")
        return True
