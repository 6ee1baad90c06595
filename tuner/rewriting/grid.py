"""Lays the original work-items onto another grid, and keeps the edges of that grid right.

A variant runs exactly the work-items that the original launch ran, whatever its own grid is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import (
    assignable,
    block,
    call,
    cast,
    code,
    expression,
    joined,
    number,
    plus,
    replaced,
    substituted,
    with_bodies,
)
from tuner.clc.pragmas import as_remainder, comment, without_pragmas
from tuner.clc.printing import printed
from tuner.clc.tree import (
    COMPARISONS,
    LOOPS,
    MIRRORED,
    Node,
    called_name,
    declared,
    escaping_jumps,
    find,
    is_binary,
    is_simple,
    operands,
    statements_of,
    terms,
    variables,
    walk,
)
from tuner.clc.types import INT, UINT, Array, Number, has_floats, usual_dtype
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.merging import ONE_BY_ONE
from tuner.rewriting.obstacles import axis_of
from tuner.rewriting.rewrites import AXES
from tuner.rewriting.strides import AGREED, Strides


@dataclass(frozen=True)
class GridAxis:
    """One axis of the new grid."""

    # Its number in the new launch, and in the original one.
    number: int
    original: int
    # The variables with an original work-item's id, the first of those merged, and their end.
    id: str
    first: str
    end: str
    # The work-items in a group. None if only the launch tells.
    group: int | None
    # Each work-item takes `merged` pieces of `lanes` adjacent ones.
    merged: int
    lanes: int
    is_strided: bool

    @property
    def step(self) -> Node:
        """From one piece to the next."""
        if not self.is_strided:
            return number(self.lanes)
        if self.group:
            return number(self.group * self.lanes)
        return _times(expression(f"(int)get_local_size({self.number})"), self.lanes)

    @property
    def count(self) -> int:
        return self.merged * self.lanes

    def first_in_its_group(self) -> Node:
        local_id = expression(f"(int)get_local_id({self.number})")
        return _times(local_id, self.lanes if self.is_strided else self.count)

    def first_in_the_grid(self) -> Node:
        if not self.is_strided:
            return _times(expression(f"(int)get_global_id({self.number})"), self.count)
        # The group's id would not do, because a driver may make the last group smaller.
        before = expression(f"(int)(get_global_id({self.number}) - get_local_id({self.number}))")
        start = _times(before, self.count)
        return c_ast.BinaryOp("+", start, self.first_in_its_group())

    def last(self) -> Node:
        """The id of the last work-item that is merged."""
        pieces = _times(self.step, self.merged - 1)
        if isinstance(pieces, c_ast.Constant):
            return plus(c_ast.ID(self.first), int(pieces.value) + self.lanes - 1)
        return plus(c_ast.BinaryOp("+", c_ast.ID(self.first), pieces), self.lanes - 1)


def _times(node: Node, factor: int) -> Node:
    if factor == 0:
        return number(0)
    if isinstance(node, c_ast.Constant):
        return number(int(node.value) * factor)
    return node if factor == 1 else c_ast.BinaryOp("*", node, number(factor))


def _replacing(kernel: Kernel, values: dict[tuple[str, int | None], Node]) -> Kernel:
    """Puts these values, which are ints, in place of calls such as `get_global_id(0)`."""

    def value_of(node: Node) -> Node | None:
        return values.get((called_name(node), axis_of(kernel, node))) if called_name(node) else None

    def changed(node: Node) -> Node | None:
        if (value := value_of(node)) is not None:
            return cast("size_t", value)
        is_declaration = isinstance(node, c_ast.Decl) and node.init
        if is_declaration and kernel.dtype(node) in (INT, UINT) and (value := value_of(node.init)):
            return replaced(node, init=value)
        return None

    return kernel.with_body(substituted(each, changed) for each in kernel.body)


def with_id_variables(kernel: Kernel, ids: Sequence[str], lengths: Sequence[Node]) -> Kernel:
    """The kernel asks the variables `ids` where it is. `lengths` are the original grid's."""
    values: dict[tuple[str, int | None], Node] = {}
    for axis, (item_id, length) in enumerate(zip(ids, lengths, strict=True)):
        values["get_global_id", axis] = c_ast.ID(item_id)
        values["get_global_size", axis] = length
    kernel = _replacing(kernel, values)
    # For now, the analyses only need their types.
    first = code("".join(f"const int {item_id} = get_global_id(0);" for item_id in ids))
    return kernel.with_body([*first, *kernel.body])


