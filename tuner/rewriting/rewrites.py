"""The parameters of the rewriter: their names, their values, and which of them go together."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression
from tuner.trial import Value

# Each rewrite that a user can list, with its parameters.
REWRITES = {
    "local_size": ("local_x", "local_y", "local_z", "local_by_driver"),
    "merge": ("merge_x", "merge_y", "merge_z", "strided_x", "strided_y", "strided_z"),
    "vector": ("vector",),
    "vector_loop": ("vector_loop",),
    "swap_axes": ("swap_axes",),
    "split_sum": ("split_sum",),
    "local_memory": ("local_tile",),
    "clamp_edges": ("clamp_edges",),
    "restrict": ("restrict",),
    "constant_sizes": ("constant_sizes",),
    "private_sum": ("private_sum",),
    "unroll": ("unroll",),
}
# The rewrites that change the launch.
GRID_REWRITES = ("local_size", "merge", "vector", "swap_axes", "split_sum", "local_memory")
AXES = "xyz"
# For each swap, the original axis that each axis of the new grid stands for.
ORDERS = {"none": (0, 1, 2), "xy": (1, 0, 2), "xz": (2, 1, 0)}
# A user can list this too. It is a compiler option, and changes no kernel's source.
FAST_MATH = "fast_math"

# The nodes of a kernel, times the work-items that are merged. More takes too long to compile.
_MOST_MERGED_NODES = 12_000
_MOST_MERGED = 128
# PoCL keeps the variables of a whole group on one thread's stack. So on a CPU, a group may stand
# for only so many original work-items.
_MOST_IN_A_GROUP = 2**14


@dataclass(frozen=True)
class Rewrites:
    """One kernel's part of a config. The defaults leave it as it was written.

    The axes x, y and z are those of the new grid, after any swap.
    """

    # With 0, the launch keeps its own local size.
    local_x: int = 0
    local_y: int = 0
    local_z: int = 0
    local_by_driver: bool = False
    merge_x: int = 1
    merge_y: int = 1
    merge_z: int = 1
    strided_x: bool = False
    strided_y: bool = False
    strided_z: bool = False
    vector: int = 1
    vector_loop: int = 1
    swap_axes: str = "none"
    split_sum: int = 1
    local_tile: int = 0
    clamp_edges: bool = False
    restrict: bool = False
    constant_sizes: bool = False
    private_sum: bool = False
    # With 0, the compiler decides.
    unroll: int = 0

    @property
    def local(self) -> tuple[int, int, int]:
        return self.local_x, self.local_y, self.local_z

    @property
    def merge(self) -> tuple[int, int, int]:
        return self.merge_x, self.merge_y, self.merge_z

    @property
    def strided(self) -> tuple[bool, bool, bool]:
        return self.strided_x, self.strided_y, self.strided_z

    @property
    def items(self) -> tuple[int, int, int]:
        """How many original work-items each new one takes, along each axis."""
        return self.merge_x * self.vector, self.merge_y, self.merge_z

    def uses(self, rewrite: str) -> bool:
        return any(getattr(self, name) != OFF[name] for name in REWRITES[rewrite])

    @property
    def changes_the_grid(self) -> bool:
        return any(map(self.uses, GRID_REWRITES))

    def without(self, rewrite: str) -> "Rewrites":
        return replace(self, **{name: OFF[name] for name in REWRITES[rewrite]}).tidied()

    def tidied(self) -> "Rewrites":
        """Without the settings that have no effect."""
        return replace(
            self,
            strided_x=self.strided_x and self.merge_x > 1,
            strided_y=self.strided_y and self.merge_y > 1,
            strided_z=self.strided_z and self.merge_z > 1,
            clamp_edges=self.clamp_edges and max(self.items) > 1,
        )


OFF: dict[str, Any] = {field.name: field.default for field in fields(Rewrites)}


def values_of(name: str, rank: int) -> tuple[Value, ...]:
    """A parameter's values on a grid of so many axes. The first one turns it off."""
    axis = name.rpartition("_")[2]
    if axis in ("x", "y", "z") and AXES.index(axis) >= rank:
        return (OFF[name],)
    if name in ("local_x", "local_y", "local_z"):
        most = {"x": 1024 if rank == 1 else 256, "y": 32, "z": 16}[axis]
        return (0, *(2**power for power in range(most.bit_length())))
    listed: dict[str, tuple[Value, ...]] = {
        "merge_x": (1, 2, 4, 8, 16),
        "merge_y": (1, 2, 4, 6, 8, 16),
        "merge_z": (1, 2, 4, 8),
        "vector": (1, 2, 4, 8, 16),
        "vector_loop": (1, 4, 8, 16),
        "swap_axes": tuple(ORDERS)[:rank],
        "split_sum": (1, 4, 8, 16, 32, 64, 128, 256),
        "local_tile": (0, 8, 16, 32, 64, 256),
        "unroll": (0, 1, 2, 4, 8, 16),
    }
    return listed.get(name, (False, True))


