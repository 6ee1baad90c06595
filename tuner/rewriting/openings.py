"""The configs that a search tries first. They suit the kind of device and the kernel's accesses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, prod

from tuner.clc.tree import LOOPS, find
from tuner.hardware.device import Device
from tuner.rewriting import grid
from tuner.rewriting.access import scattered_accesses
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.rewrites import ORDERS, Rewrites
from tuner.rewriting.syntax import AXES, number

_PROMISES = Rewrites(restrict=True, constant_sizes=True, private_sum=True)
# A grid with fewer groups for each compute unit leaves some of them idle at its end.
_LEAST_GROUPS = 4
# The work-items that a compute unit of a GPU needs, to hide the latency of its memory.
_BUSY = 1024


def best_swap(kernel: Kernel, rank: int) -> str:
    """The one that gives neighbours along x the most neighbours in memory."""
    places = [kernel.with_own_names().names.new(f"global_{letter}") for letter in AXES[:rank]]
    placed = grid.with_places(kernel, places, [number(1)] * rank)
    return min([*ORDERS][:rank], key=lambda x: scattered_accesses(placed, places[ORDERS[x][0]]))


def openings(
    kernel: Kernel, lengths: Sequence[int], swap: str, device: Device
) -> Iterator[Rewrites]:
    """The most promising first. Some may have rewrites that the kernel cannot have."""
    has_loop, rank = bool(find(kernel.function.body, *LOOPS)), len(lengths)
    lengths = [lengths[axis] for axis in ORDERS[swap][:rank]]
    start = replace(_PROMISES, swap_axes=swap)
    if device.kind == "cpu":
        group, configs = (64, 4, 2), _for_a_cpu(start, rank, has_loop)
    else:
        group = (256, 1, 1) if rank == 1 else (32, 8, 1)
        configs = _for_a_gpu(start, rank, has_loop, prod(lengths) < _BUSY * device.compute_units)
    for each in configs:
        yield _with_a_group(each, each.local if each.local_x else group, lengths, device)


def _for_a_cpu(start: Rewrites, rank: int, has_loop: bool) -> Iterator[Rewrites]:
    wide = replace(start, vector=16)
    if not has_loop:
        yield from (wide, replace(start, vector=8), start, replace(wide, merge_x=4))
        yield from (replace(wide, merge_y=4), replace(start, vector=8, merge_y=8))
        yield from (replace(start, merge_x=4), replace(start, merge_x=4, merge_y=4))
        return
    clamped = replace(wide, clamp_edges=True)
    # A tall group walks down a strip of a matrix, which then stays in the cache.
    tall = replace(clamped, local_x=1, local_y=32, local_z=1)
    if rank > 1:
        yield replace(tall, merge_y=4)
    yield from (wide, replace(start, vector_loop=16), replace(clamped, merge_x=2))
    yield replace(clamped, merge_x=4 if rank > 1 else 16)
    yield replace(start, vector_loop=8, merge_x=4, merge_y=2, clamp_edges=True)
    yield from (replace(wide, unroll=8), replace(start, vector=8), replace(start, merge_x=4))
    yield from (replace(start, unroll=8), replace(start, merge_x=8, unroll=4))
    if rank > 1:
        yield replace(tall, merge_y=6)
        yield replace(clamped, merge_x=2, merge_y=2, unroll=4)


def _for_a_gpu(start: Rewrites, rank: int, has_loop: bool, is_small: bool) -> Iterator[Rewrites]:
    strided = replace(start, strided_x=True)
    square = replace(strided, local_x=16, local_y=16, local_z=1)
    if has_loop and rank > 1:
        for across, down in ((8, 8), (4, 8), (4, 4)):
            tile = replace(square, merge_x=across, merge_y=down)
            yield replace(tile, local_tile=16, unroll=16)
            yield replace(tile, clamp_edges=True, unroll=4)
    if has_loop and (rank == 1 or is_small):
        for team, teams in ((32, 32), (32, 8), (256, 1), (8, 32)):
            yield replace(start, split_sum=team, local_x=teams, local_y=1, local_z=1, unroll=8)
    if has_loop:
        yield replace(start, local_tile=256, unroll=8)
        yield replace(strided, merge_x=2, local_tile=256, unroll=8)
        yield from (replace(start, unroll=16), replace(start, merge_y=4, unroll=16))
    yield from (start, replace(strided, merge_x=4), replace(start, merge_y=4))
    yield from (replace(start, merge_y=8), replace(strided, merge_x=2, merge_y=2))
    yield from (replace(start, merge_z=4), replace(start, merge_y=2, merge_z=4))


def within(rewrites: Rewrites, group: Sequence[int]) -> Rewrites:
    """For a kernel that keeps its groups: merges only as many work-items as divide a group."""
    x, y, z = [*group, 1, 1][:3]
    vector = gcd(rewrites.vector, x)
    merge = gcd(rewrites.merge_x, x // vector), gcd(rewrites.merge_y, y), gcd(rewrites.merge_z, z)
    return replace(rewrites, vector=vector, merge_x=merge[0], merge_y=merge[1], merge_z=merge[2])


def _with_a_group(
    rewrites: Rewrites, wanted: Sequence[int], lengths: Sequence[int], device: Device
) -> Rewrites:
    """Shrinks the group until it fits the grid, and there are enough groups."""
    items = [-(-length // n) for length, n in zip(lengths, rewrites.items, strict=False)]
    group = [min(side, 1 << (n - 1).bit_length()) for side, n in zip(wanted, items, strict=False)]
    least = 1 if device.kind == "cpu" else max(32 // rewrites.split_sum, 1)
    wanted_groups = device.compute_units * (_LEAST_GROUPS if device.kind == "cpu" else 0.9)
    while prod(group) > least and (
        prod(items) / prod(group) < wanted_groups
        or prod(group) * rewrites.split_sum > device.max_group_size
    ):
        group[group.index(max(group))] //= 2
    x, y, z = [*group, 0, 0][:3]
    return replace(rewrites, local_x=x, local_y=y, local_z=z)
