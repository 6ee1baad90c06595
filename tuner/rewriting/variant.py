"""Applies one config's rewrites to one kernel, in their order. Start reading the rewriter here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from pycparser import c_ast

from tuner.clc.editing import block, code, number, replaced, rewritten
from tuner.clc.pragmas import with_hints_outside
from tuner.clc.tree import Node, called_name, find, variables
from tuner.rewriting import grid, obstacles, promises
from tuner.rewriting.components import with_components
from tuner.rewriting.grid import GridAxis
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.launches import new_group, smaller_group
from tuner.rewriting.local_memory import with_local_tiles
from tuner.rewriting.loops import with_private_sums
from tuner.rewriting.merging import ONE_BY_ONE, merged
from tuner.rewriting.rewrites import AXES, ORDERS, Rewrites
from tuner.rewriting.split_loops import with_teams, with_vector_loops
from tuner.rewriting.vector_values import Lanes
from tuner.rewriting.vectors import vectorised

_GROUP_ATTRIBUTE = re.compile(r"\b_*(reqd_work_group_size|work_group_size_hint)_*\s*\(")
_MOVING_CODE = ("merge", "vector", "vector_loop", "split_sum", "local_memory", "private_sum")
_REGROUPING = ("local_size", "swap_axes", "split_sum", "local_memory", "clamp_edges")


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


def variant(kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes) -> Node:
    """The rewritten function. It raises `ObstacleError` if a rewrite's condition does not hold.

    `lanes` has the width of `vector` or `vector_loop`.
    """
    kernel = kernel.with_own_names()
    _require_conditions(kernel, launch, rewrites)
    if rewrites.constant_sizes:
        kernel = promises.with_constants(kernel, launch.constants)
    if rewrites.private_sum:
        kernel = with_private_sums(kernel)
    if max(rewrites.vector, rewrites.vector_loop, rewrites.split_sum) > 1:
        kernel = with_components(kernel)
    if rewrites.restrict:
        kernel = promises.with_restrict(kernel, shares_writes=rewrites.split_sum > 1)
    if rewrites.unroll:
        kernel = promises.with_unrolling(kernel, rewrites.unroll)

    if not rewrites.changes_the_grid:
        kernel = _with_vector_loops(kernel, rewrites, lanes)
    elif launch.keeps_groups:
        kernel = _in_its_own_groups(kernel, launch, rewrites, lanes)
    else:
        kernel = _on_a_new_grid(kernel, launch, rewrites, lanes)
    body = block([*kernel.outermost, *promises.with_modest_hints(kernel).body])
    return replaced(kernel.function, body=with_hints_outside(grid.without_marks(body)))


def _require_conditions(kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites) -> None:
    """Raises unless the conditions on the whole kernel hold. Each rewrite checks the others."""
    moves_code = any(map(rewrites.uses, _MOVING_CODE))
    if moves_code or rewrites.restrict or rewrites.changes_the_grid:
        obstacles.require_known_ids(kernel)
    if moves_code or rewrites.restrict:
        obstacles.require_analysable(kernel)
        obstacles.require_no_waiting(kernel)
    regroups = any(map(rewrites.uses, _REGROUPING))
    if regroups or (rewrites.changes_the_grid and not launch.keeps_groups):
        use = obstacles.use_of_the_group(kernel)
        if use or launch.keeps_groups:
            what = f"calls {called_name(use)}" if called_name(use) else "has local memory"
            raise ObstacleError(f"it {what}, so it needs its own work-groups", use)


def _with_vector_loops(kernel: Kernel, rewrites: Rewrites, lanes: Lanes) -> Kernel:
    return with_vector_loops(kernel, lanes) if rewrites.vector_loop > 1 else kernel


def _axes(
    kernel: Kernel, rewrites: Rewrites, rank: int, group: Sequence[int] | None, word: str
) -> list[GridAxis]:
    axes = []
    for at, original in enumerate(ORDERS[rewrites.swap_axes][:rank]):
        letter = AXES[original]
        axes.append(
            GridAxis(
                number=at,
                original=original,
                id=kernel.names.new(f"{word}_{letter}"),
                first=kernel.names.new(f"first_{letter}"),
                end=kernel.names.new(f"end_{letter}"),
                group=group[at] if group else None,
                merged=rewrites.merge[at],
                lanes=1 if at else rewrites.vector,
                is_strided=rewrites.strided[at],
            )
        )
    return axes


def _merged(kernel: Kernel, axes: Sequence[GridAxis], seeds: Sequence[str], lanes: Lanes) -> Kernel:
    """`seeds` has the variable of each axis in which merged work-items first differ."""
    if axes[0].lanes > 1:
        kernel = vectorised(kernel, axes[0].id, lanes)
    for axis, seed in zip(axes, seeds, strict=True):
        if axis.merged > 1:
            kernel = merged(kernel, seed, axis.merged, axis.step)
    return kernel


def _in_its_own_groups(
    kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes
) -> Kernel:
    group = smaller_group(rewrites, launch.group) if launch.group else None
    axes = _axes(kernel, rewrites, launch.rank, group, "local")
    kernel = _with_vector_loops(grid.with_smaller_groups(kernel, axes), rewrites, lanes)
    return _with_group(_merged(kernel, axes, [axis.id for axis in axes], lanes), group)


def _on_a_new_grid(
    kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, lanes: Lanes
) -> Kernel:
    group = new_group(launch.rank, rewrites, launch.group)
    axes = _axes(kernel, rewrites, launch.rank, group, "global")
    ids = [axis.id for axis in sorted(axes, key=lambda axis: axis.original)]
    kernel, ends = _with_grid_lengths(kernel, launch)
    kernel = grid.with_id_variables(kernel, ids, ends)
    if obstacles.is_analysable(kernel):
        kernel, ends = grid.without_guards(kernel, ids, ends)

    # The variables that say where a work-item's work starts and ends.
    limits = []
    for axis in axes:
        limits += code(f"const int {axis.end} = $end;", end=ends[axis.original])
        limits += code(f"const int {axis.first} = $first;", first=axis.first_in_the_grid())
    if rewrites.split_sum > 1:
        kernel = with_teams(kernel, axes, rewrites.split_sum)
        body = kernel.body
    else:
        ragged = [axis for axis in axes if not _divides(kernel, axis, ends[axis.original], launch)]
        original = grid.after_the_ids(kernel, ids)
        kernel = _with_merged_items(kernel, axes, ragged, limits, rewrites, lanes)
        body = kernel.body[len(limits) :]
        if any(jump.name == ONE_BY_ONE for jump in find(block(body), c_ast.Goto)):
            body = [block(body), *grid.one_by_one(axes, original, kernel)]
    used = {*variables(block(body))}
    return _with_group(kernel.with_body([*(x for x in limits if x.name in used), *body]), group)


def _with_grid_lengths(kernel: Kernel, launch: OriginalLaunch) -> tuple[Kernel, list[Node]]:
    """The original grid: as numbers, or else as new arguments."""
    if launch.grid:
        return kernel, [*map(number, launch.grid)]
    names = [kernel.names.new(f"global_size_{letter}") for letter in AXES[: launch.rank]]
    added = code("".join(f"const int {name};" for name in names))
    return kernel.with_parameters([*kernel.parameters, *added]), [*map(c_ast.ID, names)]


def _divides(kernel: Kernel, axis: GridAxis, end: Node, launch: OriginalLaunch) -> bool:
    """Whether the new grid ends just where the work ends."""
    if launch.grid is None or axis.group is None:
        return False
    length = launch.grid[axis.original]
    return kernel.types.value(end) == length and length % (axis.group * axis.count) == 0


def _with_merged_items(
    kernel: Kernel,
    axes: Sequence[GridAxis],
    ragged: Sequence[GridAxis],
    limits: list[Node],
    rewrites: Rewrites,
    lanes: Lanes,
) -> Kernel:
    """`ragged` has the axes on which work-items may lie past the edge. `limits` stay in front."""
    ids = seeds = [axis.id for axis in axes]
    if prod(rewrites.items) > 1 and not rewrites.local_tile:
        kernel = grid.with_agreement_marks(kernel, ids)
    if ragged and (rewrites.clamp_edges or rewrites.local_tile):
        seeds = [kernel.names.new(f"wanted_{AXES[axis.original]}") for axis in axes]
        inside = kernel.names.new("inside")
        kernel = grid.with_stores_inside(kernel, inside)
        start = grid.clamped_ids(axes, ragged, seeds, inside, has_barriers=rewrites.local_tile > 0)
    else:
        start = grid.whole_or_one_by_one(axes, ragged)
    kernel = kernel.with_body([*limits, *start, *grid.after_the_ids(kernel, ids)])
    kernel = _merged(_with_vector_loops(kernel, rewrites, lanes), axes, seeds, lanes)
    return with_local_tiles(kernel, axes, rewrites.local_tile) if rewrites.local_tile else kernel


def _with_group(kernel: Kernel, group: Sequence[int] | None) -> Kernel:
    """Replaces the attributes about the local size."""
    declaration = rewritten(kernel.function.decl, _without_group_attributes)
    if group:
        lengths = ", ".join(map(str, [*group, 1, 1][:3]))
        attribute = f"__attribute__((reqd_work_group_size({lengths})))"
        declaration = replaced(declaration, funcspec=[*declaration.funcspec, attribute])
    return replace(kernel, function=replaced(kernel.function, decl=declaration))


def _without_group_attributes(node: Node) -> Node:
    if quals := getattr(node, "quals", None):
        node = replaced(node, quals=[word for word in quals if not _GROUP_ATTRIBUTE.search(word)])
    if isinstance(node, c_ast.Attribute) and _GROUP_ATTRIBUTE.search(node.name):
        return replaced(node, name="")
    return node
