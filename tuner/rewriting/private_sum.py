"""Keeps a sum in a variable, where a loop adds to one element of global memory.

The loop must use no other element of that buffer, and have no barrier. The element is read and
written only if the loop would have written it.
"""

from collections.abc import Iterator

from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.tree import COMPARISONS, LOOPS, Node, arguments_of, cast, find, walk
from tuner.clc.types import Number
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.syntax import (
    ObstacleError,
    code,
    declared,
    escaping_jumps,
    expression,
    joined,
    operands,
    statements_of,
    substituted,
    target_of,
    with_bodies,
    with_values,
)


def with_private_sums(kernel: Kernel) -> Kernel:
    first = kernel
    # A loop may add to several buffers.
    while (body := _Sums(kernel).in_all(kernel.body)) is not None:
        kernel = kernel.with_body(body)
    if kernel is first:
        raise ObstacleError("no loop with a counter of its own adds to one element of a buffer")
    return kernel


class _Sums:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._has_changed = kernel, False

    def in_all(self, statements: list[Node]) -> list[Node] | None:
        changed = self._statements(statements)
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
            is_alone = {printed(kernel.expanded(x, declared(loop))) for x in uses} == {
                printed(element)
            }
            if not (
                is_alone and isinstance(c_type, Number) and self._is_fixed(operands(element), loop)
            ):
                continue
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
        kernel, first = self._kernel, statements_of(loop.init)
        if len(first) != 1 or not isinstance(first[0], c_ast.Decl) or not first[0].init:
            return
        c_type = kernel.types.of(first[0])
        if loop.cond is None or escaping_jumps(loop.stmt) or not isinstance(c_type, Number):
            return
        start = first[0].init
        if kernel.types.of(start) != c_type:
            start = cast(str(c_type), start)
        test = with_values(loop.cond, {first[0].name: start})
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
            places += filter(kernel.is_address, arguments_of(each))
        places += (each for each in find(loop, c_ast.UnaryOp) if each.op == "&")
        memory = kernel.memory_of(target)
        return {each for each in places if kernel.memory_of(each) & memory}


def _as_a_truth(test: Node) -> Node:
    """As an int, a long or a float that is true could be 0."""
    return test if getattr(test, "op", "") in COMPARISONS else expression("!!$test", test=test)
