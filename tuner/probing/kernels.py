"""Experiments with kernels: access patterns, launches, arithmetic, local memory and atomics."""

import itertools
import statistics
from functools import partial
from typing import Any

import numpy as np

from tuner.errors import VariantError
from tuner.opencl.memory import Memory
from tuner.opencl.program import Program
from tuner.probing.harness import (
    LINE_WORDS,
    LINES_PER_ITEM,
    WIDTHS,
    Harness,
    PatternKernels,
    bound,
    contents,
    pattern_sum,
    per_second,
    require_right,
    rounded,
    wall_ms,
)

_GROUPS, _QUICK_GROUPS, _QUICK_WIDTHS = (1, 4, 16, 64, 256, 1024), (1, 16, 256), (1, 4, 16)
_LAUNCHES = 200
# Few hops, because Mesa's llvmpipe ends a loop after 65,535 iterations.
_NODE_WORDS, _HOPS = 8, 2**15
_CHAINS, _STEPS = 12, 16
_FUNCTIONS, _QUICK_FUNCTIONS = ("sin", "exp", "sqrt"), ("sin",)
_LOCAL_READS = 32
_LINE_WORDS = 32


def patterns(harness: Harness) -> dict[str, Any]:
    """Measures GB/s by access pattern. Strided and random access use one word in 128 bytes."""
    words, count = PatternKernels(harness), harness.nbytes // 4
    data, seed = harness.memory(count), 1
    write_ms, read_ms = words.write_ms(data, seed), words.read_ms(data, pattern_sum(count, seed))
    figures = {"coalesced": _read_and_write(harness.nbytes, read_ms, write_ms)}
    lines = count // LINE_WORDS
    sums = harness.memory(items := lines // LINES_PER_ITEM)
    for shuffled, name in enumerate(("strided", "random")):

        def least_ms(kernel: str, *args: Any, shuffled: int = shuffled) -> float:
            every = [data, *args, lines, shuffled]
            return harness.least_ms(
                harness.timer_of(words.program, kernel, every, items, harness.group)
            )

        write_ms = least_ms("write_lines", seed + 1 + shuffled)
        words.check(data, pattern_sum(count, seed) + lines * (1 + shuffled), "write_lines")
        read_ms = least_ms("read_lines", sums)
        total = pattern_sum(count, seed + 1 + shuffled, LINE_WORDS)
        require_right(contents(sums).sum(dtype=np.uint64) == total, "read_lines")
        figures[name] = _read_and_write(4 * lines, read_ms, write_ms)
    return figures


def _read_and_write(nbytes: int, read_ms: float, write_ms: float) -> dict[str, float]:
    return {"read_gbs": per_second(nbytes, read_ms), "write_gbs": per_second(nbytes, write_ms)}


def shapes(harness: Harness) -> dict[str, dict[str, float | None]]:
    """Measures a copy's GB/s, read plus written, by work-group size and vector width."""
    words, count = PatternKernels(harness), harness.nbytes // 4
    source, target, seeds = harness.memory(count), harness.memory(count), itertools.count(1)
    words.writer(source, 0)()

    def rate(group: int, width: int) -> float | None:
        seed, kernel = next(seeds), f"copy_{width}"
        args = [source, target, seed]
        run = harness.timer_of(words.program, kernel, args, count // width, group)
        try:
            ms = min(run(), run())
        except VariantError:
            # The launch was refused: the group is too large for the device or for this kernel.
            return None
        # A very slow shape is not worth repeating.
        ms = ms if ms > 100 else min(ms, harness.least_ms(run))
        words.check(target, pattern_sum(count, seed), kernel)
        return per_second(2 * harness.nbytes, ms)

    groups, widths = (_QUICK_GROUPS, _QUICK_WIDTHS) if harness.quick else (_GROUPS, WIDTHS)
    return {str(group): {str(width): rate(group, width) for width in widths} for group in groups}


def launches(harness: Harness) -> dict[str, float]:
    """Measures microseconds from Python: for one launch with its wait, and for each of many."""
    program, counter = PatternKernels(harness).program, harness.memory(1)
    counter.upload(np.zeros(1, np.uint32))
    plan, objects = bound("touch", [counter, counter], 1, 1)

    def launch(times: int) -> None:
        for _ in range(times):
            program.enqueue(harness.queue, plan, objects)
        harness.queue.finish()

    alone = statistics.median(wall_ms(partial(launch, 1)) for _ in range(_LAUNCHES))
    queued = min(wall_ms(partial(launch, _LAUNCHES)) for _ in range(3)) / _LAUNCHES
    require_right(contents(counter)[0] == 4 * _LAUNCHES, "touch")
    return {"latency_us": rounded(alone * 1e3), "queued_us": rounded(queued * 1e3)}


def linked_list(harness: Harness, strategy: str) -> float:
    """Measures nanoseconds per hop through shuffled nodes: by pointers in SVM, else by indices."""
    program, nodes = PatternKernels(harness).program, harness.nbytes // (8 * _NODE_WORDS)
    order = np.random.default_rng(0).permutation(nodes).astype(np.uint64)
    memory: Memory = harness.memory(nodes * _NODE_WORDS, "u8", strategy, "in")
    by_pointer = strategy.startswith("svm")
    with memory.writing() as lent:
        table, following = lent.reshape(nodes, _NODE_WORDS), np.roll(order, -1)
        table[order, 0] = (
            lent.ctypes.data + following * table.strides[0] if by_pointer else following
        )
        table[:, 1] = np.arange(nodes)
    kernel, total = "follow_pointers" if by_pointer else "follow_indices", harness.memory(1, "u8")
    hops, times = min(_HOPS, nodes // 8), []
    # Each walk takes a different part of the list, so that no cache holds it.
    for start in range(0, harness.repeats * hops, hops):
        times.append(
            harness.launch(program, kernel, [memory, total, int(order[start]), hops], 1, 1)
        )
        require_right(contents(total)[0] == order[start : start + hops].sum(), kernel)
    return rounded(statistics.median(times) * 1e6 / hops)


def arithmetic(harness: Harness, dtype_name: str) -> dict[str, Any]:
    """Measures GFLOP/s of multiply-add, and billions of values per second for each function."""
    dtype = np.dtype(dtype_name)
    lanes = min(16, max(1, harness.device.vector_width * 4 // dtype.itemsize))
    plain = _QUICK_FUNCTIONS if harness.quick else _FUNCTIONS
    # OpenCL has the `native_` functions for float32 alone.
    names = [*plain, *(f"native_{name}" for name in plain if dtype == np.float32)]
    program = harness.program(
        "arithmetic", dtype=dtype, lanes=lanes, chains=_CHAINS, steps=_STEPS, functions=names
    )
    out, one = harness.memory(harness.grid * lanes, dtype), dtype.type(1)
    starts = (np.arange(harness.grid)[:, None] % 64 + np.arange(lanes)).ravel()

    def timed(kernel: str, constants: list[Any], least: int, most: int) -> tuple[int, float]:
        return harness.calibrated(
            lambda rounds: harness.launch(
                program, kernel, [out, *constants, rounds], harness.grid, harness.group
            ),
            least,
            most,
        )

    # The result counts the rounds, and float32 cannot count more than this exactly.
    rounds, ms = timed("multiply_add", [one, one], 4, 2**16)
    counted = _CHAINS * (starts + rounds * _STEPS) + sum(range(_CHAINS))
    require_right(np.array_equal(contents(out), counted), "multiply_add")
    figures = {"multiply_add_gflops": per_second(2 * starts.size * rounds * _STEPS * _CHAINS, ms)}

    def rate(name: str) -> float:
        step = 1 / 34
        rounds, ms = timed(f"sum_{name}", [dtype.type(step)], 64, 2**18)
        arguments = 0.5 + (np.arange(64 + lanes)[:, None] / 4 + np.arange(64)) * step
        sums = getattr(np, name.removeprefix("native_"))(arguments).sum(axis=1) * (rounds // 64)
        # The check is loose, because the vendor chooses the accuracy of `native_` functions.
        require_right(np.allclose(contents(out), sums[starts], 1e-2), name)
        return per_second(starts.size * rounds, ms)

    rates = {name: rate(name) for name in names}
    return {**figures, **{n: {"full": rates[n], "native": rates.get(f"native_{n}")} for n in plain}}


def _program(harness: Harness) -> tuple[Program, int]:
    lanes = min(16, max(4, harness.device.vector_width))
    return harness.program(
        "shared_units", group=harness.group, lanes=lanes, reads=_LOCAL_READS
    ), lanes


def local_memory(harness: Harness) -> dict[str, float]:
    (program, lanes), sums = _program(harness), harness.memory(harness.grid)
    rounds, ms = harness.calibrated(
        lambda rounds: harness.launch(
            program, "read_local", [sums, 1, rounds], harness.grid, harness.group
        ),
        4,
        2**20,
    )
    # Every two rounds read one part of the tile once. The tile holds 1, 2, 3 and so on.
    stretch = (
        np.arange(harness.grid)[:, None] % harness.group + np.arange(2 * _LOCAL_READS) + 1
    ).sum(axis=1)
    require_right(
        np.array_equal(contents(sums), stretch * lanes * (rounds // 2) % 2**32), "read_local"
    )
    return {"read_gbs": per_second(harness.grid * rounds * _LOCAL_READS * lanes * 4, ms)}


def atomics(harness: Harness) -> dict[str, dict[str, float]]:
    """Measures billions of additions per second: all on one counter, or each on its own."""
    program = _program(harness)[0]
    pitch = 1 if harness.group > 1 else _LINE_WORDS
    counters, zeros = (
        harness.memory(harness.grid * pitch),
        np.zeros(harness.grid * pitch, np.uint32),
    )

    def rate(kernel: str, mask: int) -> float:
        def run(rounds: int) -> float:
            counters.upload(zeros)
            return harness.launch(
                program, kernel, [counters, pitch, mask, rounds], harness.grid, harness.group
            )

        rounds, ms = harness.calibrated(run, 2, 2**20)
        total = int(contents(counters).sum(dtype=np.uint64))
        require_right((total - harness.grid * rounds * 3 // 2) % 2**32 == 0, kernel)
        return per_second(harness.grid * rounds, ms)

    masks = {"contended": 0, "spread": 2**32 - 1}
    return {
        place: {name: rate(f"{place}_atomics", mask) for name, mask in masks.items()}
        for place in ("global", "local")
    }