def after_the_ids(kernel: Kernel, ids: Sequence[str]) -> list[Node]:
    """The statements without those that `with_id_variables` put in front."""
    return kernel.body[len(ids) :]


def without_guards(
    kernel: Kernel, ids: Sequence[str], lengths: Sequence[Node]
) -> tuple[Kernel, list[Node]]:
    """Turns `if (x < width)` around the rest of the kernel into the end of that axis."""
    ends = [*lengths]
    while statements := without_pragmas(kernel.body):
        *before, guard = statements
        is_idle = all(isinstance(x, c_ast.Decl) and kernel.is_pure(x) for x in before)
        if not (is_idle and isinstance(guard, c_ast.If) and guard.iffalse is None):
            break
        if not kernel.is_pure(guard.cond):
            break
        rest = []
        for test in terms("&&", guard.cond):
            if bound := _upper_bound(kernel, test, ids):
                axis, limit = bound
                ends[axis] = _lesser(kernel, ends[axis], limit)
            else:
                rest.append(test)
        at = kernel.body.index(guard)
        if rest:
            guard = replaced(guard, cond=joined("&&", rest))
            return kernel.with_body([*kernel.body[:at], guard]), ends
        kernel = kernel.with_body([*kernel.body[:at], *statements_of(guard.iftrue)])
    return kernel, ends


def _upper_bound(kernel: Kernel, test: Node, ids: Sequence[str]) -> tuple[int, Node] | None:
    """For `item_id < limit`: the axis, and the limit in the type of the comparison."""
    if not is_binary(test, *COMPARISONS):
        return None
    among = kernel.definitions.keys() - {*ids}
    sides = ((test.op, test.left, test.right), (MIRRORED[test.op], test.right, test.left))
    for op, item_id, limit in sides:
        id_dtype, limit_dtype = kernel.dtype(item_id), kernel.dtype(limit)
        if op != "<" or id_dtype is None or limit_dtype is None:
            continue
        common = usual_dtype(id_dtype, limit_dtype)
        item_id, written = kernel.expanded(item_id, among), kernel.expanded(limit, among)
        while isinstance(item_id, c_ast.Cast) and _holds_an_id(kernel, item_id):
            item_id = item_id.expr
        # The limit moves to the top, so it must be known there, and be safe to compute.
        is_known = kernel.declarations.keys().isdisjoint(variables(written))
        is_safe = not (kernel.may_fault(written) or any(map(called_name, walk(written))))
        if printed(item_id) in ids and common.kind != "f" and is_known and is_safe:
            typed = written if common == limit_dtype else cast(str(Number(common)), written)
            return ids.index(item_id.name), typed
    return None


def _holds_an_id(kernel: Kernel, node: Node) -> bool:
    dtype = kernel.dtype(node)
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize >= 4


def _lesser(kernel: Kernel, end: Node, limit: Node) -> Node:
    known_end, known_limit = kernel.types.value(end), kernel.types.value(limit)
    if known_end is not None and known_limit is not None:
        return number(max(min(known_end, known_limit), 0))
    name = str(kernel.types.of(limit))
    if name == "int":
        return call("min", end, limit)
    text = f"(int)clamp($limit, ({name})0, ({name})max($end, 0))"
    return expression(text, limit=limit, end=end)


