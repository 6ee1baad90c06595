"""Experiments on device memory: access patterns, launch shapes and linked lists."""

import itertools
import statistics
from functools import partial
from typing import Any

import numpy as np

from tuner.errors import VariantError
from tuner.opencl.memory import Memory
from tuner.probe.rig import Rig, bound, contents, insist, per_second, rounded, wall_ms
from tuner.probe.words import LINE_WORDS, LINES_PER_ITEM, WIDTHS, Words, pattern_sum

_GROUPS, _QUICK_GROUPS, _QUICK_WIDTHS = (1, 4, 16, 64, 256, 1024), (1, 16, 256), (1, 4, 16)
_LAUNCHES = 200
# Mesa's llvmpipe ends a loop after 65,535 turns.
_NODE_WORDS, _HOPS = 8, 2**15


def patterns(rig: Rig) -> dict[str, Any]:
    """GB/s of the words that are used. Strided and random access use one word in 128 bytes."""
    words, count = Words(rig), rig.nbytes // 4
    data, seed = rig.memory(count), 1
    write_ms, read_ms = words.write_ms(data, seed), words.read_ms(data, pattern_sum(count, seed))
    figures = {"coalesced": _read_and_write(rig.nbytes, read_ms, write_ms)}
    lines = count // LINE_WORDS
    sums = rig.memory(items := lines // LINES_PER_ITEM)
    for shuffled, name in enumerate(("strided", "random")):

        def least_ms(kernel: str, *args: Any, shuffled: int = shuffled) -> float:
            every = [data, *args, lines, shuffled]
            return rig.least_ms(rig.timer_of(words.program, kernel, every, items, rig.group))

        write_ms = least_ms("write_lines", seed + 1 + shuffled)
        words.check(data, pattern_sum(count, seed) + lines * (1 + shuffled), "write_lines")
        read_ms = least_ms("read_lines", sums)
        total = pattern_sum(count, seed + 1 + shuffled, LINE_WORDS)
        insist(contents(sums).sum(dtype=np.uint64) == total, "read_lines")
        figures[name] = _read_and_write(4 * lines, read_ms, write_ms)
    return figures


def _read_and_write(nbytes: int, read_ms: float, write_ms: float) -> dict[str, float]:
    return {"read_gbs": per_second(nbytes, read_ms), "write_gbs": per_second(nbytes, write_ms)}


def shapes(rig: Rig) -> dict[str, dict[str, float | None]]:
    """GB/s, read and written, of a copy with a vector for each work-item: by group, then width."""
    words, count = Words(rig), rig.nbytes // 4
    source, target, seeds = rig.memory(count), rig.memory(count), itertools.count(1)
    words.writer(source, 0)()

    def rate(group: int, width: int) -> float | None:
        seed, kernel = next(seeds), f"copy_{width}"
        args = [source, target, seed]
        run = rig.timer_of(words.program, kernel, args, count // width, group)
        try:
            ms = min(run(), run())
        except VariantError:
            # The launch was refused: the group is too large for the device or for this kernel.
            return None
        # A slow shape is no closer to the others for being run often.
        ms = ms if ms > 100 else min(ms, rig.least_ms(run))
        words.check(target, pattern_sum(count, seed), kernel)
        return per_second(2 * rig.nbytes, ms)

    groups, widths = (_QUICK_GROUPS, _QUICK_WIDTHS) if rig.quick else (_GROUPS, WIDTHS)
    return {str(group): {str(width): rate(group, width) for width in widths} for group in groups}


def launches(rig: Rig) -> dict[str, float]:
    """Microseconds from Python: for one launch and the wait for it, and for each of many."""
    program, counter = Words(rig).program, rig.memory(1)
    counter.upload(np.zeros(1, np.uint32))
    plan, objects = bound("touch", [counter, counter], 1, 1)

    def launch(times: int) -> None:
        for _ in range(times):
            program.enqueue(rig.queue, plan, objects)
        rig.queue.finish()

    alone = statistics.median(wall_ms(partial(launch, 1)) for _ in range(_LAUNCHES))
    queued = min(wall_ms(partial(launch, _LAUNCHES)) for _ in range(3)) / _LAUNCHES
    insist(contents(counter)[0] == 4 * _LAUNCHES, "touch")
    return {"latency_us": rounded(alone * 1e3), "queued_us": rounded(queued * 1e3)}


def linked_list(rig: Rig, strategy: str) -> float:
    """Nanoseconds a hop through shuffled nodes: by pointers in shared memory, else by indices."""
    program, nodes = Words(rig).program, rig.nbytes // (8 * _NODE_WORDS)
    order = np.random.default_rng(0).permutation(nodes).astype(np.uint64)
    memory: Memory = rig.memory(nodes * _NODE_WORDS, "u8", strategy, "in")
    by_pointer = strategy.startswith("svm")
    with memory.writing() as lent:
        table, following = lent.reshape(nodes, _NODE_WORDS), np.roll(order, -1)
        table[order, 0] = (
            lent.ctypes.data + following * table.strides[0] if by_pointer else following
        )
        table[:, 1] = np.arange(nodes)
    kernel, total = "follow_pointers" if by_pointer else "follow_indices", rig.memory(1, "u8")
    hops, times = min(_HOPS, nodes // 8), []
    # Each walk takes another stretch, which no earlier one has left in a cache.
    for start in range(0, rig.repeats * hops, hops):
        times.append(rig.launch(program, kernel, [memory, total, int(order[start]), hops], 1, 1))
        insist(contents(total)[0] == order[start : start + hops].sum(), kernel)
    return rounded(statistics.median(times) * 1e6 / hops)
