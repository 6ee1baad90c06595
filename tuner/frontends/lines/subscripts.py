"""Turns each `u[y, x]` of a line into C that cannot read outside its array.

A guard on each read would be slow. But most subscripts are linear in the coordinates, and then one
test tells that all of them are inside for an element. So the line is written twice:

    if (y >= 1 && y + 1 < u_dim0) { the line with plain reads } else { the line with guards }

At a size where that test holds for every element, only the plain line is left.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.editing import block, call, cast, expression, joined, number, rewritten
from tuner.clc.inference import TreeTypes
from tuner.clc.polynomial import Polynomial
from tuner.clc.tree import (
    Node,
    changed_by,
    counter_of,
    find,
    is_binary,
    is_unary,
    statements_of,
    target_of,
    walk,
)
from tuner.clc.types import INT, ULONG, Dtype, limits, promoted
from tuner.frontends.lines.line import Line, index_dims, table_dims, table_reads
from tuner.frontends.lines.lowering import given_types
from tuner.frontends.lines.typed_line import TypedLine
from tuner.space.c_types import c_number

# With coefficients up to this, no test overflows 64 bits.
_MOST_COEFFICIENT = 2**20


class Span(NamedTuple):
    """The least and the largest value of an integer, in the names that a line is given."""

    low: Polynomial
    high: Polynomial
    # It holds only where none of these is negative.
    conditions: tuple[Polynomial, ...] = ()


class Spans:
    """`dtypes` has the types of the line's arrays and numbers."""

    def __init__(self, line: Line, dtypes: Mapping[str, Dtype]) -> None:
        self._line, self._types = line, TreeTypes(line.tree, given_types(line, dtypes))
        self._function = line.tree.ext[-1]
        self._loops = {counter_of(loop): loop for loop in find(self._function, c_ast.For)}
        # A `case` can jump past a declaration, or into a loop.
        self._has_jumps = bool(find(self._function, c_ast.Switch))
        self._of_variable: dict[Node, Span | None] = {}

    def of(self, node: Node) -> Span | None:
        """None unless it is an int that is linear in coordinates, lengths, scalars and counters."""
        dtype = self._types.dtype(node)
        if dtype is None or promoted(dtype) != INT:
            return None
        span = self._computed(node)
        if span is None:
            return None
        terms = (*span.low.terms, *span.high.terms)
        return span if all(abs(c) <= _MOST_COEFFICIENT for names, c in terms if names) else None

    def _computed(self, node: Node) -> Span | None:
        if (value := self._types.value(node)) is not None:
            return _exactly(value)
        if isinstance(node, c_ast.ID) and node in self._types.declaration:
            return self._variable(self._types.declaration[node])
        if isinstance(node, c_ast.ID):
            return None if node.name in self._line.arrays else _exactly(node.name)
        if is_unary(node, "-"):
            return _times(self.of(node.expr), -1)
        if is_binary(node, "*"):
            for part, other in ((node.left, node.right), (node.right, node.left)):
                if (factor := self._types.value(other)) is not None:
                    return _times(self.of(part), factor)
        if is_binary(node, "+", "-"):
            left, right = self.of(node.left), _times(self.of(node.right), int(f"{node.op}1"))
            if left and right:
                conditions = left.conditions + right.conditions
                return Span(left.low + right.low, left.high + right.high, conditions)
        return None

    def _variable(self, declaration: Node) -> Span | None:
        if declaration not in self._of_variable:
            # A declaration that refers to itself ends here.
            self._of_variable[declaration] = None
            self._of_variable[declaration] = self._declared(declaration)
        return self._of_variable[declaration]

    def _declared(self, declaration: Node) -> Span | None:
        value, declared = getattr(declaration, "init", None), self._types.declaration
        if value is None or self._types.dtype(declaration) != INT or self._has_jumps:
            return None
        changes = [x for x in walk(self._function) if declared.get(changed_by(x)) is declaration]
        loop = self._loops.get(declaration)
        if loop and changes == [loop.next]:
            return self._counter(declaration, loop)
        span = None if changes else self.of(value)
        return span and _without_overflow(span)

    def _counter(self, counter: Node, loop: Node) -> Span | None:
        """Its span in the body of a loop that counts up to a bound."""
        test, step = loop.cond, self._step(loop.next)
        if step <= 0 or not is_binary(test, "<", "<="):
            return None
        if self._types.declaration.get(test.left) != counter:
            return None
        first, bound = self.of(counter.init), self.of(test.right)
        if first is None or bound is None:
            return None
        # If a bound wrapped around, the counter could leave its span.
        first, bound = _without_overflow(first), _without_overflow(bound, room=step)
        last = bound.high - 1 if test.op == "<" else bound.high
        return Span(first.low, last, first.conditions + bound.conditions)

    def _step(self, node: Node) -> int:
        """By how much `i++` or `i += 2` counts. 0 for anything else."""
        if is_unary(node, "++", "p++"):
            return 1
        is_added = target_of(node) and node.op == "+=" and self._types.dtype(node.rvalue) == INT
        return (self._types.value(node.rvalue) or 0) if is_added else 0