def with_agreement_marks(kernel: Kernel, ids: Sequence[str]) -> Kernel:
    """Marks the branches that most neighbours take together, such as one for an image's border.

    Work-items can only start again one by one while they have changed no memory.
    """
    strides = Strides(kernel, dict.fromkeys(ids))
    among = kernel.definitions.keys() - {*ids}

    def goes_by_id(test: Node) -> bool:
        written = kernel.expanded(test, among)
        if (kernel.declarations.keys() - {*ids}) & {*variables(written)}:
            return False
        # A pattern such as `x % 2` differs between all neighbours.
        patterns = (x for x in find(written, c_ast.BinaryOp) if x.op in ("%", "&"))
        is_pattern = any(0 < (kernel.types.value(x.right) or 0) <= 16 for x in patterns)
        return kernel.is_pure(written) and not (is_pattern or kernel.reads_memory(written))

    def marked(statements: list[Node]) -> list[Node]:
        result = []
        for at, node in enumerate(statements):
            if isinstance(node, c_ast.If) and goes_by_id(node.cond):
                if strides.varies(node.cond):
                    node = replaced(node, cond=call(AGREED, node.cond))
                node = with_bodies(node, marked)
            elif isinstance(node, c_ast.Compound):
                node = with_bodies(node, marked)
            result.append(node)
            if kernel.memory_written(statements[at]):
                return [*result, *statements[at + 1 :]]
        return result

    return kernel.with_body(marked(kernel.body))


def without_marks(node: Node) -> Node:
    return substituted(node, lambda x: operands(x)[0] if called_name(x) == AGREED else None)


def whole_or_one_by_one(axes: Sequence[GridAxis], ragged: Sequence[GridAxis]) -> list[Node]:
    """The start of a variant that leaves the edges to `one_by_one`. `ragged` axes have an edge."""
    statements = []
    if ragged:
        outside = joined("||", (c_ast.BinaryOp(">=", x.last(), c_ast.ID(x.end)) for x in ragged))
        way_out = f"goto {ONE_BY_ONE}" if any(axis.count > 1 for axis in ragged) else "return"
        statements += code(f"if ($outside) {{ {way_out}; }}", outside=outside)
    return [*statements, *code("".join(f"const int {x.id} = {x.first};" for x in axes))]


def one_by_one(axes: Sequence[GridAxis], body: list[Node], kernel: Kernel) -> list[Node]:
    """Runs the original statements for each of the merged work-items that is inside the grid."""
    ids, loops = [], []
    for axis in axes:
        item_id: Node = c_ast.ID(axis.first)
        levels = [(axis.lanes, number(1), "lane"), (axis.merged, axis.step, "item")]
        for count, step, word in levels:
            if count > 1:
                counter = kernel.names.new(f"{word}_{AXES[axis.original]}")
                loops.append(f"for (int {counter} = 0; {counter} < {count}; {counter}++)")
                offset: Node = c_ast.ID(counter)
                if printed(step) != "1":
                    offset = c_ast.BinaryOp("*", offset, step)
                item_id = c_ast.BinaryOp("+", item_id, offset)
        ids += code(f"const int {axis.id} = $item_id;", item_id=item_id)
    inside = " && ".join(f"{axis.id} < {axis.end}" for axis in axes)
    statements = [*ids, *code(f"if ({inside}) {{ $body; }}", body=as_remainder(body))]
    for loop in loops:
        statements = code(f"{loop} {{ $body; }}", body=[c_ast.Pragma("unroll 1"), *statements])
    # A CPU would spend as long on the loops of an idle work-item as on real work.
    has_work = " && ".join(f"{axis.first} < {axis.end}" for axis in axes)
    statements = code(f"if ({has_work}) {{ $loops; }}", loops=statements)
    note = comment("At an edge, or where they take different branches, work-items run one by one.")
    return [c_ast.Return(None), note, c_ast.Label(ONE_BY_ONE, block(statements))]


