"""Turns each `u[y, x]` of a line into C that cannot read outside its array.

A guard on each read would be slow. But most subscripts are linear in the coordinates, and then one
test tells that all of them are inside for an element. So the line is written twice:

    if (y >= 1 && y + 1 < u_dim0) { the line with plain reads } else { the line with guards }

At a size where that test holds for every element, only the plain line is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.editing import block, call, cast, expression, joined, number, rewritten
from tuner.clc.polynomial import Polynomial
from tuner.clc.tree import Node, statements_of
from tuner.clc.types import INT, ULONG, Dtype, promoted
from tuner.frontends.lines.bounds import MOST_COEFFICIENT, bounds_of
from tuner.frontends.lines.line import table_dims
from tuner.frontends.lines.typed_line import TypedLine
from tuner.space.c_types import c_number


class Addressing(NamedTuple):
    """What the code of a read takes from the call's size."""

    border: str = "constant"
    # The short last axes, whose lengths are written into the code.
    channels: tuple[tuple[str, int], ...] = ()
    # Whether an array has too many elements for an int.
    is_huge: bool = False
    # Whether the size alone tells that the linear subscripts are inside.
    is_inside: bool = False


class Guards:
    def __init__(self, typed: TypedLine, addressing: Addressing) -> None:
        self._typed, self._addressing = typed, addressing

    def applied(self, body: Node) -> Node:
        """`body` is the lowered line."""
        bounds = bounds_of(self._typed)
        conditions = [*bounds.with_scalars]
        if not self._addressing.is_inside:
            conditions += bounds.of_the_size
        plain = self._with_reads(body, bounds.covered)
        if not conditions:
            return plain
        test = joined("&&", map(self._test, conditions))
        return block([c_ast.If(test, plain, self._with_reads(body, set()))])

    def _test(self, condition: Polynomial) -> Node:
        """That it is not negative, as in `y + 1 <= u_dim0`."""
        less, more = condition.subtracted, condition + condition.subtracted
        return expression(f"{self._sum(less)} <= {self._sum(more)}")

    def _sum(self, side: Polynomial) -> str:
        """In 64 bits, except for a lone coordinate plus a little, which is sure to fit an int."""
        terms = (side - side.constant).terms
        parts = [name if factor == 1 else f"{factor}L * {name}" for (name,), factor in terms]
        if side.constant or not parts:
            parts.append(str(side.constant))
        is_a_coordinate = len(terms) == 1 and side.names <= {*self._typed.line.given.index}
        if len(parts) > 1 and not (is_a_coordinate and side.constant <= MOST_COEFFICIENT):
            parts[0] = f"(long){parts[0]}"
        return " + ".join(parts)

    def _with_reads(self, body: Node, covered: set[Node]) -> Node:
        """`covered` has the reads that need no guard."""

        def changed(node: Node) -> Node:
            if not self._typed.line.is_a_table_read(node):
                return node
            value = self._plain(node) if node.name in covered else self._guarded(node)
            is_a_half = node.name.name in self._typed.halves
            return call("cltune_unpack_half", value) if is_a_half else value

        return rewritten(body, changed)

    def _lengths(self, read: Node) -> list[Node]:
        channels, name = dict(self._addressing.channels), read.name.name
        dims = table_dims(name, self._typed.line.tables[name])
        return [number(channels[dim]) if dim in channels else c_ast.ID(dim) for dim in dims]

    def _subscripts(self, read: Node) -> list[tuple[Node, Dtype]]:
        given = statements_of(read.subscript)
        # Only what is under `sizeof` has not been lowered.
        dtypes = self._typed.lowering.subscript_types.get(read.name, [INT] * len(given))
        return [*zip(given, map(promoted, dtypes), strict=True)]

    def _element(self, read: Node, subscripts: Sequence[Node]) -> Node:
        position = cast("long", subscripts[0]) if self._addressing.is_huge else subscripts[0]
        for subscript, length in zip(subscripts[1:], self._lengths(read)[1:], strict=True):
            position = expression("$row * $length + $at", row=position, length=length, at=subscript)
        return c_ast.ArrayRef(read.name, position)

    def _plain(self, read: Node) -> Node:
        pairs = self._subscripts(read)
        return self._element(read, [x if dtype == INT else cast("int", x) for x, dtype in pairs])

    def _guarded(self, read: Node) -> Node:
        """line_helpers.mako defines the functions that this calls."""
        lengths, subscripts = self._lengths(read), []
        for (node, dtype), length in zip(self._subscripts(read), lengths, strict=True):
            if dtype != INT:
                wide = "ulong" if dtype == ULONG else "long"
                node = call(f"cltune_narrow_{wide}", node, length)
            subscripts.append(node)
        pairs = [*zip(subscripts, lengths, strict=True)]
        if self._addressing.border != "constant":
            return self._element(read, [call("cltune_resolve_int", *pair) for pair in pairs])
        inside = joined("&&", (expression("(uint)$at < (uint)$n", at=x, n=n) for x, n in pairs))
        outside: Node = c_ast.ID(f"{read.name.name}_cval")
        if read.name.name in self._typed.halves:
            outside = call("cltune_pack_half", outside)
        value = c_ast.TernaryOp(inside, self._element(read, subscripts), outside)
        return cast(c_number(self._typed.kernel_types[read.name.name]), value)
