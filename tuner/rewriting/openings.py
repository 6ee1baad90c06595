"""The configs that a search tries first. They suit the kind of device and the kernel's accesses."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from math import gcd, prod

from tuner.clc.editing import number
from tuner.hardware.device import Device
from tuner.rewriting import grid
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.launches import ceil_div
from tuner.rewriting.rewrites import AXES, ORDERS, Rewrites
from tuner.rewriting.strides import scattered_accesses

_PROMISES = Rewrites(restrict=True, constant_sizes=True, private_sum=True)
# The fewest groups for each compute unit. A CPU's cores take groups in turn, and a GPU's do not
# all need one if each group is large.
_LEAST_GROUPS_ON_A_CPU, _LEAST_GROUPS_ON_A_GPU = 4, 0.9
# The work-items that a compute unit of a GPU needs, to hide the latency of its memory.
_BUSY = 1024
_WARP = 32


def openings(
    kernel: Kernel,
    offered: Collection[str],
    lengths: Sequence[int],
    kept_group: Sequence[int] | None,
    device: Device,
) -> list[Rewrites]:
    """The most promising first. `kept_group` is the local size of a kernel that depends on it."""
    has_loop, rank = bool(kernel.loops), len(lengths)
    swap = _best_swap(kernel, rank) if "swap_axes" in offered else "none"
    lengths = [lengths[axis] for axis in ORDERS[swap][:rank]]
    start = replace(_PROMISES, swap_axes=swap)
    if device.kind == "cpu":
        start = replace(start, local_x=64, local_y=4, local_z=2)
        configs = _for_loops_on_a_cpu(start, rank) if has_loop else _for_a_cpu(start)
    else:
        start = replace(start, local_x=256 if rank == 1 else 32, local_y=8, local_z=1)
        is_small = rank == 1 or prod(lengths) < _BUSY * device.compute_units
        configs = _for_a_gpu(start, rank, has_loop, is_small)

    found = []
    for config in configs:
        # These two are the point of their configs. Any other rewrite may be missing.
        if config.split_sum > 1 and "split_sum" not in offered:
            continue
        if config.local_tile and "local_tile" not in offered:
            continue
        config = _with_a_fitting_group(config, lengths, device)
        config = Rewrites(**{name: x for name, x in asdict(config).items() if name in offered})
        found.append((_within(config, kept_group) if kept_group else config).tidied())
    return found


def _best_swap(kernel: Kernel, rank: int) -> str:
    """The one that gives neighbours along x the most neighbours in memory."""
    ids = [kernel.with_own_names().names.new(f"global_{letter}") for letter in AXES[:rank]]
    kernel = grid.with_id_variables(kernel, ids, [number(1)] * rank)
    return min([*ORDERS][:rank], key=lambda swap: scattered_accesses(kernel, ids[ORDERS[swap][0]]))


def _for_a_cpu(start: Rewrites) -> Iterator[Rewrites]:
    # Whole rows in turn are what a prefetcher follows best.
    yield replace(start, vector=16, local_x=256, local_y=1, local_z=1)
    yield replace(start, vector=8)
    yield replace(start, vector=8, merge_y=4, local_x=256, local_y=1, local_z=1)
    yield replace(start, vector=16, merge_y=2)
    yield replace(start, vector=16, merge_x=4)
    yield replace(start, vector=4)
    # The driver may vectorise across a group by itself.
    yield start
    yield replace(start, merge_x=4)


def _for_loops_on_a_cpu(start: Rewrites, rank: int) -> Iterator[Rewrites]:
    blocked = replace(start, vector=16, clamp_edges=True)
    # A tall group walks down a strip of a matrix, which then stays in the cache.
    tall = replace(blocked, local_x=1, local_y=32, local_z=1)
    if rank > 1:
        yield replace(tall, merge_y=6)
    yield replace(start, vector=16)
    yield replace(start, vector_loop=16)
    # Several sums at once hide the latency of each addition.
    yield replace(blocked, merge_x=2)
    yield replace(start, vector_loop=8, merge_x=4, merge_y=2, clamp_edges=True)
    yield replace(blocked, merge_x=2, merge_y=2, unroll=4)
    yield replace(blocked, merge_x=4)
    yield replace(start, vector=8, unroll=8)
    yield replace(start, merge_x=8, unroll=4)
    yield replace(start, unroll=8)


def _for_a_gpu(start: Rewrites, rank: int, has_loop: bool, is_small: bool) -> Iterator[Rewrites]:
    strided = replace(start, strided_x=True)
    if has_loop and rank > 1:
        # Blocks in registers, as in a matrix product.
        for across, down in ((8, 8), (4, 8), (4, 4)):
            block = replace(strided, local_x=16, local_y=16, merge_x=across, merge_y=down)
            yield replace(block, local_tile=16, unroll=16)
            yield replace(block, clamp_edges=True, unroll=4)
    if has_loop and is_small:
        for team, teams in ((32, 32), (32, 8), (256, 1), (8, 32), (4, 64)):
            yield replace(start, split_sum=team, local_x=teams, local_y=1, unroll=8)
    if has_loop:
        yield replace(start, local_tile=256, unroll=8)
        yield replace(strided, merge_x=2, local_tile=256, unroll=8)
        yield replace(start, unroll=16)
        yield replace(start, merge_y=4, unroll=16)
    yield start
    # More loads in flight for each work-item, and neighbours that share them.
    yield replace(strided, merge_x=4)
    yield replace(strided, merge_x=2, merge_y=2)
    yield replace(start, merge_y=4)
    yield replace(start, merge_y=8)
    # Bytes then move as whole words.
    yield replace(start, vector=4, merge_y=4)
    yield replace(start, merge_y=2, merge_z=4)


def _within(rewrites: Rewrites, group: Sequence[int]) -> Rewrites:
    """Merges only as many work-items as divide the group."""
    x, y, z = [*group, 1, 1][:3]
    vector = gcd(rewrites.vector, x)
    return replace(
        rewrites,
        vector=vector,
        merge_x=gcd(rewrites.merge_x, x // vector),
        merge_y=gcd(rewrites.merge_y, y),
        merge_z=gcd(rewrites.merge_z, z),
    )


def _with_a_fitting_group(rewrites: Rewrites, lengths: Sequence[int], device: Device) -> Rewrites:
    """Shrinks the group until it fits the grid and the device, and there are enough groups."""
    items = [*map(ceil_div, lengths, rewrites.items)]
    group = [
        min(side, 1 << (n - 1).bit_length()) for side, n in zip(rewrites.local, items, strict=False)
    ]
    if device.kind == "cpu":
        smallest, least_groups = 1, _LEAST_GROUPS_ON_A_CPU * float(device.compute_units)
    else:
        smallest = max(_WARP // rewrites.split_sum, 1)
        least_groups = _LEAST_GROUPS_ON_A_GPU * device.compute_units
    while prod(group) > smallest:
        is_too_large = prod(group) * rewrites.split_sum > device.max_group_size
        if not is_too_large and prod(items) / prod(group) >= least_groups:
            break
        group[group.index(max(group))] //= 2
    x, y, z = [*group, 0, 0][:3]
    return replace(rewrites, local_x=x, local_y=y, local_z=z)
