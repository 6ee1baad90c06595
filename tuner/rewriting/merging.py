"""Merged work-items: one work-item does the work of several neighbours, statement by statement.

OpenCL does not order work-items between barriers, so any interleaving keeps a kernel's meaning.
What is uniform is done once. A branch or a loop in which the neighbours diverge runs for one after
the other, so it must hold no barrier.
"""

from collections.abc import Mapping

from pycparser import c_ast

from tuner.clc.editing import (
    block,
    code,
    expression,
    joined,
    plus,
    renamed,
    replaced,
    substituted,
    with_bodies,
    with_values,
)
from tuner.clc.pragmas import uncommented
from tuner.clc.printing import printed
from tuner.clc.tree import (
    LOOPS,
    Node,
    arguments_of,
    called_name,
    called_names,
    certain_parts,
    declared,
    find,
    is_simple,
    statements_of,
    target_of,
    variables,
)
from tuner.clc.types import Number
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.strides import AGREED, Stride, Strides, is_way_out

ONE_BY_ONE = "cltune_one_by_one"


def merged(kernel: Kernel, item_id: str, count: int, step: Node) -> Kernel:
    """`item_id` is the variable with a work-item's id on one axis. Neighbours are `step` apart."""
    return kernel.with_body(_ScalarMerger(kernel, item_id, count, step).statements(kernel.body))


def _require_uniform_barriers(strides: Strides) -> None:
    for node in strides.divergent:
        for call in find(node, c_ast.FuncCall):
            if called_name(call) == "barrier":
                raise ObstacleError("not all work-items are sure to reach this barrier", call)


class Merger:
    """Each neighbour gets a copy of each variable that varies. A subclass uses vectors instead."""

    def __init__(
        self, kernel: Kernel, seeds: Mapping[str, Stride], count: int, region: list[Node]
    ) -> None:
        self._kernel, self._count = kernel, count
        self._strides = Strides(kernel, seeds, region)
        self._copies: dict[str, list[str]] = {}
        _require_uniform_barriers(self._strides)

    def statements(self, nodes: list[Node]) -> list[Node]:
        return [new for node in nodes for new in self._statement(node)]

    def _statement(self, node: Node) -> list[Node]:
        if is_way_out(node):
            return self._way_out(node)
        if node in self._strides.divergent:
            return self._divergent(node)
        if isinstance(node, LOOPS):
            return self._uniform_loop(node)
        if isinstance(node, c_ast.If) and called_name(node.cond) == AGREED:
            (test,) = arguments_of(node.cond)
            checks = self._agreement(test) if self._strides.varies(test) else []
            first = replaced(node.cond, args=c_ast.ExprList([self._for_one(test, 0)]))
            return [*checks, with_bodies(replaced(node, cond=first), self.statements)]
        if isinstance(node, c_ast.If | c_ast.Compound):
            return [with_bodies(node, self.statements)]
        if not (is_simple(node) and self._is_replicated(node)):
            return [node]
        if "barrier" in called_names(node):
            raise ObstacleError("a barrier is inside an expression", node)
        return self._simple(node)

    def _is_replicated(self, node: Node) -> bool:
        return self._strides.is_replicated(node)

    def _uniform_loop(self, loop: Node) -> list[Node]:
        before: list[Node] = []
        if isinstance(loop, c_ast.For):
            if any(map(self._is_replicated, statements_of(loop.init))):
                before, loop = self.statements(statements_of(loop.init)), replaced(loop, init=None)
            if any(map(self._is_replicated, statements_of(loop.next))):
                body = block([*statements_of(loop.stmt), *statements_of(loop.next)])
                loop = replaced(loop, next=None, stmt=body)
        loop = with_bodies(loop, self.statements)
        return [block([*before, loop])] if before else [loop]

    def _way_out(self, node: Node) -> list[Node]:
        if not self._strides.varies(node.cond):
            return [node]
        return [replaced(node, cond=joined("||", self._for_each(node.cond)))]

    def _agreement(self, test: Node) -> list[Node]:
        first, *others = (expression("!$test", test=each) for each in self._for_each(test))
        differs = joined("||", (c_ast.BinaryOp("!=", first, other) for other in others))
        return code(f"if ($differs) {{ goto {ONE_BY_ONE}; }}", differs=differs)

    def _divergent(self, node: Node) -> list[Node]:
        return self._one_by_one(node)

    def _simple(self, node: Node) -> list[Node]:
        return self._for_each(node)

    def _one_by_one(self, node: Node) -> list[Node]:
        first, *others = self._for_each(node)
        return [first, *uncommented(others)]

    def _for_each(self, node: Node) -> list[Node]:
        return [self._for_one(node, item) for item in range(self._count)]

    def _for_one(self, node: Node, item: int) -> Node:
        """A statement or an expression as one of the neighbours runs it."""
        inner = set() if isinstance(node, c_ast.Decl) else declared(node)
        values = {name: self._variable(name, item) for name in {*variables(node)} - inner}
        node = with_values(node, values)
        return renamed(node, self._copy(node.name, item)) if isinstance(node, c_ast.Decl) else node

    def _variable(self, name: str, item: int) -> Node:
        is_uniform = self._strides.of_variable.get(name, 0) == 0
        return c_ast.ID(name if is_uniform else self._copy(name, item))

    def _copy(self, name: str, item: int) -> str:
        if name not in self._copies:
            names = self._kernel.names
            self._copies[name] = [names.new(f"{name}_{each}") for each in range(self._count)]
        return self._copies[name][item]


class _ScalarMerger(Merger):
    def __init__(self, kernel: Kernel, item_id: str, count: int, step: Node) -> None:
        super().__init__(kernel, {item_id: None}, count, kernel.body)
        self._id, self._step = item_id, step

    def _simple(self, node: Node) -> list[Node]:
        if isinstance(node, c_ast.Decl) and node.name == self._id:
            copies = enumerate(self._for_each(node))
            return [replaced(copy, init=self._moved(copy.init, item)) for item, copy in copies]
        loads, node = self._with_shared_loads(node)
        return [*loads, *self._for_each(node)]

    def _moved(self, item_id: Node, item: int) -> Node:
        if (step := self._kernel.types.value(self._step)) is not None:
            return plus(item_id, item * step)
        moved = expression(f"$item_id + {item} * $step", item_id=item_id, step=self._step)
        return moved if item else item_id

    def _with_shared_loads(self, node: Node) -> tuple[list[Node], Node]:
        """What all neighbours read from one address goes into a variable first."""
        kernel = self._kernel
        value = node.init if isinstance(node, c_ast.Decl) else getattr(node, "rvalue", None)
        target = target_of(node)
        if value is None or not kernel.is_pure(value) or (target and not kernel.is_pure(target)):
            return [], node
        stored = kernel.memory_written(node)
        shared = {
            part
            for part in certain_parts(value)
            if kernel.is_access(part) and isinstance(kernel.types.of(part), Number)
            if not self._strides.varies(part) and stored.isdisjoint(kernel.memory_used(part))
        }
        names: dict[str, str] = {}
        loads: list[Node] = []

        def loaded(part: Node) -> Node | None:
            if part not in shared:
                return None
            if (text := printed(part)) not in names:
                memory = min(kernel.memory_of(part), default="shared")
                names[text] = kernel.names.new(f"{kernel.name_of(memory)}_value")
                declaration = f"const {kernel.types.of(part)} {names[text]} = $part;"
                loads.extend(code(declaration, part=part))
            return c_ast.ID(names[text])

        changed = substituted(node, loaded)
        return loads, changed
