"""Proves when the subscripts of a line are inside their arrays. It knows only linear ones."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.inference import OPERATIONS, TreeTypes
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
from tuner.clc.types import INT, Dtype, limits, promoted
from tuner.frontends.lines.line import Line, index_dims, table_dims
from tuner.frontends.lines.lowering import given_types
from tuner.frontends.lines.typed_line import TypedLine

# With coefficients up to this, no test overflows 64 bits.
MOST_COEFFICIENT = 2**20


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
        self._numbers = {*line.given.scalars, *line.given.index, *line.lengths}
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
        return span if all(abs(c) <= MOST_COEFFICIENT for names, c in terms if names) else None

    def _computed(self, node: Node) -> Span | None:
        declaration = self._types.declaration.get(node)
        if isinstance(declaration, c_ast.Decl):
            return self._variable(declaration)
        # `TreeTypes` folds by the rules of C, and not by a line's. So it gets only single words.
        if isinstance(node, c_ast.ID | c_ast.Constant):
            if (value := self._types.value(node)) is not None:
                return _exactly(value)
            name = getattr(node, "name", "")
            return _exactly(name) if declaration is None and name in self._numbers else None
        if is_unary(node, "-"):
            return _times(self.of(node.expr), -1)
        if not isinstance(node, c_ast.BinaryOp):
            return None
        left, right = self.of(node.left), self.of(node.right)
        return _combined(node.op, left, right) if left and right else None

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
        changes = [x for x in walk(self._line.tree) if declared.get(changed_by(x)) is declaration]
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
        span = self.of(node.rvalue) if target_of(node) and node.op == "+=" else None
        return (span and _constant(span)) or 0


def _exactly(value: int | str) -> Span:
    return Span(Polynomial.of(value), Polynomial.of(value))


def _constant(span: Span) -> int | None:
    """Its one value, if that is sure and fits an int."""
    is_sure = all(not each.names and each.constant >= 0 for each in span.conditions)
    fits = abs(span.low.constant) <= limits(INT)[1]
    return (
        span.low.constant
        if is_sure and fits and span.low == span.high and not span.low.names
        else None
    )


def _combined(op: str, left: Span, right: Span) -> Span | None:
    conditions = left.conditions + right.conditions
    if op == "+":
        return Span(left.low + right.low, left.high + right.high, conditions)
    if op == "-":
        return Span(left.low - right.high, left.high - right.low, conditions)
    first, second = _constant(left), _constant(right)
    if op == "*" and first is not None:
        return _times(right, first)
    if op == "*" and second is not None:
        return _times(left, second)
    if op in ("/", "%") and first is not None and second is not None and second > 0:
        return _exactly(OPERATIONS[op](first, second))
    return None


def _without_overflow(span: Span, room: int = 0) -> Span:
    least, most = limits(INT)
    fits = (span.low - least, -span.high + (most - room))
    return span._replace(conditions=span.conditions + fits)


def _times(span: Span | None, factor: int) -> Span | None:
    if span is None:
        return None
    low, high = (span.low, span.high) if factor >= 0 else (span.high, span.low)
    return Span(low * factor, high * factor, span.conditions)


class Bounds:
    """When the linear subscripts of a line are all inside their arrays."""

    def __init__(self, typed: TypedLine) -> None:
        self._typed, line = typed, typed.line
        spans = Spans(line, typed.types)
        # The nodes with the table's name, of the reads whose subscripts are all linear.
        self.covered: set[Node] = set()
        found: list[Polynomial] = []
        for read in line.table_reads:
            own = [span for each in statements_of(read.subscript) if (span := spans.of(each))]
            if len(own) == line.tables[read.name.name]:
                self.covered.add(read.name)
                for span, dim in zip(own, table_dims(read.name.name, len(own)), strict=True):
                    found += [span.low, Polynomial.of(dim) - 1 - span.high, *span.conditions]
        # Of those that differ only in their constant, the least is enough.
        least: dict[Polynomial, Polynomial] = {}
        for each in found:
            names = each - each.constant
            least[names] = min(least.get(names, each), each, key=lambda x: x.constant)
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
