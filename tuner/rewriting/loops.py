"""Loops with a counter of their own: how to recognise one, and how to keep its sum private."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pycparser import c_ast

from tuner.clc.editing import (
    code,
    expression,
    joined,
    new_value,
    number,
    plus,
    replaced,
    substituted,
    with_bodies,
    with_values,
)
from tuner.clc.pragmas import as_remainder
from tuner.clc.printing import printed
from tuner.clc.tree import (
    COMPARISONS,
    LOOPS,
    Node,
    counter_of,
    declared,
    escaping_jumps,
    find,
    is_binary,
    operands,
    statements_of,
    target_of,
    walk,
)
from tuner.clc.types import Number, usual_dtype, usual_type
from tuner.rewriting.kernel import Kernel, ObstacleError


@dataclass(frozen=True)
class CountedLoop:
    """`for (T counter = start; counter < end; counter++)`, which nothing leaves early."""

    node: Node
    declaration: Node
    counter: str
    start: Node
    end: Node
    body: list[Node]

    def in_steps(self, kernel: Kernel, count: int, body: list[Node]) -> list[Node]:
        """A loop whose `body` does `count` iterations at once, and then the loop for the rest."""
        c_type, stop = kernel.types.of(self.declaration), kernel.names.new(f"{self.counter}_stop")
        start = kernel.types.in_type(c_type, self.start)
        first, last = kernel.types.value(start), kernel.types.value(self.end)
        if first is None or last is None:
            text = f"$start < $end ? $end - ($end - $start) % {count} : $start"
            value = expression(text, start=start, end=self.end)
        else:
            value = number(first + max(last - first, 0) // count * count)
        header = f"for (; {self.counter} < {stop}; {self.counter} += {count})"
        declaration, whole = code(
            f"const {c_type} {stop} = $value; {header} {{ $body; }}", value=value, body=body
        )
        whole.init = c_ast.DeclList([self.declaration])
        if first is not None and last is not None and (last - first) % count == 0:
            return [declaration, whole]
        from_the_stop = replaced(self.declaration, init=c_ast.ID(stop))
        rest = replaced(self.node, init=c_ast.DeclList([from_the_stop]))
        return [declaration, whole, *as_remainder([rest])]


def counted(kernel: Kernel, loop: Node) -> CountedLoop:
    counter = counter_of(loop)
    if not (counter and _counts_up(kernel, loop, counter) and _has_fixed_bounds(kernel, loop)):
        raise ObstacleError(
            "the loop has no counter of its own that goes up by 1 to a fixed end", loop
        )
    if jumps := escaping_jumps(loop.stmt):
        raise ObstacleError("the loop has a break or a continue", jumps[0])
    end = loop.cond.right
    if loop.cond.op == "<=":
        compared = usual_type(kernel.types.of(loop.cond.left), kernel.types.of(end))
        end = plus(kernel.types.in_type(compared, end), 1)
    return CountedLoop(loop, counter, counter.name, counter.init, end, statements_of(loop.stmt))


def _counts_up(kernel: Kernel, loop: Node, counter: Node) -> bool:
    name, test, step = counter.name, loop.cond, loop.next
    if not (is_binary(test, "<", "<=") and target_of(step)):
        return False
    return (
        printed(test.left) == printed(target_of(step)) == name
        and printed(new_value(step)) == f"{name} + 1"
        and name not in (*kernel.assigned(loop.stmt), *kernel.escaped)
    )


def _has_fixed_bounds(kernel: Kernel, loop: Node) -> bool:
    """The rewrites compute the start and the end several times, and in several work-items."""
    counter, end = loop.init.decls[0], loop.cond.right
    dtype, other = kernel.dtype(counter), kernel.dtype(end)
    if dtype is None or other is None or "f" in (dtype.kind, other.kind) or dtype.itemsize < 4:
        return False
    # Compared with an unsigned end, a negative counter would be huge.
    is_mixed = dtype.kind == "i" and usual_dtype(dtype, other).kind == "u"
    start = kernel.types.value(counter.init)
    if is_mixed and (start is None or start < 0):
        return False
    if "barrier" in kernel.called_by(loop) and kernel.reads_memory(end):
        return False
    read = kernel.memory_used(counter.init) | kernel.memory_used(end)
    is_unchanged = read.isdisjoint(kernel.memory_written(loop))
    return is_unchanged and kernel.is_pure(counter.init) and kernel.is_invariant(end, loop)


def trip_count(kernel: Kernel, loop: Node) -> int | None:
    """How often a loop such as `for (int i = 0; i < 10; i += 2)` runs. It only decides a hint."""
    counter = counter_of(loop)
    if not (counter and isinstance(loop.cond, c_ast.BinaryOp) and target_of(loop.next)):
        return None
    step = new_value(loop.next)
    if not is_binary(step, "+", "-"):
        return None
    start, end, by = map(kernel.types.value, (counter.init, loop.cond.right, step.right))
    if start is None or end is None or not by:
        return None
    length = abs(end - start)
    if loop.cond.op in ("<=", ">="):
        length += 1
    return math.ceil(length / abs(by))


# The rewrite `private_sum`


def with_private_sums(kernel: Kernel) -> Kernel:
    """Keeps a sum in a variable, where a loop adds to one element of global memory.

    The loop must use no other element of that buffer, and have no barrier. The element is read and
    written only if the loop would have written it.
    """
    first = kernel
    # A loop may add to several buffers.
    while (body := _PrivateSums(kernel).new_body()) is not None:
        kernel = kernel.with_body(body)
    if kernel is first:
        raise ObstacleError("no loop with a counter of its own adds to one element of a buffer")
    return kernel


class _PrivateSums:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._has_changed = kernel, False

    def new_body(self) -> list[Node] | None:
        """None if no loop has such a sum left."""
        changed = self._statements(self._kernel.body)
        return changed if self._has_changed else None

    def _statements(self, statements: list[Node]) -> list[Node]:
        result = []
        for node in statements:
            if isinstance(node, c_ast.For) and (new := self._loop(node)):
                self._has_changed = True
                result += new
            elif isinstance(node, (c_ast.If, c_ast.Compound, *LOOPS)):
                result.append(with_bodies(node, self._statements))
            else:
                result.append(node)
        return result

    def _loop(self, loop: Node) -> list[Node]:
        kernel = self._kernel
        if "barrier" in kernel.called_by(loop) or kernel.has_effects_per_run(loop):
            return []
        for target, tests in self._certain_stores(loop, loop):
            element, c_type = kernel.expanded(target, declared(loop)), kernel.types.of(target)
            uses = self._uses(target, loop)
            forms = {printed(kernel.expanded(use, declared(loop))) for use in uses}
            is_alone = forms == {printed(element)}
            if is_alone and isinstance(c_type, Number) and self._is_fixed(operands(element), loop):
                return self._in_a_variable(loop, element, uses, tests)
        return []

    def _in_a_variable(
        self, loop: Node, element: Node, uses: set[Node], tests: list[Node]
    ) -> list[Node]:
        total, runs = map(self._kernel.names.new, ("sum", "has_terms"))
        c_type = self._kernel.types.of(element)
        return code(
            f"const int {runs} = $runs; {c_type} {total} = 0;"
            f"if ({runs}) {{ {total} = $element; }} $loop; if ({runs}) {{ $element = {total}; }}",
            runs=joined("&&", map(_as_a_truth, tests)),
            element=element,
            loop=substituted(loop, lambda node: c_ast.ID(total) if node in uses else None),
        )

    def _is_fixed(self, parts: list[Node], loop: Node) -> bool:
        kernel = self._kernel
        written = kernel.memory_written(loop)
        return all(
            kernel.is_invariant(x, loop) and not kernel.memory_used(x) & written for x in parts
        )

    def _certain_stores(self, loop: Node, outer: Node) -> Iterator[tuple[Node, list[Node]]]:
        """Each element that the loop writes, with the tests that say whether it gets that far."""
        types, counter = self._kernel.types, counter_of(loop)
        if counter is None or loop.cond is None or escaping_jumps(loop.stmt):
            return
        if not isinstance(c_type := types.of(counter), Number):
            return
        test = with_values(loop.cond, {counter.name: types.in_type(c_type, counter.init)})
        if not self._is_fixed([test], outer):
            return
        for node in statements_of(loop.stmt):
            target = target_of(node)
            if isinstance(target, c_ast.ArrayRef) and self._is_in_a_buffer(target):
                yield target, [test]
            elif isinstance(node, c_ast.For):
                for inner, tests in self._certain_stores(node, outer):
                    yield inner, [test, *tests]

    def _is_in_a_buffer(self, target: Node) -> bool:
        words = getattr(self._kernel.types.of(target.name), "qualifiers", ())
        return "global" in words and "volatile" not in words

    def _uses(self, target: Node, loop: Node) -> set[Node]:
        """All in the loop that may reach the target's buffer."""
        kernel = self._kernel
        places = [each for each in walk(loop) if kernel.is_access(each)]
        for each in find(loop, c_ast.FuncCall):
            places += kernel.addresses_in(each)
        places += (each for each in find(loop, c_ast.UnaryOp) if each.op == "&")
        memory = kernel.memory_of(target)
        return {each for each in places if kernel.memory_of(each) & memory}


def _as_a_truth(test: Node) -> Node:
    """As an int, a long or a float that is true could be 0."""
    return test if is_binary(test, *COMPARISONS) else expression("!!$test", test=test)
