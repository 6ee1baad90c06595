"""The OpenCL C of a typed line on one device, for numbers and for vectors."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.editing import block
from tuner.clc.pragmas import as_text, with_hints_outside
from tuner.clc.printing import printed, printed_with_origins
from tuner.clc.reading import bracket_depths, parse, without_comments
from tuner.clc.tree import Node, called_names, deep_trees, find
from tuner.clc.types import Number
from tuner.errors import RequestError
from tuner.frontends.lines.arithmetic import any_value, converted
from tuner.frontends.lines.line import FUNCTION
from tuner.frontends.lines.typed_line import TypedLine
from tuner.hardware.device import Device
from tuner.rewriting.kernel import Kernel, NameSupply, ObstacleError
from tuner.rewriting.normal_form import in_blocks, with_pointer_parameters
from tuner.rewriting.obstacles import require_analysable
from tuner.rewriting.vector_expressions import UntranslatableError
from tuner.rewriting.vector_values import Lanes, with_trusted_functions
from tuner.rewriting.vectors import Vectoriser
from tuner.space.c_types import c_number
from tuner.space.source import GENERATED, origin_mark, render_own_template

# Clang refuses brackets that are nested over 256 deep.
_MOST_NESTING = 200
# A name, or all of a literal such as `1.f`, whose end is no name.
_TOKEN = re.compile(r"\d[\w.]*|\w+")


class VectorText(NamedTuple):
    helpers: str
    statements: str


def code_of(typed: TypedLine, device: Any) -> "LineCode":
    """For a header that serves many devices, `device` is a stand-in with only a few facts."""
    if not isinstance(device, Device):
        return _code(typed, None, bool(device.kind == "cpu"))
    if typed.has_doubles and not device.float64:
        raise RequestError(
            f"{device} has no float64, which the line needs to keep its values. To compute in "
            'float32, pass types={"out": "float32"}, and cast integers as in (float)x.'
            f"\n    {typed.summary}"
        )
    return _code(typed, device, device.kind == "cpu")


class LineCode:
    """What the templates call `line`. It also has the attributes of its `TypedLine`."""

    @deep_trees()
    def __init__(self, typed: TypedLine, device: Device | None, is_cpu: bool) -> None:
        given = typed.line.given
        self._typed, self._device = typed, device
        self._vectors: dict[int, VectorText | None] = {}
        self.scalars = [*given.scalars]

        *declarations, function = typed.lowering.tree.ext
        result = typed.line.outputs[0]
        total = any_value(c_ast.ID("total"), typed.types[result])
        conversion = converted(total, typed.array_dtype(result)).node
        generated = origin_mark(GENERATED, 1)
        own = printed_with_origins(c_ast.FileAST(declarations), given.source)
        helpers = _helpers([typed.lowering.tree, conversion], is_cpu)
        self.preamble = helpers + (own and f"{own}{generated}\n")
        _, *body, _ = printed_with_origins(function.body, given.source).splitlines(keepends=True)
        self.statements = "".join(body) + generated
        # What follows the template's kernels.
        self.ending = ""
        if typed.converts_to is not None:
            self.ending = render_own_template(
                "kernels/reduce_result.mako",
                result_type=c_number(typed.converts_to),
                conversion=printed(conversion),
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._typed, name)

    @deep_trees()
    def for_vectors(self, lanes: int) -> VectorText | None:
        """None if the line must run lane by lane."""
        if lanes not in self._vectors:
            try:
                self._vectors[lanes] = self._translated(lanes)
            except ObstacleError:
                self._vectors[lanes] = None
        return self._vectors[lanes]

    def _translated(self, lanes: int) -> VectorText:
        arrays = {tap.name: self.types[tap.array] for tap in self.taps}
        arrays |= {name: self.types[name] for name in self.outputs}
        given = {**arrays, **{name: self.types[name] for name in self.scalars}}
        parameters = ", ".join(f"{Number(dtype)} {name}" for name, dtype in given.items())
        text = without_comments(
            f"{self.preamble}void {FUNCTION}({parameters})\n{{\n{self.statements}}}"
        )
        # lines.mako renames what the preamble declares.
        own = {*self.own_names}
        text = _TOKEN.sub(lambda word: f"user_{word[0]}" if word[0] in own else word[0], text)
        # It is read again, so that the vectoriser sees just what the compiler sees.
        *file_scope, function = with_pointer_parameters(parse(text, text)).ext
        names = NameSupply(re.findall(r"\w+", text))
        kernel = in_blocks(Kernel(tuple(file_scope), function, (), {}, names))
        require_analysable(kernel)
        if find(function, c_ast.Return):
            raise UntranslatableError

        def statements(vectors: Lanes) -> list[Node]:
            own = kernel.with_own_names()
            return Vectoriser(own, dict.fromkeys(arrays), vectors, own.body).statements(own.body)

        body, helpers = with_trusted_functions(self._device, lanes, statements)
        result = VectorText("".join(helpers.values()), as_text([with_hints_outside(block(body))]))
        if max(bracket_depths("".join(result)), default=0) > _MOST_NESTING:
            raise UntranslatableError
        return result


def _helpers(trees: list[Node], is_cpu: bool) -> str:
    """The functions of line_helpers.mako that the trees call."""
    called = {name for tree in trees for name in called_names(tree)}
    helpers = [name.split("_") for name in sorted(called) if name.startswith("cltune_")]
    if not helpers:
        return ""
    return render_own_template("kernels/line_helpers.mako", helpers=helpers, is_cpu=is_cpu)


_code = lru_cache(256)(LineCode)