def with_smaller_groups(kernel: Kernel, axes: Sequence[GridAxis]) -> Kernel:
    """For a kernel that works as a group. Each group does the same work with fewer work-items."""
    values: dict[tuple[str, int | None], Node] = {}
    first = []
    for axis in axes:
        at = axis.number
        length = number(axis.group) if axis.group else expression(f"(int)get_local_size({at})")
        length = _times(length, axis.count)
        start = expression(f"(int)get_group_id({at}) * $length", length=length)
        values["get_local_id", at] = c_ast.ID(axis.id)
        values["get_local_size", at] = length
        values["get_global_id", at] = c_ast.BinaryOp("+", start, c_ast.ID(axis.id))
        new_length = expression(f"(int)get_global_size({at})")
        values["get_global_size", at] = _times(new_length, axis.count)
        first += code(f"const int {axis.id} = $first;", first=axis.first_in_its_group())
    kernel = _replacing(kernel, values)
    return kernel.with_body([*first, *kernel.body])


# Edges without branches: a work-item past the edge repeats the last one, and stores nothing.
#
# So all work-items of a group stay together, which barriers need. Such a stand-in makes only loads
# that the last work-item makes too. It must not even read memory that the kernel writes, so what
# comes from there is used only under `if (inside)`, or in arithmetic that cannot go wrong.


def clamped_ids(
    axes: Sequence[GridAxis],
    ragged: Sequence[GridAxis],
    wanted: Sequence[str],
    inside: str,
    has_barriers: bool,
) -> list[Node]:
    """The start of a clamped variant. `wanted` has the variables with the ids before clamping."""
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
        empty.init = number(0)
    return [empty, *code(f"if ({test}) {{ {node.name} = $value; }}", value=node.init)]


def with_stores_inside(kernel: Kernel, inside: str) -> Kernel:
    """Guards the stores with `if (inside)`. Raises if a whole loop would need that guard."""
    guard = _StoreGuard(kernel, inside)
    # A loop carries values back to its start.
    while True:
        before, body = {*guard.unset}, guard.statements(kernel.body)
        if guard.unset == before:
            return kernel.with_body(body)


class _StoreGuard:
    def __init__(self, kernel: Kernel, inside: str) -> None:
        self._kernel, self._inside = kernel, inside
        # The variables that have no true value in a stand-in.
        self.unset: set[str] = set()

    def statements(self, nodes: list[Node]) -> list[Node]:
        return [new for node in nodes for new in self._statement(node)]

    def _statement(self, node: Node) -> list[Node]:
        kernel, unset = self._kernel, self.unset
        if isinstance(node, c_ast.Pragma | c_ast.Break | c_ast.Continue):
            return [node]
        if isinstance(node, (c_ast.Compound, c_ast.If, *LOOPS)):
            header = [part for x in ("init", "cond", "next") if (part := getattr(node, x, None))]
            uses = {name for part in header for name in variables(part)}
            if unset.isdisjoint(uses) and all(map(self._suits_a_stand_in, header)):
                return [with_bodies(node, self.statements)]
        elif is_simple(node) and self._suits_a_stand_in(node):
            if unset & {*variables(node)}:
                unset.update(kernel.assigned(node), declared(node))
            return [node]
        if loops := find(node, *LOOPS):
            raise ObstacleError("a whole loop would have to run inside the edge", loops[0])
        unset.update(kernel.assigned(node), declared(node))
        if not kernel.is_pure(node) and kernel.escaped:
            raise ObstacleError("a pointer may lead to a private variable", node)
        return only_if(kernel, self._inside, node)

    def _suits_a_stand_in(self, node: Node) -> bool:
        kernel = self._kernel
        return not kernel.uses_written_memory(node) and _uses_harmlessly(kernel, node, self.unset)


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
            cannot_trap = has_floats(c_type) or node.op[0] in "=+-*"
            is_harmless = isinstance(c_type, Number) and cannot_trap
        case _:
            is_harmless = kernel.types.built_in_name(node) in built_ins.ON_FLOATS
    return is_harmless and all(_uses_harmlessly(kernel, each, unset) for each in operands(node))
