"""Splits one work-item's loop: between the lanes of a vector, or between work-items of a group.

The loop's iterations must be independent but for its totals, as `loops.py` checks. Each lane keeps
a part of each total. So a sum of floats is added in another order, and may round differently.
"""

from dataclasses import dataclass

from pycparser import c_ast

from tuner.clc.tree import LOOPS, Node, cast, find, replaced
from tuner.clc.types import Number
from tuner.rewriting.clamping import only_if
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.loops import CountedLoop, Total, counted, totals_of
from tuner.rewriting.syntax import (
    ObstacleError,
    block,
    code,
    comment,
    declared,
    expression,
    has_inner_loop,
    statements_of,
    substituted,
    variables,
    with_values,
)
from tuner.rewriting.vector_values import Lanes
from tuner.rewriting.vectors import Vectoriser

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def independent_loops(
    kernel: Kernel, loops: list[Node]
) -> dict[Node, tuple[CountedLoop, list[Total]]]:
    """Raises the first obstacle if none of the loops can be split."""
    found, obstacles = {}, []
    for node in loops:
        try:
            loop = counted(kernel, node)
            found[node] = loop, totals_of(kernel, loop)
        except ObstacleError as obstacle:
            obstacles.append(obstacle)
    if not found:
        raise next(iter(obstacles), ObstacleError("it has no such loop"))
    return found


def with_vector_loops(kernel: Kernel, lanes: Lanes) -> Kernel:
    """Each innermost loop that allows it runs several iterations at once."""
    innermost = [x for x in find(kernel.function.body, *LOOPS) if not has_inner_loop(x)]
    found = independent_loops(kernel, innermost)

    def changed(node: Node) -> Node | None:
        return _on_vectors(kernel, *found[node], lanes) if node in found else None

    return kernel.with_body(substituted(each, changed) for each in kernel.body)


def _on_vectors(kernel: Kernel, loop: CountedLoop, totals: list[Total], lanes: Lanes) -> Node:
    parts = {total.name: kernel.names.new(f"{total.name}_parts") for total in totals}
    seeds = {loop.counter: 1, **dict.fromkeys(parts)}
    body = Vectoriser(kernel, seeds, lanes, loop.body).statements(loop.body)
    body = statements_of(with_values(block(body), {x: c_ast.ID(y) for x, y in parts.items()}))
    before, after = [], []
    for total in totals:
        name, vector = parts[total.name], lanes.type_name(total.dtype)
        before += code(f"{vector} {name} = $first;", first=total.as_its_type(total.first_part()))
        values = [expression(f"{name}.s{lane:x}") for lane in range(lanes.count)]
        while len(values) > 1 and total.op == "+":
            values = [total.of_both(*values[at : at + 2]) for at in range(0, len(values), 2)]
        for value in values:
            after += code(f"{total.name} = $both;", both=total.of_both(c_ast.ID(total.name), value))
    return block([*before, *loop.in_steps(kernel, lanes.count, body), *after])


@dataclass(frozen=True)
class Team:
    """The work-items of a group that share one original work-item."""

    size: int
    # The variables with a work-item's number in its team and in its group.
    member: str
    slot: str
    # From one member's number in the group to the next one's.
    step: int
    group_size: int
    # The variable that says whether the team's work-item is inside the grid.
    inside: str


def with_shared_loops(kernel: Kernel, team: Team) -> Kernel:
    """Outside the split loops, all members repeat what only reads. The first does the rest."""
    found = independent_loops(kernel, [x for x in kernel.body if isinstance(x, LOOPS)])
    if kernel.escaped:
        raise ObstacleError(
            "a pointer leads to a private variable", kernel.declarations[min(kernel.escaped)]
        )
    leads = f"{team.inside} && {team.member} == 0"
    # The variables that only the first member has.
    of_the_first: set[str] = set()
    body, arrays = [], []
    for node in kernel.body:
        uses = {*variables(node)}
        sums = (
            {total.name for total in found[node][1] if total.op == "+"} if node in found else set()
        )
        if node in found and of_the_first.isdisjoint(uses - sums):
            own_arrays, statements = _shared(kernel, *found[node], team)
            arrays += own_arrays
            body += statements
        elif (
            uses & of_the_first or kernel.written(node) or kernel.touched(node) & kernel.all_written
        ):
            of_the_first.update(kernel.assigned(node), declared(node))
            body += only_if(kernel, leads, node)
        elif kernel.may_fault(node.init or block([]) if isinstance(node, c_ast.Decl) else node):
            body += only_if(kernel, team.inside, node)
        else:
            body.append(node)
    if not arrays:
        raise ObstacleError("no loop that a group could share has a sum", next(iter(found)))
    return kernel.with_body(body).with_outermost(arrays)


def _shared(
    kernel: Kernel, loop: CountedLoop, totals: list[Total], team: Team
) -> tuple[list[Node], list[Node]]:
    """The local arrays and the statements that take the loop's place."""
    parts = {total.name: kernel.names.new(f"{total.name}_part") for total in totals}
    arrays, before, after = [], [], []
    for total in totals:
        own, part = Number(total.dtype), parts[total.name]
        array, half = kernel.names.new(f"{total.name}_parts"), kernel.names.new("apart")
        arrays += code(f"__local {own} {array}[{team.group_size}];")
        before += code(f"{own} {part} = $first;", first=total.first_part())
        mine = expression(f"{array}[{team.slot}]")
        after += code(
            f"$mine = {part}; {_BARRIER}"
            f"for (int {half} = {team.size // 2}; {half} > 0; {half} /= 2) {{"
            f"    if ({team.member} < {half}) {{ $mine = $pair; }} {_BARRIER}"
            f"}} {total.name} = $whole;",
            mine=mine,
            pair=total.of_both(mine, expression(f"{array}[{team.slot} + {half} * {team.step}]")),
            whole=total.of_both(
                c_ast.ID(total.name),
                expression(f"{array}[{team.slot} - {team.member} * {team.step}]"),
            ),
        )
    # The counter's own type could overflow in the last step.
    turn = kernel.names.new(f"{loop.counter}_turn")
    body = with_values(loop.node.stmt, {name: c_ast.ID(part) for name, part in parts.items()})
    first = f"long {turn} = (long)$start + {team.member}"
    shared = code(
        f"if ({team.inside}) {{"
        f"    for ({first}; {turn} < $end; {turn} += {team.size}) {{ $counter; $body; }} }}",
        start=cast(str(kernel.types.of(loop.declaration)), loop.start),
        end=loop.end,
        counter=replaced(loop.declaration, init=c_ast.ID(turn)),
        body=statements_of(body),
    )
    fence = []
    if kernel.touched(loop.node) & kernel.all_written:
        fence = code("barrier(CLK_GLOBAL_MEM_FENCE);")
    note = comment(f"{team.size} work-items share this loop.")
    return arrays, [note, *before, *fence, *shared, *fence, *after]