def allowed_rewrites(rewrite: bool | Sequence[str]) -> list[str]:
    """From the argument `rewrite` of a space, which is not false."""
    if isinstance(rewrite, str):
        rewrite = [rewrite]
    listed = [*rewrite] if isinstance(rewrite, Iterable) else ["all"]
    known = [*REWRITES, FAST_MATH, "all"]
    for name in listed:
        if name not in known:
            raise RequestError(f"{name!r} is no rewrite. {suggestion(name, known)}")
    return [*listed, *REWRITES] if "all" in listed else listed


# Which rewrites go together


# Each rule takes the parameters that it names. A parameter that the kernel lacks is off.
_RULES: dict[str, Callable[..., bool]] = {
    "local_by_driver excludes local_x": lambda local_x, local_by_driver: (
        local_x == 0 or not local_by_driver
    ),
    "strided_x needs merge_x": lambda merge_x, strided_x: merge_x > 1 or not strided_x,
    "strided_y needs merge_y": lambda merge_y, strided_y: merge_y > 1 or not strided_y,
    "strided_z needs merge_z": lambda merge_z, strided_z: merge_z > 1 or not strided_z,
    "only one of vector, vector_loop, split_sum and local_tile is on": (
        lambda vector, vector_loop, split_sum, local_tile: (
            (vector > 1) + (vector_loop > 1) + (split_sum > 1) + (local_tile > 0) <= 1
        )
    ),
    "split_sum and local_tile need local_x": lambda split_sum, local_tile, local_x: (
        local_x > 0 or (split_sum == 1 and local_tile == 0)
    ),
    "split_sum excludes merging": lambda split_sum, merge_x, merge_y, merge_z: (
        split_sum == 1 or merge_x * merge_y * merge_z == 1
    ),
    "split_sum and local_tile exclude clamp_edges": lambda clamp_edges, split_sum, local_tile: (
        not clamp_edges or (split_sum == 1 and local_tile == 0)
    ),
    "clamp_edges needs merging or vector": lambda clamp_edges, merge_x, merge_y, merge_z, vector: (
        not clamp_edges or merge_x * merge_y * merge_z * vector > 1
    ),
}


def constraints_of(
    names: Mapping[str, str], nodes: int, needs_private_sum: Collection[str], group_size: int | None
) -> Iterator[Expression]:
    """`names` has the space's name for each parameter of a kernel with so many nodes.

    `group_size` is that of the kernel's own launch, or None if the driver chooses it.
    """
    most = min(max(_MOST_MERGED_NODES // nodes, 4), _MOST_MERGED)

    def is_small(merge_x: int, merge_y: int, merge_z: int, vector: int, vector_loop: int) -> bool:
        # A wide vector takes several registers, and code for each lane where it cannot be whole.
        vector_cost = 1 + vector * vector_loop // 8
        return merge_x * merge_y * merge_z * vector_cost <= most

    def fits_the_stack(
        local_x: int,
        local_y: int,
        local_z: int,
        local_by_driver: bool,
        merge_x: int,
        merge_y: int,
        merge_z: int,
        vector: int,
        vector_loop: int,
        device: Any,
    ) -> bool:
        items = merge_x * merge_y * merge_z * vector * vector_loop
        if device.kind != "cpu" or items == 1:
            return True
        if local_x:
            return items * local_x * max(local_y, 1) * max(local_z, 1) <= _MOST_IN_A_GROUP
        # The driver may choose its largest group at a size that no search has tried.
        size = device.max_group_size if local_by_driver or group_size is None else group_size
        return bool(items * size <= _MOST_IN_A_GROUP)

    names = {**names, "device": "device"}
    rules = dict(_RULES)
    rules["the merged kernel stays small"] = is_small
    rules["a group fits a CPU's stack (state a small enough local_x)"] = fits_the_stack
    for text, rule in rules.items():
        wanted = inspect.signature(rule).parameters
        present = [field for field in wanted if field in names]
        lacking = {field: OFF[field] for field in wanted if field not in names}
        if present:
            needs = [names[field] for field in present]
            yield _constraint(text, needs, partial(_by_name, rule, present, lacking))
    for field in ("local_y", "local_z"):
        if field in names:
            text = f"local_x and {field} are stated together"
            yield _constraint(text, [names["local_x"], names[field]], _are_both_stated)
    for field in needs_private_sum:
        needs = [names[field], names["private_sum"]]
        yield _constraint(f"{field} needs private_sum", needs, partial(_is_off_or, OFF[field]))


def _constraint(text: str, needs: list[str], function: Callable[..., Any]) -> Expression:
    return Expression(f"The rule that {text}", tuple(needs), function, positional=True)


def _by_name(rule: Any, fields: list[str], lacking: Mapping[str, Any], *values: Any) -> Any:
    return rule(**dict(zip(fields, values, strict=True)), **lacking)


def _are_both_stated(first: int, second: int) -> bool:
    return (first == 0) == (second == 0)


def _is_off_or(off: Any, value: Any, other: bool) -> bool:
    return value == off or other
