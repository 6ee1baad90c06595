"""Reads a whole source for the rewriter, and prints it again with the variants of its kernels."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.pragmas import as_text, is_comment, with_comments
from tuner.clc.printing import printed
from tuner.clc.reading import read, without_comments
from tuner.clc.tree import (
    Node,
    SourceError,
    called_name,
    called_names,
    find,
    parameters_of,
    size_of,
)
from tuner.rewriting.kernel import Kernel, NameSupply, ObstacleError
from tuner.rewriting.normal_form import in_normal_form, with_float_literals, with_pointer_parameters
from tuner.rewriting.rewrites import Rewrites
from tuner.rewriting.variant import OriginalLaunch
from tuner.space.source import render_own_template

# A larger kernel would take seconds to rewrite for each config.
_MOST_KERNEL_NODES = 10_000

Buffers = tuple[frozenset[str], ...]


class Variant(NamedTuple):
    function: Node
    # The code of each function that the rewrites made for it.
    helpers: Mapping[str, str]
    rewrites: Rewrites
    launch: OriginalLaunch


def _function_name(item: Node) -> str | None:
    """Of a definition or a prototype."""
    declaration = item.decl if isinstance(item, c_ast.FuncDef) else item
    is_function = isinstance(getattr(declaration, "type", None), c_ast.FuncDecl)
    return str(declaration.name) if is_function else None


def _used(items: Sequence[Node], names: set[str]) -> list[Node]:
    """Without the functions that these never call, which would only take time to compile."""
    waiting = [*names]
    while waiting:
        name = waiting.pop()
        functions = (item for item in items if _function_name(item) == name)
        called = {callee for each in functions for callee in called_names(each)}
        waiting += called - names
        names = names | called
    return [item for item in items if _function_name(item) in (None, *names)]


class SourceFile:
    """What the launched `kernels` use of a source, with its comments."""

    def __init__(
        self,
        source: str,
        options: tuple[str, ...],
        macros: tuple[str, ...],
        kernels: tuple[str, ...],
    ) -> None:
        if asked := re.search(r"\b__has_\w+", without_comments(source)):
            raise ObstacleError(f"its source uses {asked[0]}, which only the compiler can answer")
        try:
            tree = read(source, options, macros)
        except SourceError as error:
            raise ObstacleError(f"cltune cannot read it. {error.place}: {error.cause}") from None
        if "-cl-single-precision-constant" in options or "cl_khr_fp64" not in macros:
            tree = with_float_literals(tree)
        tree = with_pointer_parameters(tree)
        used = _used(tree.ext, {*kernels})
        self._items = with_comments(tree.ext, {*used}, source)
        self._words = {*re.findall(r"\w+", printed(c_ast.FileAST(used)))}
        self._kernels: dict[tuple[str, Buffers], Kernel] = {}

    def kernel(self, name: str, buffers: Buffers) -> Kernel:
        """In normal form. `buffers` has the buffers that each argument may be."""
        if (name, buffers) not in self._kernels:
            self._kernels[name, buffers] = in_normal_form(self._as_written(name, buffers))
        return self._kernels[name, buffers]

    def function(self, name: str) -> Node:
        functions = [x for x in self._items if isinstance(x, c_ast.FuncDef) and x.decl.name == name]
        if len(functions) != 1:
            raise ObstacleError(f"the source has no kernel {name}")
        return functions[0]

    def _as_written(self, name: str, buffers: Buffers) -> Kernel:
        function = self.function(name)
        if size_of(function) > _MOST_KERNEL_NODES:
            raise ObstacleError(f"it has over {_MOST_KERNEL_NODES:,} operations and names")
        parameters = parameters_of(function)
        if len(parameters) != len(buffers):
            raise ObstacleError("it gets another number of arguments than it takes", function.decl)
        for call in find(c_ast.FileAST(self._items), c_ast.FuncCall):
            if called_name(call) == name:
                raise ObstacleError("another kernel calls it", call)
        others = tuple(x for x in self._items if _function_name(x) != name)
        kernel = Kernel(others, function, (), {}, NameSupply(self._words))
        # An argument that is no buffer, such as local memory, is a memory of its own.
        memory = {
            each.name: given or frozenset([f"argument {each.name}"])
            for each, given in zip(parameters, buffers, strict=True)
            if kernel.is_address(each)
        }
        return Kernel(others, function, (), memory, kernel.names)

    def text(self, variants: Mapping[str, Variant]) -> str:
        """`variants` has the rewritten kernels by name. They come last, after all that they use."""
        kept, rewritten, helpers = [], [], dict[str, str]()
        comments: list[Node] = []
        for item in self._items:
            if is_comment(item):
                comments.append(item)
                continue
            variant = variants.get(_function_name(item) or "")
            if variant is None:
                kept.append(as_text([*comments, item]))
            # The prototype of a variant is left out, because it may no longer fit.
            elif isinstance(item, c_ast.FuncDef):
                rewritten.append(as_text([*comments, variant.function]))
                helpers.update(variant.helpers)
            comments = []
        if helpers or "CONVERT" in "".join(rewritten):
            kept.append(render_own_template("rewriting/helpers.mako", functions=helpers.values()))
        return "".join([*kept, *rewritten])


read_source_file = lru_cache(64)(SourceFile)
