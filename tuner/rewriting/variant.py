"""Applies one config's rewrites to one kernel, in their order. Start reading the rewriter here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from pycparser import c_ast

from tuner.clc.tree import Node, called_name, find, replaced, rewritten
from tuner.rewriting import grid, obstacles, promises, reading
from tuner.rewriting.access import is_along_a_row
from tuner.rewriting.clamping import clamped_places, with_stores_inside
from tuner.rewriting.comments import with_hints_outside
from tuner.rewriting.components import with_components
from tuner.rewriting.grid import Axis
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.merging import ONE_BY_ONE, merged
from tuner.rewriting.private_sum import with_private_sums
from tuner.rewriting.rewrites import ORDERS, Rewrites
from tuner.rewriting.split_loops import Team, with_shared_loops, with_vector_loops
from tuner.rewriting.staging import with_local_tiles
from tuner.rewriting.syntax import AXES, ObstacleError, block, code, number, variables
from tuner.rewriting.vector_values import Lanes
from tuner.rewriting.vectors import vectorised

_GROUP_ATTRIBUTE = re.compile(r"\b_*(reqd_work_group_size|work_group_size_hint)_*\s*\(")


@dataclass(frozen=True)
class OriginalLaunch:
    """What is known of a kernel's own launch when its source is made."""

    rank: int
    # The grid, rounded up to whole groups. If it is None, a new grid needs it as arguments.
    grid: tuple[int, ...] | None
    # None if the driver chooses it, or if it depends on the size.
    group: tuple[int, ...] | None
    # Whether the kernel's result may depend on its local size, so that its groups must stay.
    keeps_groups: bool = False
    # The integer arguments that are the same in each call, by their positions.
    constants: Mapping[int, int] = field(default_factory=dict)


def is_plain(kernel: Kernel) -> bool:
    try:
        obstacles.require_plain_code(kernel)
    except ObstacleError:
        return False
    return True


def prepared(kernel: Kernel) -> Kernel:
    """The normal form, as far as the kernel allows it."""
    kernel = reading.tidied(kernel)
    return reading.normalised(kernel) if is_plain(kernel) else kernel


def variant(kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes) -> Node:
    """The rewritten function. It raises `ObstacleError` if a rewrite's condition does not hold.

    `kernel` is `prepared`, and `lanes` has the width of `vector` or `vector_loop`.
    """
    kernel = kernel.with_own_names()
    _require_conditions(kernel, launch, rewrites)
    if rewrites.constant_sizes:
        kernel = promises.with_constants(kernel, launch.constants)
    if rewrites.private_sum:
        kernel = with_private_sums(kernel)
    if max(rewrites.vector, rewrites.vector_loop, rewrites.split_sum) > 1:
        kernel = with_components(kernel)
    parameters = kernel.parameters
    if rewrites.restrict:
        parameters = promises.with_restrict(kernel, shares_writes=rewrites.split_sum > 1).parameters
    if rewrites.unroll:
        kernel = promises.with_unrolling(kernel, rewrites.unroll)

    if not rewrites.changes_the_grid:
        kernel = _with_vector_loops(kernel, rewrites, lanes)
    elif launch.keeps_groups:
        kernel = _in_its_own_groups(kernel, launch, rewrites, lanes)
    else:
        kernel = _on_a_new_grid(kernel, launch, rewrites, lanes)
    kernel = kernel.with_parameters([*parameters, *kernel.parameters[len(parameters) :]])
    body = block([*kernel.outermost, *promises.with_dividing_hints(kernel).body])
    return replaced(kernel.function, body=with_hints_outside(grid.without_marks(body)))


