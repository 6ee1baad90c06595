"""What `init` learns from a file of OpenCL C: its kernels, and the macros that it leaves open."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.inference import TreeTypes
from tuner.clc.preprocessing import Preprocessor
from tuner.clc.reading import attribute, parse, predefined_macros
from tuner.clc.tree import Node, SourceError, find, kernels_of
from tuner.clc.types import Opaque, named_type

# Names that a compiler may define.
_RESERVED = re.compile(r"__\w+|(cl|CL|ATOMIC|FP_FAST)_\w+|defined")
# The step from the number in a comparison to a value for which it has the other result.
_OTHER_SIDE = {">": 1, "<=": 1, "<": -1, ">=": -1}


@dataclass
class Macro:
    """A name that the source uses and does not define, or defines only under `#ifndef`."""

    default: int | None = None
    is_a_type: bool = False
    # False if only the preprocessor's conditions use it.
    is_in_code: bool = False
    # False if only `#ifdef` and the like ask for it, so that any value turns it on.
    has_value: bool = False
    # The numbers that `#if` compares it with, and those beside them.
    compared_with: tuple[int, ...] = ()

    @property
    def switch_values(self) -> list[int]:
        """The values to try if only `#if` uses it. The first is the baseline's."""
        values = self.compared_with if max(self.compared_with, default=0) > 1 else (0, 1)
        # One value alone would leave the other branch untried.
        return default_first(self.default, sorted(values) if len({*values}) > 1 else [values[0], 0])

    @property
    def first_value(self) -> int:
        return (self.default or 1) if self.is_in_code else self.switch_values[0]


def default_first(default: int | None, values: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(values if default is None else [default, *values]))


class KernelFile:
    """The tree has the branches that the baseline takes. An open macro stays a name in it."""

    def __init__(self, source: str, options: Sequence[str], device_macros: Sequence[str]) -> None:
        self._source, self._predefined = source, predefined_macros(device_macros, options)
        self.words = {*re.findall(r"\w+", source)}
        first = Preprocessor(source, self._predefined, {})
        first.run()
        self.macros = self._in_directives(first.directives)
        self._read(self._first_values())
        # Other branches may use other macros.
        for name, macro in [*self.macros.items()]:
            for value in macro.switch_values[1:] if name in self._first_values() else ():
                with suppress(SourceError):
                    self._read({**self._first_values(), name: value})
        self.tree, self.types, refusals = self._read(self._first_values())
        if refusals:
            raise refusals[0]

    def _first_values(self) -> dict[str, int]:
        return {name: macro.first_value for name, macro in self.macros.items() if macro.has_value}

    def _is_open(self, name: str) -> bool:
        is_known = name in self._predefined or built_ins.constant(name) or named_type(name)
        return name.isidentifier() and not (is_known or _RESERVED.fullmatch(name))

    def _in_directives(self, directives: Sequence[tuple[str, str]]) -> dict[str, Macro]:
        found: dict[str, Macro] = {}
        defaults = dict(_defaults(directives))
        defined = {re.split(r"\W", rest)[0] for kind, rest in directives if kind == "define"}
        for kind, rest in directives:
            valued = re.sub(r"\bdefined\W*\w+", "", rest) if kind in ("if", "elif") else ""
            for name in re.findall(r"\w+", rest) if kind.startswith(("if", "elif")) else ():
                if self._is_open(name) and (name in defaults or name not in defined):
                    macro = found.setdefault(name, Macro(defaults.get(name)))
                    macro.has_value |= name in defaults or name in re.findall(r"\w+", valued)
                    for op, number in re.findall(rf"\b{name}\s*([=!<>]=?)\s*(\d+)\b", valued):
                        macro.compared_with += (int(number), int(number) + _OTHER_SIDE.get(op, 0))
        return found

    def _read(self, values: Mapping[str, int]) -> tuple[Node, TreeTypes, list[SourceError]]:
        """Parses the source with these values, and notes the names that nothing declares."""
        preprocessor = Preprocessor(self._source, self._predefined, values)
        tree = parse(preprocessor.run(), self._source, guesses_types=True)
        types = TreeTypes(tree)
        used = [(x.name, False) for x in types.undeclared if isinstance(x, c_ast.ID)]
        for node in types.undeclared:
            if isinstance(node, c_ast.IdentifierType) and isinstance(types.of(node), Opaque):
                used.append((node.names[-1], True))
        for kernel in kernels_of(tree).values():
            sides = required_group(tree, kernel)
            used += [(name.name, False) for side in sides for name in find(side, c_ast.ID)]
        for pragma in find(tree, c_ast.Pragma):
            if str(pragma.string).startswith("unroll"):
                used += [(name, False) for name in re.findall(r"\w+", pragma.string)[1:]]
        for name, is_a_type in used:
            if name not in self.words:
                # It was pasted together, as in `float ## VEC`.
                ends = (name[at:] for at in range(len(name)) if name[at:] in self.words)
                name, is_a_type = next(ends, ""), False
            if self._is_open(name):
                macro = self.macros.setdefault(name, Macro())
                macro.is_in_code = macro.has_value = True
                macro.is_a_type |= is_a_type
        return tree, types, preprocessor.refusals


def required_group(tree: Node, kernel: Node) -> list[Node]:
    """The arguments of its `reqd_work_group_size`, which its prototype may have too."""
    prototypes = [x for x in tree.ext if getattr(x, "name", "") == kernel.decl.name]
    found = (attribute(each, "reqd_work_group_size") for each in [kernel.decl, *prototypes])
    return next(filter(None, found), [])


def _defaults(directives: Sequence[tuple[str, str]]) -> Iterator[tuple[str, int]]:
    """The numbers that the source defines unless somebody else has."""
    for (kind, name), (next_kind, definition) in pairwise(directives):
        found = re.fullmatch(rf"{re.escape(name)}\s+(\d+)", definition)
        if (kind, next_kind) == ("ifndef", "define") and found:
            yield name, int(found[1])
