"""Edges without branches: a work-item past the edge repeats the last one, and stores nothing.

So all work-items of a group stay together, which barriers need. The stand-in makes only loads that
the last work-item makes too. It must not even read memory that the kernel writes, so what comes
from there is used only under `if (inside)`, or in arithmetic that cannot go wrong.
"""

from collections.abc import Sequence

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.tree import LOOPS, Node, called_name, find
from tuner.clc.types import Array, Number
from tuner.rewriting.grid import Axis
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.merging import ONE_BY_ONE
from tuner.rewriting.syntax import (
    ObstacleError,
    assignable,
    code,
    comment,
    declared,
    escaping_jumps,
    is_simple,
    operands,
    variables,
    with_bodies,
)


def clamped_ids(
    axes: Sequence[Axis],
    ragged: Sequence[Axis],
    wanted: Sequence[str],
    inside: str,
    has_barriers: bool,
) -> list[Node]:
    """The start of such a variant. `wanted` has the variables with the ids before clamping."""
    statements = []
    for axis in ragged:
        # A work-item with nothing to do must stay for the barriers, unless all have nothing.
        statements += code(f"if ({axis.end} <= {0 if has_barriers else axis.first}) {{ return; }}")
        if axis.lanes > 1:
            statements += code(f"if ({axis.end} < {axis.lanes}) {{ goto {ONE_BY_ONE}; }}")
    statements.append(comment("Past an edge, a work-item repeats the last one and stores nothing."))
    for axis, name in zip(axes, wanted, strict=True):
        item_id = f"min({name}, {axis.end} - {axis.lanes})" if axis in ragged else name
        statements += code(f"const int {name} = {axis.first}; const int {axis.id} = {item_id};")
    tests = (f"{x.id} >= {name}" for x, name in zip(axes, wanted, strict=True) if x in ragged)
    return [*statements, *code(f"const int {inside} = {' && '.join(tests)};")]


def only_if(kernel: Kernel, test: str, node: Node) -> list[Node]:
    """The statement under a condition. A variable that it declares stays in sight."""
    if escaping_jumps(node):
        raise ObstacleError("a loop ends by what the kernel writes", node)
    if not isinstance(node, c_ast.Decl):
        return code(f"if ({test}) {{ $node; }}", node=node)
    if isinstance(node.init, c_ast.InitList) or isinstance(kernel.types.of(node), Array):
        raise ObstacleError("a list of values is read from memory", node)
    empty = assignable(node)
    if isinstance(kernel.types.of(node), Number):
        empty.init = c_ast.Constant("int", "0")
    return [empty, *code(f"if ({test}) {{ {node.name} = $value; }}", value=node.init)]


def with_stores_inside(kernel: Kernel, inside: str) -> Kernel:
    """Guards the stores with `if (inside)`. Raises if a whole loop would need that guard."""
    # The variables that have no true value in a stand-in.
    unset: set[str] = set()

    def is_for_insiders(node: Node | None) -> bool:
        if node is None:
            return False
        if kernel.uses_written_memory(node):
            return True
        return not _uses_harmlessly(kernel, node, unset)

    def guarded(statements: list[Node]) -> list[Node]:
        return [new for node in statements for new in statement(node)]

    def statement(node: Node) -> list[Node]:
        if isinstance(node, c_ast.Pragma | c_ast.Break | c_ast.Continue):
            return [node]
        if isinstance(node, (c_ast.Compound, c_ast.If, *LOOPS)):
            header = [getattr(node, part, None) for part in ("init", "cond", "next")]
            uses = {name for part in header if part for name in variables(part)}
            if unset.isdisjoint(uses) and not any(map(is_for_insiders, header)):
                return [with_bodies(node, guarded)]
        elif is_simple(node) and not is_for_insiders(node):
            if unset & {*variables(node)}:
                unset.update(kernel.assigned(node), declared(node))
            return [node]
        if loops := find(node, *LOOPS):
            raise ObstacleError("a whole loop would have to run inside the edge", loops[0])
        unset.update(kernel.assigned(node), declared(node))
        if not kernel.is_pure(node) and kernel.escaped:
            raise ObstacleError("a pointer may lead to a private variable", node)
        return only_if(kernel, inside, node)

    # A loop carries values back to its start.
    while True:
        before, body = {*unset}, guarded(kernel.body)
        if unset == before:
            return kernel.with_body(body)


def _uses_harmlessly(kernel: Kernel, node: Node, unset: set[str]) -> bool:
    """Whether these variables only go through arithmetic that cannot trap or choose an address."""
    if isinstance(node, c_ast.ID):
        return node.name not in unset or isinstance(kernel.types.of(node), Number)
    if unset.isdisjoint(variables(node)):
        return True
    c_type = kernel.types.of(node)
    match node:
        case c_ast.Decl() | c_ast.Cast():
            is_harmless = isinstance(c_type, Number)
        case c_ast.Assignment() if kernel.variable_of(node.lvalue) in kernel.escaped:
            is_harmless = False
        case c_ast.Assignment() | c_ast.BinaryOp():
            is_float = isinstance(c_type, Number) and c_type.dtype.kind == "f"
            is_harmless = isinstance(c_type, Number) and (is_float or node.op[0] in "=+-*")
        case _:
            is_harmless = called_name(node) in built_ins.ON_FLOATS - {*kernel.types.functions}
    return is_harmless and all(_uses_harmlessly(kernel, each, unset) for each in operands(node))