def _require_conditions(kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites) -> None:
    """Those that hold for the whole kernel. Each rewrite checks its own as it goes."""
    moves_code = ["merge", "vector", "vector_loop", "split_sum", "local_memory", "private_sum"]
    is_moved = any(map(rewrites.uses, moves_code))
    if is_moved or rewrites.restrict or rewrites.changes_the_grid:
        obstacles.require_known_places(kernel)
    if is_moved or rewrites.restrict:
        obstacles.require_plain_code(kernel)
        obstacles.require_no_waiting(kernel)
    regroups = any(map(rewrites.uses, ["local_size", "swap_axes", "split_sum", "local_memory"]))
    if regroups or rewrites.clamp_edges or (rewrites.changes_the_grid and not launch.keeps_groups):
        use = obstacles.use_of_the_group(kernel)
        if use or launch.keeps_groups:
            what = f"calls {called_name(use)}" if called_name(use) else "has local memory"
            raise ObstacleError(f"it {what}, so it needs its own work-groups", use)


def _with_vector_loops(kernel: Kernel, rewrites: Rewrites, lanes: Lanes) -> Kernel:
    return with_vector_loops(kernel, lanes) if rewrites.vector_loop > 1 else kernel


def _axes(kernel: Kernel, rewrites: Rewrites, group: Sequence[int | None], word: str) -> list[Axis]:
    axes = []
    for at, length in enumerate(group):
        original = ORDERS[rewrites.swap_axes][at]
        place, first, end = (
            kernel.names.new(f"{x}_{AXES[original]}") for x in (word, "first", "end")
        )
        axes.append(
            Axis(
                number=at,
                original=original,
                place=place,
                first=first,
                end=end,
                group=length,
                merged=rewrites.merge[at],
                lanes=1 if at else rewrites.vector,
                is_strided=rewrites.strided[at],
            )
        )
    return axes


def _merged(kernel: Kernel, axes: Sequence[Axis], seeds: Sequence[str], lanes: Lanes) -> Kernel:
    """`seeds` has the variable of each axis in which merged work-items first differ."""
    if axes[0].lanes > 1:
        kernel = vectorised(kernel, axes[0].place, lanes)
    for axis, seed in zip(axes, seeds, strict=True):
        if axis.merged > 1:
            kernel = merged(kernel, seed, axis.merged, axis.step)
    return kernel


def _in_its_own_groups(
    kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes
) -> Kernel:
    group: list[int | None] = [None] * launch.rank
    if launch.group:
        group = [
            length // items for length, items in zip(launch.group, rewrites.items, strict=False)
        ]
    axes = _axes(kernel, rewrites, group, "local")
    kernel = _with_vector_loops(grid.with_smaller_groups(kernel, axes), rewrites, lanes)
    return _with_group(_merged(kernel, axes, [axis.place for axis in axes], lanes), group)


def _on_a_new_grid(
    kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes
) -> Kernel:
    group: list[int | None] = [None] * launch.rank
    if rewrites.local_x:
        group = [*rewrites.local[: launch.rank]]
    elif launch.group and not rewrites.local_by_driver:
        group = [*launch.group]
    axes = _axes(kernel, rewrites, group, "global")
    in_order = sorted(axes, key=lambda axis: axis.original)
    places = [axis.place for axis in in_order]

    if launch.grid:
        lengths = [*map(number, launch.grid)]
    else:
        names = [kernel.names.new(f"global_size_{letter}") for letter in AXES[: launch.rank]]
        added = code("".join(f"const int {name};" for name in names))
        kernel, lengths = (
            kernel.with_parameters([*kernel.parameters, *added]),
            [*map(c_ast.ID, names)],
        )
    kernel, ends = grid.with_places(kernel, places, lengths), lengths
    if is_plain(kernel):
        kernel, ends = grid.without_guards(kernel, places, lengths)
    ragged = [x for x in axes if not _divides(kernel, x, ends[x.original], launch)]
    top = [
        each
        for axis in axes
        for each in code(f"const int {axis.end} = $end;", end=ends[axis.original])
    ]
    original = kernel.body[len(places) :]

    if rewrites.split_sum > 1:
        kernel = _with_teams(kernel, axes, rewrites.split_sum)
        return kernel.with_body([*top, *kernel.body])
    for axis in axes:
        top += code(f"const int {axis.first} = $first;", first=axis.first_in_the_grid())
    if prod(rewrites.items) > 1 and not rewrites.local_tile:
        kernel = grid.with_agreements(kernel, places)
    seeds = [axis.place for axis in axes]
    if ragged and (rewrites.clamp_edges or rewrites.local_tile):
        seeds = [kernel.names.new(f"wanted_{AXES[axis.original]}") for axis in axes]
        inside = kernel.names.new("inside")
        kernel = with_stores_inside(kernel, inside)
        start = clamped_places(axes, ragged, seeds, inside, has_barriers=rewrites.local_tile > 0)
    else:
        start = grid.whole_or_one_by_one(axes, ragged)
    kernel = kernel.with_body([*top, *start, *kernel.body[len(places) :]])
    kernel = _merged(_with_vector_loops(kernel, rewrites, lanes), axes, seeds, lanes)
    if rewrites.local_tile:
        kernel = with_local_tiles(kernel, axes, rewrites.local_tile)

    body = kernel.body[len(top) :]
    if any(jump.name == ONE_BY_ONE for jump in find(block(body), c_ast.Goto)):
        body = [block(body), *grid.one_by_one(axes, original, kernel)]
    used = {name for each in body for name in variables(each)}
    return _with_group(kernel.with_body([*(x for x in top if x.name in used), *body]), group)


