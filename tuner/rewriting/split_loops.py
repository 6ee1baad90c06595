"""Splits one work-item's loop: between the lanes of a vector, or between work-items of a group.

The loop's iterations must be independent but for its totals. Each lane keeps a part of each
total. So a sum of floats is added in another order, and may round differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.editing import (
    block,
    call,
    cast,
    code,
    expression,
    new_value,
    replaced,
    substituted,
    with_values,
)
from tuner.clc.pragmas import comment, without_pragmas
from tuner.clc.printing import printed
from tuner.clc.tree import (
    LOOPS,
    Node,
    all_statements,
    arguments_of,
    declared,
    has_inner_loop,
    is_binary,
    operands,
    statements_of,
    target_of,
    variables,
    walk,
)
from tuner.clc.types import Dtype, Number
from tuner.rewriting.grid import GridAxis, after_the_ids, only_if
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.loops import CountedLoop, counted
from tuner.rewriting.strides import Strides, is_along_a_row
from tuner.rewriting.vector_values import Lanes
from tuner.rewriting.vectors import Vectoriser

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_EXTREMES = ("fmin", "fmax", "min", "max")


# The conditions


class _Total(NamedTuple):
    """A variable that a loop only adds to, or in which it keeps the least or the greatest value."""

    name: str
    dtype: Dtype
    # "+", a function such as "fmax", or the ">" of `if (x > most) most = x;`.
    op: str

    def of_both(self, left: Node, right: Node) -> Node:
        if self.op in _EXTREMES:
            return call(self.op, left, right)
        if self.op == "+":
            return c_ast.BinaryOp("+", left, right)
        return expression(f"$right {self.op} $left ? $right : $left", left=left, right=right)

    def first_part(self) -> Node:
        """What a part of the total starts from. -0 is the float that changes no sum."""
        if self.op != "+":
            return c_ast.ID(self.name)
        return expression("-0.0f" if self.dtype.kind == "f" else "0")


def _independent_loops(
    kernel: Kernel, loops: list[Node]
) -> dict[Node, tuple[CountedLoop, list[_Total]]]:
    """Raises the first obstacle if none of the loops can be split."""
    found, obstacles = {}, []
    for node in loops:
        try:
            loop = counted(kernel, node)
            found[node] = loop, _totals_of(kernel, loop)
        except ObstacleError as obstacle:
            obstacles.append(obstacle)
    if not found:
        raise next(iter(obstacles), ObstacleError("it has no such loop"))
    return found


def _totals_of(kernel: Kernel, loop: CountedLoop) -> list[_Total]:
    """Raises unless these totals are all that passes from one iteration to the next."""
    body = loop.node.stmt
    if kernel.has_effects_per_run(body) or "barrier" in kernel.called_by(body):
        raise ObstacleError("the order of the loop's iterations may matter", loop.node)
    if (kernel.escaped - declared(body)) & {*variables(body)} or _has_private_pointer(kernel, body):
        raise ObstacleError("the loop may change a variable through a pointer", loop.node)
    _require_own_elements(kernel, loop)
    carried = dict.fromkeys(x for x in kernel.assigned(body) if x not in declared(body))
    return [_total(kernel, name, body) for name in carried]


def _has_private_pointer(kernel: Kernel, body: Node) -> bool:
    return any(kernel.is_access(each) and not kernel.memory_of(each) for each in walk(body))


def _require_own_elements(kernel: Kernel, loop: CountedLoop) -> None:
    """Each iteration may have one element of its own in each buffer that the loop writes."""
    body = loop.node.stmt
    written, strides = kernel.memory_written(body), Strides(kernel, {loop.counter: 1}, loop.body)
    forms: dict[str, str] = {}
    for node in walk(body):
        for name in kernel.memory_at(node) & written:
            form = kernel.expanded(node, declared(body))
            is_own = isinstance(node, c_ast.ArrayRef) and bool(strides.of_address(node))
            is_own = is_own and kernel.is_invariant(form, loop.node, but_for=[loop.counter])
            is_own = is_own and not any(map(kernel.reads_memory, operands(form)))
            if not is_own or forms.setdefault(name, printed(form)) != printed(form):
                raise ObstacleError("the loop's iterations may use the same element", node)


def _total(kernel: Kernel, name: str, body: Node) -> _Total:
    updates = {each: op for each in all_statements(body) if (op := _update(kernel, name, each))}
    inner = {x for each in updates for x in walk(each) if x is not each}
    uses = sum(variables(each).count(name) for each in updates if each not in inner)
    declaration = kernel.declarations.get(name)
    dtype = declaration and kernel.dtype(declaration)
    is_a_number = dtype is not None and dtype.kind != "b" and dtype.name != "float16"
    if not is_a_number or len({*updates.values()}) != 1 or uses != variables(body).count(name):
        use = next(x for x in walk(body) if isinstance(x, c_ast.ID) and x.name == name)
        raise ObstacleError(f"each iteration needs the {name} of the one before", use)
    assert dtype is not None
    return _Total(name, dtype, next(iter(updates.values())))


def _update(kernel: Kernel, name: str, statement: Node) -> str:
    """The `op` of a total, if the statement adds a term to it and does nothing else with it."""
    if isinstance(statement, c_ast.If):
        return _conditional_update(kernel, name, statement)
    target = target_of(statement)
    if target is None or printed(target) != name:
        return ""
    value = new_value(statement)
    if variables(value).count(name) != 1 or not kernel.is_pure(value):
        return ""
    function = kernel.types.built_in_name(value)
    if function in _EXTREMES:
        is_direct = name in map(printed, arguments_of(value))
        return function if is_direct and kernel.dtype(value) == kernel.dtype(target) else ""
    # An integer that gets a float is rounded at each step.
    if kernel.is_integer(target) != kernel.is_integer(value):
        return ""
    return "+" if _adds_to(kernel, name, value) else ""


def _adds_to(kernel: Kernel, name: str, value: Node) -> bool:
    if kernel.types.built_in_name(value) in ("fma", "mad"):
        return _adds_to(kernel, name, arguments_of(value)[-1])
    if is_binary(value, "+", "-"):
        sides = [value.left, value.right] if value.op == "+" else [value.left]
        return any(_adds_to(kernel, name, side) for side in sides)
    return isinstance(value, c_ast.ID) and value.name == name


def _conditional_update(kernel: Kernel, name: str, branch: Node) -> str:
    body, test = without_pragmas(statements_of(branch.iftrue)), branch.cond
    if branch.iffalse or len(body) != 1 or not isinstance(body[0], c_ast.Assignment):
        return ""
    target, value = body[0].lvalue, body[0].rvalue
    if printed(target) != name or body[0].op != "=" or name in variables(value):
        return ""
    if kernel.dtype(target) != kernel.dtype(value) or not kernel.is_pure(value):
        return ""
    for op, mirrored in ((">", "<"), ("<", ">")):
        forms = (c_ast.BinaryOp(op, value, target), c_ast.BinaryOp(mirrored, target, value))
        if printed(test) in map(printed, forms):
            return op
    return ""


# Between the lanes of a vector


def with_vector_loops(kernel: Kernel, lanes: Lanes) -> Kernel:
    """Each innermost loop that allows it runs several iterations at once."""
    innermost = [x for x in kernel.loops if not has_inner_loop(x)]
    found = _independent_loops(kernel, innermost)

    def changed(node: Node) -> Node | None:
        return _on_vectors(kernel, *found[node], lanes) if node in found else None

    return kernel.with_body(substituted(each, changed) for each in kernel.body)


def _on_vectors(kernel: Kernel, loop: CountedLoop, totals: list[_Total], lanes: Lanes) -> Node:
    parts = {total.name: kernel.names.new(f"{total.name}_parts") for total in totals}
    seeds = {loop.counter: 1, **dict.fromkeys(parts)}
    body = Vectoriser(kernel, seeds, lanes, loop.body).statements(loop.body)
    body = statements_of(with_values(block(body), {x: c_ast.ID(y) for x, y in parts.items()}))
    before, after = [], []
    for total in totals:
        name, vector = parts[total.name], lanes.type_name(total.dtype)
        first = cast(str(Number(total.dtype)), total.first_part())
        before += code(f"{vector} {name} = $first;", first=first)
        values = [expression(f"{name}.s{lane:x}") for lane in range(lanes.count)]
        while len(values) > 1 and total.op == "+":
            values = [total.of_both(*values[at : at + 2]) for at in range(0, len(values), 2)]
        for value in values:
            after += code(f"{total.name} = $both;", both=total.of_both(c_ast.ID(total.name), value))
    return block([*before, *loop.in_steps(kernel, lanes.count, body), *after])


# Between the work-items of a group


@dataclass(frozen=True)
class _Team:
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


def with_teams(kernel: Kernel, axes: Sequence[GridAxis], size: int) -> Kernel:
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
    kernel = _with_team_loops(kernel, _Team(size, member, slot, step, prod(group), inside))
    return kernel.with_body([*code(text), *after_the_ids(kernel, [axis.id for axis in axes])])


def _with_team_loops(kernel: Kernel, team: _Team) -> Kernel:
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
    kernel: Kernel, loop: CountedLoop, totals: list[_Total], team: _Team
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
