"""The parameters of the rewriter: their names, their values, and which of them go together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tuner.errors import RequestError, suggestion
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
# For each swap, the original axis that each axis of the new grid stands for.
ORDERS = {"none": (0, 1, 2), "xy": (1, 0, 2), "xz": (2, 1, 0)}
# A user can list this too. It is a compiler option, and changes no kernel's source.
FAST_MATH = "fast_math"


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
    if axis in ("x", "y", "z") and "xyz".index(axis) >= rank:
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