def _divides(kernel: Kernel, axis: Axis, end: Node, launch: OriginalLaunch) -> bool:
    """Whether the new grid ends just where the work ends."""
    if launch.grid is None or axis.group is None:
        return False
    length = launch.grid[axis.original]
    return kernel.types.value(end) == length and length % (axis.group * axis.count) == 0


def _with_teams(kernel: Kernel, axes: Sequence[Axis], size: int) -> Kernel:
    """Along x, each original work-item becomes a team of so many."""
    group = [axis.group or 1 for axis in axes]
    member, slot, inside = map(kernel.names.new, ("member", "slot", "inside"))
    # Neighbours in the group should read neighbours in memory.
    if is_along_a_row(kernel, axes[0].place):
        own, in_team, step = f"(int)get_local_id(0) / {size}", f"get_local_id(0) % {size}", 1
    else:
        own, in_team = f"(int)get_local_id(0) % {group[0]}", f"get_local_id(0) / {group[0]}"
        step = group[0]
    text = f"const int {axes[0].place} = (int)get_group_id(0) * {group[0]} + {own};"
    group[0] *= size
    in_group = "get_local_id(0)"
    for axis in axes[1:]:
        text += f"const int {axis.place} = get_global_id({axis.number});"
        in_group += f" + get_local_id({axis.number}) * {prod(group[: axis.number])}"
    text += f"const int {member} = {in_team}; const int {slot} = {in_group};"
    text += f"const int {inside} = {' && '.join(f'{x.place} < {x.end}' for x in axes)};"
    kernel = with_shared_loops(kernel, Team(size, member, slot, step, prod(group), inside))
    return _with_group(kernel.with_body([*code(text), *kernel.body[len(axes) :]]), group)


def _with_group(kernel: Kernel, group: Sequence[int | None]) -> Kernel:
    """Replaces the attributes about the local size."""
    declaration = rewritten(kernel.function.decl, without_group_attributes)
    if None not in group:
        lengths = ", ".join(map(str, [*group, 1, 1][:3]))
        attribute = f"__attribute__((reqd_work_group_size({lengths})))"
        declaration = replaced(declaration, funcspec=[*declaration.funcspec, attribute])
    return replace(kernel, function=replaced(kernel.function, decl=declaration))


def without_group_attributes(node: Node) -> Node:
    if quals := getattr(node, "quals", None):
        node = replaced(node, quals=[word for word in quals if not _GROUP_ATTRIBUTE.search(word)])
    if isinstance(node, c_ast.Attribute) and _GROUP_ATTRIBUTE.search(node.name):
        return replaced(node, name="")
    return node