def _exactly(value: int | str) -> Span:
    return Span(Polynomial.of(value), Polynomial.of(value))


def _without_overflow(span: Span, room: int = 0) -> Span:
    least, most = limits(INT)
    fits = (span.low - least, -span.high + (most - room))
    return span._replace(conditions=span.conditions + fits)


def _times(span: Span | None, factor: int) -> Span | None:
    if span is None:
        return None
    low, high = (span.low, span.high) if factor >= 0 else (span.high, span.low)
    return Span(low * factor, high * factor, span.conditions)


class Addressing(NamedTuple):
    """What the code of a read takes from the call's size."""

    border: str = "constant"
    # The short last axes, whose lengths are written into the code.
    channels: tuple[tuple[str, int], ...] = ()
    # Whether an array has too many elements for an int.
    is_huge: bool = False
    # Whether the size alone tells that the linear subscripts are inside.
    is_inside: bool = False


class Bounds:
    """When the linear subscripts of a line are all inside their arrays."""

    def __init__(self, typed: TypedLine) -> None:
        self._typed, line = typed, typed.line
        spans = Spans(line, typed.types)
        # The nodes with the table's name, of the reads whose subscripts are all linear.
        self.covered: set[Node] = set()
        found: list[Polynomial] = []
        for read in table_reads(line, line.tree):
            own = [span for each in statements_of(read.subscript) if (span := spans.of(each))]
            if len(own) == line.tables[read.name.name]:
                self.covered.add(read.name)
                for span, dim in zip(own, table_dims(read.name.name, len(own)), strict=True):
                    found += [span.low, Polynomial.of(dim) - 1 - span.high, *span.conditions]
        # Of those that differ only in their constant, the least is enough.
        found.sort(key=lambda each: -each.constant)
        least = {each - each.constant: each for each in found}
        # None of these may be negative. Those with a scalar can only be tested in the kernel.
        conditions = [each for each in least.values() if not self._always_holds(each)]
        self.with_scalars = [each for each in conditions if each.names & {*line.given.scalars}]
        self.of_the_size = [each for each in conditions if each not in self.with_scalars]

    def _always_holds(self, condition: Polynomial) -> bool:
        values = {name: self._typed.lowering.argument(c_ast.ID(name)) for name in condition.names}
        return bool(_least(condition, {name: (x.low, x.high) for name, x in values.items()}) >= 0)

    def hold_at(self, size: Mapping[str, Any]) -> bool:
        """Whether the conditions `of_the_size` hold for every element."""
        line = self._typed.line
        ranges = {name: (size[name], size[name]) for name in line.lengths}
        for name, dim in zip(line.given.index, index_dims(line.given.index), strict=True):
            ranges[name] = (0, size[dim] - 1)
        # A sum, so that a header branches only once.
        return bool(sum(_least(each, ranges) < 0 for each in self.of_the_size) == 0)


bounds_of = lru_cache(256)(Bounds)


def _least(linear: Polynomial, ranges: Mapping[str, tuple[Any, Any]]) -> Any:
    total = linear.constant
    for name in sorted(linear.names):
        (low, high), factor = ranges[name], linear.coefficient(name).constant
        total += factor * (low if factor > 0 else high)
    return total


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
        """As `y + 1 <= u_dim0`. Only a lone coordinate plus a little is sure to fit an int."""
        sides = []
        for side in (condition.subtracted, condition + condition.subtracted):
            parts = [
                name if c == 1 else f"{c}L * {name}" for (name,), c in (side - side.constant).terms
            ]
            if side.constant or not parts:
                parts.append(str(side.constant))
            is_narrow = side.names <= {*self._typed.line.given.index} and len(side.names) < 2
            if len(parts) > 1 and not (is_narrow and side.constant <= _MOST_COEFFICIENT):
                parts[0] = f"(long){parts[0]}"
            sides.append(" + ".join(parts))
        return expression(" <= ".join(sides))

    def _with_reads(self, body: Node, covered: set[Node]) -> Node:
        line = self._typed.line

        def changed(node: Node) -> Node:
            if not (
                isinstance(node, c_ast.ArrayRef) and getattr(node.name, "name", "") in line.tables
            ):
                return node
            value = self._plain(node) if node.name in covered else self._guarded(node)
            return (
                call("cltune_unpack_half", value) if node.name.name in self._typed.halves else value
            )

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
