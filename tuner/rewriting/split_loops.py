"""Splits one work-item's loop: between the lanes of a vector, or between work-items of a group.

The loop's iterations must be independent but for its totals, as `loops.py` checks. Each lane keeps
a part of each total. So a sum of floats is added in another order, and may round differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from pycparser import c_ast

from tuner.clc.tree import LOOPS, Node, cast, find, replaced
from tuner.clc.types import Number
from tuner.rewriting.access import is_along_a_row
from tuner.rewriting.clamping import only_if
from tuner.rewriting.grid import Axis, after_the_ids
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.loops import CountedLoop, Reduction, counted, reductions_of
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


def _independent_loops(
    kernel: Kernel, loops: list[Node]
) -> dict[Node, tuple[CountedLoop, list[Reduction]]]:
    """Raises the first obstacle if none of the loops can be split."""
    found, obstacles = {}, []
    for node in loops:
        try:
            loop = counted(kernel, node)
            found[node] = loop, reductions_of(kernel, loop)
        except ObstacleError as obstacle:
            obstacles.append(obstacle)
    if not found:
        raise next(iter(obstacles), ObstacleError("it has no such loop"))
    return found


def with_vector_loops(kernel: Kernel, lanes: Lanes) -> Kernel:
    """Each innermost loop that allows it runs several iterations at once."""
    innermost = [x for x in find(kernel.function.body, *LOOPS) if not has_inner_loop(x)]
    found = _independent_loops(kernel, innermost)

    def changed(node: Node) -> Node | None:
        return _on_vectors(kernel, *found[node], lanes) if node in found else None

    return kernel.with_body(substituted(each, changed) for each in kernel.body)


def _on_vectors(kernel: Kernel, loop: CountedLoop, totals: list[Reduction], lanes: Lanes) -> Node:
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


def with_teams(kernel: Kernel, axes: Sequence[Axis], size: int) -> Kernel:
    """Along x, each original work-item becomes a team of `size`. The axes have the new group."""
    group = [axis.group or 1 for axis in axes]
    teams = group[0] // size
    member, slot, inside = map(kernel.names.new, ("member", "slot", "inside"))
    # Neighbours in the group should read neighbours in memory.
    if is_along_a_row(kernel, axes[0].id):
        team, in_team, step = f"(int)get_local_id(0) / {size}", f"get_local_id(0) % {size}", 1
    else:
        team, in_team, step = f"(int)get_local_id(0) % {teams}", f"get_local_id(0) / {teams}", teams
    text = f"const int {axes[0].id} = (int)get_group_id(0) * {teams} + {team};"
    in_group = "get_local_id(0)"
    for axis in axes[1:]:
        text += f"const int {axis.id} = get_global_id({axis.number});"
        in_group += f" + get_local_id({axis.number}) * {prod(group[: axis.number])}"
    text += f"const int {member} = {in_team}; const int {slot} = {in_group};"
    text += f"const int {inside} = {' && '.join(f'{x.id} < {x.end}' for x in axes)};"
    kernel = _with_team_loops(kernel, Team(size, member, slot, step, prod(group), inside))
    return kernel.with_body([*code(text), *after_the_ids(kernel, [axis.id for axis in axes])])


def _with_team_loops(kernel: Kernel, team: Team) -> Kernel:
    """Outside the split loops, all members repeat what only reads. The first does the rest."""
    found = _independent_loops(kernel, [x for x in kernel.body if isinstance(x, LOOPS)])
    if kernel.escaped:
        cause = kernel.declarations[min(kernel.escaped)]
        raise ObstacleError("a pointer leads to a private variable", cause)
    # The variables that only the first member has.
    of_the_first: set[str] = set()
    body, arrays = [], []
    for node in kernel.body:
        needs_the_first = of_the_first & {*variables(node)}
        if node in found:
            loop, totals = found[node]
            # The parts of a sum start from 0, so they do not need its value.
            sums = {total.name for total in totals if total.op == "+"}
            if needs_the_first <= sums - {*variables(loop.start)}:
                new_arrays, statements = _shared(kernel, loop, totals, team)
                arrays += new_arrays
                body += statements
                continue
        evaluated = node.init if isinstance(node, c_ast.Decl) else node
        if needs_the_first or kernel.uses_written_memory(node):
            of_the_first.update(kernel.assigned(node), declared(node))
            body += only_if(kernel, f"{team.inside} && {team.member} == 0", node)
        elif evaluated is not None and kernel.may_fault(evaluated):
            body += only_if(kernel, team.inside, node)
        else:
            body.append(node)
    if not arrays:
        raise ObstacleError("no loop that a group could share has a sum", next(iter(found)))
    return kernel.with_body(body).with_outermost(arrays)


def _shared(
    kernel: Kernel, loop: CountedLoop, totals: list[Reduction], team: Team
) -> tuple[list[Node], list[Node]]:
    """The local arrays and the statements that take the loop's place."""
    parts = {total.name: kernel.names.new(f"{total.name}_part") for total in totals}
    arrays, before, after = [], [], []
    for total in totals:
        c_type, part = Number(total.dtype), parts[total.name]
        array, half = kernel.names.new(f"{total.name}_parts"), kernel.names.new("apart")
        arrays += code(f"__local {c_type} {array}[{team.group_size}];")
        before += code(f"{c_type} {part} = $first;", first=total.first_part())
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
    if kernel.memory_used(loop.node) & kernel.all_written:
        fence = code("barrier(CLK_GLOBAL_MEM_FENCE);")
    note = comment(f"{team.size} work-items share this loop.")
    return arrays, [note, *before, *fence, *shared, *fence, *after]
