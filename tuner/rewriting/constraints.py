"""Which rewrites go together."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from tuner.rewriting.rewrites import OFF
from tuner.space.expression import Expression

# The nodes of a kernel, times the work-items that are merged. More takes too long to compile.
_MOST_MERGED_NODES = 12_000
_MOST_MERGED = 128
# PoCL keeps the variables of a whole group on one thread's stack. So on a CPU, a group may stand
# for only so many original work-items.
_MOST_IN_A_GROUP = 2**14

# Each takes the parameters that it names. One that a kernel lacks is off.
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
    rules["a group fits a CPU's stack"] = fits_the_stack
    for text, rule in rules.items():
        wanted = inspect.signature(rule).parameters
        present = [field for field in wanted if field in names]
        lacking = {field: OFF[field] for field in wanted if field not in names}
        if present:
            yield _constraint(
                text, [names[x] for x in present], partial(_by_name, rule, present, lacking)
            )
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
