"""The OpenCL C of a typed line on one device, for numbers and for vectors."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.editing import block, call, code
from tuner.clc.pragmas import as_text, with_hints_outside
from tuner.clc.printing import printed, printed_with_origins
from tuner.clc.reading import bracket_depths, parse, without_comments
from tuner.clc.tree import Node, called_names, deep_trees, find
from tuner.clc.types import DOUBLE, FLOAT, HALF, LONG, Number, promoted
from tuner.errors import RequestError
from tuner.frontends.lines.arithmetic import any_value, converted
from tuner.frontends.lines.guards import Addressing, Guards
from tuner.frontends.lines.line import FUNCTION
from tuner.frontends.lines.typed_line import POSITIONS, TypedLine
from tuner.hardware.device import Device
from tuner.rewriting.kernel import Kernel, NameSupply, ObstacleError
from tuner.rewriting.normal_form import in_blocks, with_pointer_parameters
from tuner.rewriting.obstacles import require_analysable
from tuner.rewriting.strides import Stride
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


def code_of(typed: TypedLine, addressing: Addressing, device: Any) -> "LineCode":
    """For a header that serves many devices, `device` is a stand-in with only a few facts."""
    if not isinstance(device, Device):
        return _code(typed, addressing, None, bool(device.kind == "cpu"))
    if typed.has_doubles and not device.float64:
        raise RequestError(
            f"{device} has no float64, which the line needs to keep its values. To compute in "
            'float32, pass types={"out": "float32"}, and cast integers as in (float)x.'
            f"\n    {typed.summary}"
        )
    return _code(typed, addressing, device, device.kind == "cpu")


class LineCode:
    """What the templates call `line`. It also has the attributes of its `TypedLine`."""

    @deep_trees()
    def __init__(
        self, typed: TypedLine, addressing: Addressing, device: Device | None, is_cpu: bool
    ) -> None:
        line, source = typed.line, typed.line.given.source
        self._typed, self._device, self.addressing = typed, device, addressing
        self._vectors: dict[tuple[int, str], VectorText | None] = {}
        self.types, self.index = typed.kernel_types, line.given.index
        # To the templates, a table is like a scalar: the same for all elements.
        self.inputs = line.element_inputs
        self.arrays = [name for name in line.arrays if name not in line.tables]
        self.uniforms = _uniforms(typed)
        # How a reduction combines its terms.
        self.combine = "max" if line.given.op in POSITIONS else line.given.op

        *declarations, function = typed.lowering.tree.ext
        body = _with_halves(typed, Guards(typed, addressing).applied(function.body))
        conversion = _conversion(typed)
        generated = origin_mark(GENERATED, 1)
        own = printed_with_origins(c_ast.FileAST(declarations), source)
        called = called_names(block([*declarations, body, conversion]))
        if typed.halves:
            # A stencil converts its cval.
            called.add("cltune_pack_half")
        self.preamble = _helpers(called, addressing.border, is_cpu) + (
            own and f"{own}{generated}\n"
        )
        _, *statements, _ = printed_with_origins(body, source).splitlines(keepends=True)
        self.statements = "".join(statements) + generated
        # What follows the template's kernels.
        self.ending = ""
        if typed.converts_to is not None:
            self.ending = render_own_template(
                "kernels/reduce_result.mako",
                result_type="ushort" if typed.converts_to == HALF else c_number(typed.converts_to),
                conversion=printed(conversion),
                is_a_position=line.given.op in POSITIONS,
                has_pairs=typed.has_pairs,
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._typed, name)

    @deep_trees()
    def for_vectors(self, lanes: int, along: str) -> VectorText | None:
        """None if the line must run lane by lane. The coordinate `along` counts the lanes."""
        if (lanes, along) not in self._vectors:
            try:
                self._vectors[lanes, along] = self._translated(lanes, along)
            except ObstacleError:
                self._vectors[lanes, along] = None
        return self._vectors[lanes, along]

    def _translated(self, lanes: int, along: str) -> VectorText:
        arrays = {tap.name: self.types[tap.array] for tap in self.taps}
        arrays |= {name: self.types[name] for name in self.outputs}
        given = {name: str(Number(dtype)) for name, dtype in arrays.items()}
        given |= {**self.uniforms, **dict.fromkeys(self.index, "int")}
        parameters = ", ".join(f"{c_type} {name}" for name, c_type in given.items())
        seeds: dict[str, Stride] = dict.fromkeys(arrays)
        if along:
            seeds[along] = 1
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
            return Vectoriser(own, seeds, vectors, own.body).statements(own.body)

        body, helpers = with_trusted_functions(self._device, lanes, statements)
        result = VectorText("".join(helpers.values()), as_text([with_hints_outside(block(body))]))
        if max(bracket_depths("".join(result)), default=0) > _MOST_NESTING:
            raise UntranslatableError
        return result


def _uniforms(typed: TypedLine) -> dict[str, str]:
    """The type in C of each argument that is the same for all elements."""
    line = typed.line
    found = {name: c_number(typed.types[name]) for name in (*line.given.scalars, *line.lengths)}
    for name in line.tables:
        found[name] = f"__global const {c_number(typed.kernel_types[name])} *"
        found[f"{name}_cval"] = c_number(promoted(typed.types[name]))
    return found


def _with_halves(typed: TypedLine, body: Node) -> Node:
    """Around the line, floats hide the names that hold the bits of a float16."""
    read = [tap.name for tap in typed.taps if tap.array in typed.halves]
    written = [name for name in typed.outputs if name in typed.halves]
    if not (read or written):
        return body
    before = unpack = pack = after = ""
    for name in dict.fromkeys([*read, *written]):
        before += f"ushort cltune_{name}_bits = {name};"
        unpack += f"float {name} = cltune_unpack_half(cltune_{name}_bits);"
    for name in written:
        pack += f"cltune_{name}_bits = cltune_pack_half({name});"
        after += f"{name} = cltune_{name}_bits;"
    return block(code(f"{before} {{ {unpack} $body; {pack} }} {after}", body=body))


def _conversion(typed: TypedLine) -> Node:
    """From a reduction's `total`, or from its `position`, to the type of its result."""
    result = typed.line.outputs[0]
    value = any_value(c_ast.ID("total"), typed.types[result])
    if typed.line.given.op in POSITIONS:
        value = any_value(c_ast.ID("position"), LONG)
    if typed.converts_to is None:
        return value.node
    if typed.converts_to == HALF:
        is_a_double = value.dtype == DOUBLE
        rounded = (
            call("cltune_odd_float", value.node) if is_a_double else converted(value, FLOAT).node
        )
        return call("cltune_pack_half", rounded)
    return converted(value, typed.converts_to).node


def _helpers(called: set[str], border: str, is_cpu: bool) -> str:
    """Those of the functions that line_helpers.mako has."""
    helpers = [name.split("_") for name in sorted(called) if name.startswith("cltune_")]
    if not helpers:
        return ""
    return render_own_template(
        "kernels/line_helpers.mako", helpers=helpers, border=border, is_cpu=is_cpu
    )


_code = lru_cache(256)(LineCode)
