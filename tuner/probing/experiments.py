"""The probe's experiments. Each runs in a worker, checks its results, and returns its figures."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import VariantError
from tuner.opencl.direct import pool_of
from tuner.opencl.queue_runner import QueueRunner
from tuner.opencl.strategies import STRATEGIES, Memory
from tuner.opencl.timer import wall_ms
from tuner.probing.harness import (
    LINE_WORDS,
    LINES_PER_ITEM,
    LOCAL_READS,
    MIB,
    PERIOD,
    WIDTHS,
    BoundLaunch,
    Harness,
    contents,
    pattern_sum,
    per_second,
    plan_of,
    require_right,
    rounded,
    sum_of,
)
from tuner.space.plan import Array, BufferPlan, LaunchPlan
from tuner.space.source import NUMPY_ALIGNMENT

_SMALL_SIZES = (4096, 65536, MIB, 16 * MIB)
# Limits for a cost's growth with size, relative to one host copy: no copy, and surely a copy.
_NO_COPY, _COPY = 0.03, 0.25
# A transfer or a round trip is repeated for about this long, and the best run counts.
_TURNS_SECONDS = 0.1
# These are also timed on arrays from `Tuned.empty`, which are page-aligned or page-locked.
_WITH_DIRECT_ARRAYS = ("copy", "use_host")

_GROUPS, _QUICK_GROUPS, _QUICK_WIDTHS = (1, 4, 16, 64, 256, 1024), (1, 16, 256), (1, 4, 16)
_LAUNCHES = 200
# Few hops, because Mesa's llvmpipe ends a loop after 65,535 iterations.
_NODE_WORDS, _HOPS = 8, 2**15
# The chains of multiply-adds are independent, so that an instruction's latency is hidden.
_CHAINS, _STEPS = 12, 16
_FUNCTIONS, _QUICK_FUNCTIONS = ("sin", "exp", "sqrt"), ("sin",)


# Memory strategies


def measure_strategy(harness: Harness, strategy: str) -> dict[str, Any]:
    """Measures how fast each side accesses a strategy's memory, and whether it is copied."""
    nbytes = min(harness.nbytes, 1 << (harness.device.memory[strategy].bit_length() - 1))
    sizes = [*(size for size in _SMALL_SIZES if size < nbytes), nbytes]
    rates = _access_rates(harness, strategy, nbytes)
    # Align the arrays only as well as NumPy aligns an application's.
    source, target = (
        host.page_aligned((nbytes // 4,), np.dtype("u4"), NUMPY_ALIGNMENT) for _ in range(2)
    )
    _fill(source, 0)
    copy_ms = harness.least_wall_ms(host.copy, target, source)

    def calls(source: Array, target: Array) -> dict[str, Any]:
        uploads, downloads = {}, {}
        for size in sizes:
            uploads[size], downloads[size] = _call_ms(harness, strategy, source, target, size // 4)
        return {"upload": _transfer(uploads, copy_ms), "download": _transfer(downloads, copy_ms)}

    transfers = calls(source, target)
    if strategy in _WITH_DIRECT_ARRAYS:
        pool = pool_of(harness.queue, locks=not harness.device.shares_host)
        source, target = (pool.empty(source.shape, source.dtype) for _ in range(2))
        _fill(source, 0)
        host.copy(target, source)
        transfers["direct"] = calls(source, target)
    trips = {size: _trip_ms(harness, strategy, size // 4) for size in (sizes[0], *sizes[-2:])}
    return {
        "bytes": nbytes,
        **rates,
        **transfers,
        "zero_copy": {
            "verdict": copy_verdict(trips[nbytes] - trips[sizes[0]], copy_ms),
            "ms": _by_size(trips),
            "host_copy_ms": rounded(copy_ms),
        },
    }


def copy_verdict(growth_ms: float, copy_ms: float) -> str:
    """Whether a cost that grows so much with the size is zero-copy."""
    if growth_ms < _NO_COPY * copy_ms:
        return "yes"
    return "no" if growth_ms > _COPY * copy_ms else "unclear"


def _access_rates(harness: Harness, strategy: str, nbytes: int) -> dict[str, Any]:
    """Creates inputs and outputs with a search's flags, because drivers place them differently."""
    count, started = nbytes // 4, time.perf_counter()
    source = harness.memory(count, strategy=strategy, role="in")
    allocate_ms = (time.perf_counter() - started) * 1e3
    small = harness.memory(1)

    def use() -> None:
        with source.writing() as lent:
            _fill(lent, 5)
        harness.touch(source, small)

    harness.touch(harness.memory(1), small)
    first_touch_ms = wall_ms(use) - min(wall_ms(use) for _ in range(2))
    with source.writing() as lent:
        host_write = harness.least_wall_ms(_fill, lent, 7)
        host_read_input = _host_read_ms(harness, lent, 7)
    device_read = harness.read_ms(source, 7 * count)
    harness.release(source)
    target = harness.memory(count, strategy=strategy, role="out")
    device_write = harness.write_ms(target, 9)
    with target.reading() as lent:
        host_read = _host_read_ms(harness, lent, PERIOD - 1 + 9)
    harness.release(target)
    return {
        "device_read_gbs": per_second(nbytes, device_read),
        "device_write_gbs": per_second(nbytes, device_write),
        "host_read_gbs": per_second(nbytes, host_read),
        "host_write_gbs": per_second(nbytes, host_write),
        "host_read_input_gbs": per_second(nbytes, host_read_input),
        "allocate_ms": rounded(allocate_ms),
        "first_touch_ms": rounded(max(first_touch_ms, 0)),
    }


def _fill(array: Array, value: int) -> None:
    host.in_parts(lambda part: part.fill(value), array)


def _give_pages(memory: Memory) -> None:
    """Writes every page. Unwritten pages all map to one page, which would copy too quickly."""
    memory.prepare()
    with memory.writing() as lent:
        _fill(lent, 0)


def _host_read_ms(harness: Harness, array: Array, highest: int) -> float:
    def read() -> None:
        require_right(set(host.in_parts(np.max, array)) == {highest}, "write_all")

    return harness.least_wall_ms(read)


def _call_ms(
    harness: Harness, strategy: str, source: Array, target: Array, count: int
) -> tuple[float, float]:
    """Times the upload and the download of a call, with the code that runs tuned kernels."""
    word = np.dtype("u4")
    buffers = [BufferPlan("from", "in", (count,), word), BufferPlan("to", "out", (count,), word)]
    plan = plan_of([LaunchPlan("touch", ("from", "to"), (1,), (1,))], buffers, strategy)
    runner, timings = QueueRunner(harness.queue, 1), []
    _give_pages(runner.memory(buffers[1], STRATEGIES[strategy]))
    for turn in _turns(harness):
        source[0] = turn
        arrays = {"from": source[:count], "to": target[:count]}
        timer = runner.call(harness.memory_program, plan, arrays, stepwise=harness.by_wall_clock)
        timings.append(timer())
        require_right(target[0] == turn + 1, "touch")
    runner.release()
    return min(t.upload_ms for t in timings), min(t.download_ms for t in timings)


def _trip_ms(harness: Harness, strategy: str, count: int) -> float:
    """Times a round trip: the host writes a word, a kernel copies it, and the host reads it."""
    source = harness.memory(count, strategy=strategy, role="in")
    target = harness.memory(count, strategy=strategy, role="out")
    _give_pages(source)
    _give_pages(target)

    def trip(turn: int) -> None:
        with source.writing() as lent:
            lent[0] = turn
        harness.touch(source, target)
        with target.reading() as lent:
            require_right(lent[0] == turn + 1, "touch")
        harness.queue.finish()

    ms = min(wall_ms(trip, turn) for turn in _turns(harness))
    harness.release(source, target)
    return ms


def _turns(harness: Harness) -> Iterator[int]:
    """Repeats more often if that is cheap. With few runs, noise can look like growth."""
    deadline = time.monotonic() + _TURNS_SECONDS
    for turn in range(5 * harness.repeats):
        if turn >= harness.repeats and time.monotonic() >= deadline:
            return
        yield turn


def _transfer(times: dict[int, float], copy_ms: float) -> dict[str, Any]:
    """If the time does not grow with the size, nothing is copied, and there is no bandwidth."""
    least, most = min(times), max(times)
    growth_ms = times[most] - times[least]
    moves = copy_verdict(growth_ms, copy_ms) != "yes"
    return {
        "latency_us": rounded(times[least] * 1e3),
        "gbs": per_second(most - least, growth_ms) if moves else None,
        "ms": _by_size(times),
    }


def _by_size(times: dict[int, float]) -> dict[str, float]:
    return {str(size): rounded(ms) for size, ms in times.items()}


# Kernels


def patterns(harness: Harness) -> dict[str, Any]:
    """Measures GB/s by access pattern. Strided and random access use one word in 128 bytes."""
    count, seed = harness.nbytes // 4, 1
    data, total = harness.memory(count), pattern_sum(count, seed)
    write_ms, read_ms = harness.write_ms(data, seed), harness.read_ms(data, total)
    figures = {"coalesced": _read_and_write(harness.nbytes, read_ms, write_ms)}
    lines = count // LINE_WORDS
    items = lines // LINES_PER_ITEM
    sums = harness.memory(items)

    def least_ms(kernel: str, args: list[Any]) -> float:
        return harness.least_ms(harness.timer_of(BoundLaunch(kernel, args, items, harness.group)))

    for shuffled, name in enumerate(("strided", "random")):
        # Each pass gives the first word of every line a higher seed.
        added = 1 + shuffled
        write_ms = least_ms("write_lines", [data, seed + added, lines, shuffled])
        harness.check_sum(data, total + lines * added, "write_lines")
        read_ms = least_ms("read_lines", [data, sums, lines, shuffled])
        require_right(sum_of(sums) == pattern_sum(count, seed + added, LINE_WORDS), "read_lines")
        figures[name] = _read_and_write(4 * lines, read_ms, write_ms)
    return figures


def _read_and_write(nbytes: int, read_ms: float, write_ms: float) -> dict[str, float]:
    return {"read_gbs": per_second(nbytes, read_ms), "write_gbs": per_second(nbytes, write_ms)}


def shapes(harness: Harness) -> dict[str, dict[str, float | None]]:
    """Measures a copy's GB/s, read plus written, by work-group size and vector width."""
    count = harness.nbytes // 4
    source, target, seeds = harness.memory(count), harness.memory(count), itertools.count(1)
    harness.writer(source, 0)()

    def rate(group: int, width: int) -> float | None:
        seed, kernel = next(seeds), f"copy_{width}"
        run = harness.timer_of(BoundLaunch(kernel, [source, target, seed], count // width, group))
        try:
            ms = min(run(), run())
        except VariantError:
            # The launch was refused: the group is too large for the device or for this kernel.
            return None
        # A very slow shape is not worth repeating.
        ms = ms if ms > 100 else min(ms, harness.least_ms(run))
        harness.check_sum(target, pattern_sum(count, seed), kernel)
        return per_second(2 * harness.nbytes, ms)

    groups, widths = (_QUICK_GROUPS, _QUICK_WIDTHS) if harness.quick else (_GROUPS, WIDTHS)
    return {str(group): {str(width): rate(group, width) for width in widths} for group in groups}


def launches(harness: Harness) -> dict[str, float]:
    """Measures microseconds from Python: for one launch with its wait, and for each of many."""
    program, counter = harness.memory_program, harness.memory(1)
    counter.upload(np.zeros(1, np.uint32))
    touch = BoundLaunch("touch", [counter, counter])

    def launch(times: int) -> None:
        for _ in range(times):
            program.enqueue(harness.queue, touch.plan, touch.objects)
        harness.queue.finish()

    alone = statistics.median(wall_ms(launch, 1) for _ in range(_LAUNCHES))
    queued = min(wall_ms(launch, _LAUNCHES) for _ in range(3)) / _LAUNCHES
    require_right(contents(counter)[0] == 4 * _LAUNCHES, "touch")
    return {"latency_us": rounded(alone * 1e3), "queued_us": rounded(queued * 1e3)}


def linked_list(harness: Harness, strategy: str) -> float:
    """Measures nanoseconds per hop through shuffled nodes: by pointers in SVM, else by indices."""
    program, nodes = harness.memory_program, harness.nbytes // (8 * _NODE_WORDS)
    order = np.random.default_rng(0).permutation(nodes).astype(np.uint64)
    memory = harness.memory(nodes * _NODE_WORDS, "u8", strategy, "in")
    by_pointer = strategy.startswith("svm")
    with memory.writing() as lent:
        table, following = lent.reshape(nodes, _NODE_WORDS), np.roll(order, -1)
        if by_pointer:
            following = lent.ctypes.data + following * table.strides[0]
        table[order, 0] = following
        table[:, 1] = np.arange(nodes)
    kernel, total = "follow_pointers" if by_pointer else "follow_indices", harness.memory(1, "u8")
    hops, times = min(_HOPS, nodes // 8), []
    # Each walk takes a different part of the list, so that no cache holds it.
    for start in range(0, harness.repeats * hops, hops):
        walk = BoundLaunch(kernel, [memory, total, int(order[start]), hops])
        times.append(harness.run_ms(program, walk))
        require_right(contents(total)[0] == order[start : start + hops].sum(), kernel)
    return rounded(statistics.median(times) * 1e6 / hops)


def arithmetic(harness: Harness, dtype_name: str) -> dict[str, Any]:
    """Measures GFLOP/s of multiply-add, and billions of values per second for each function."""
    dtype = np.dtype(dtype_name)
    lanes = min(16, max(1, harness.device.vector_width * 4 // dtype.itemsize))
    plain = _QUICK_FUNCTIONS if harness.quick else _FUNCTIONS
    # OpenCL has the `native_` functions for float32 alone.
    native = [f"native_{name}" for name in plain] if dtype == np.float32 else []
    names = [*plain, *native]
    program = harness.program(
        "arithmetic", dtype=dtype, lanes=lanes, chains=_CHAINS, steps=_STEPS, functions=names
    )
    out, one = harness.memory(harness.grid * lanes, dtype), dtype.type(1)
    starts = (np.arange(harness.grid)[:, None] % 64 + np.arange(lanes)).ravel()

    # The result counts the rounds, and float32 cannot count more than this exactly.
    rounds, ms = harness.calibrated(program, "multiply_add", [out, one, one], 4, 2**16)
    counted = _CHAINS * (starts + rounds * _STEPS) + sum(range(_CHAINS))
    require_right(np.array_equal(contents(out), counted), "multiply_add")
    figures = {"multiply_add_gflops": per_second(2 * starts.size * rounds * _STEPS * _CHAINS, ms)}

    def rate(name: str) -> float:
        step = 1 / 34
        rounds, ms = harness.calibrated(program, f"sum_{name}", [out, dtype.type(step)], 64, 2**18)
        arguments = 0.5 + (np.arange(64 + lanes)[:, None] / 4 + np.arange(64)) * step
        sums = getattr(np, name.removeprefix("native_"))(arguments).sum(axis=1) * (rounds // 64)
        # The check is loose, because the vendor chooses the accuracy of `native_` functions.
        require_right(np.allclose(contents(out), sums[starts], 1e-2), name)
        return per_second(starts.size * rounds, ms)

    rates = {name: rate(name) for name in names}
    return {**figures, **{n: {"full": rates[n], "native": rates.get(f"native_{n}")} for n in plain}}


def local_memory(harness: Harness) -> dict[str, float]:
    program, sums = harness.units_program, harness.memory(harness.grid)
    rounds, ms = harness.calibrated(program, "read_local", [sums, 1], 4, 2**20)
    # Every two rounds read one part of the tile once. The tile holds 1, 2, 3 and so on.
    firsts, lanes = np.arange(harness.grid) % harness.group + 1, harness.local_lanes
    part_sums = (firsts[:, None] + np.arange(2 * LOCAL_READS)).sum(axis=1)
    expected = part_sums * lanes * (rounds // 2) % 2**32
    require_right(np.array_equal(contents(sums), expected), "read_local")
    return {"read_gbs": per_second(harness.grid * rounds * LOCAL_READS * lanes * 4, ms)}


def atomics(harness: Harness) -> dict[str, dict[str, float]]:
    """Measures billions of additions per second: all on one counter, or each on its own."""
    program, pitch = harness.units_program, 1 if harness.group > 1 else LINE_WORDS
    counters = harness.memory(harness.grid * pitch)
    reset = partial(counters.upload, np.zeros(harness.grid * pitch, np.uint32))

    def rate(kernel: str, mask: int) -> float:
        rounds, ms = harness.calibrated(program, kernel, [counters, pitch, mask], 2, 2**20, reset)
        require_right((sum_of(counters) - harness.grid * rounds * 3 // 2) % 2**32 == 0, kernel)
        return per_second(harness.grid * rounds, ms)

    masks = {"contended": 0, "spread": 2**32 - 1}
    return {
        place: {name: rate(f"{place}_atomics", mask) for name, mask in masks.items()}
        for place in ("global", "local")
    }
