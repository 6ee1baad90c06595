"""Experiments on one memory strategy: how fast each side accesses it, and whether it copies."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tuner import host
from tuner.opencl.direct import pool_of
from tuner.opencl.memory import STRATEGIES, Memory
from tuner.opencl.queue_runner import QueueRunner
from tuner.probing.harness import (
    MIB,
    PERIOD,
    Harness,
    PatternKernels,
    per_second,
    plan_of,
    require_right,
    rounded,
    wall_ms,
)
from tuner.space.plan import Array, BufferPlan, LaunchPlan
from tuner.space.source import NUMPY_ALIGNMENT

_SMALL_SIZES = (4096, 65536, MIB, 16 * MIB)
# Limits for a cost's growth with size, relative to one host copy: no copy, and surely a copy.
NO_COPY, COPY = 0.03, 0.25
_TURNS_SECONDS = 0.1
# These are also timed on arrays from `Tuned.empty`, which are page-aligned or page-locked.
_WITH_DIRECT_ARRAYS = ("copy", "use_host")


def measure_strategy(harness: Harness, strategy: str) -> dict[str, Any]:
    nbytes = min(harness.nbytes, 1 << (harness.device.memory[strategy].bit_length() - 1))
    sizes = [*(size for size in _SMALL_SIZES if size < nbytes), nbytes]
    words = PatternKernels(harness)
    table = _table(harness, words, strategy, nbytes)
    # Align the arrays only as well as NumPy aligns an application's.
    source, target = (
        host.page_aligned((nbytes // 4,), np.dtype("u4"), NUMPY_ALIGNMENT) for _ in range(2)
    )
    _fill(source, 0)
    copy_ms = harness.least_ms(lambda: wall_ms(partial(host.copy, target, source)))

    def calls(source: Array, target: Array) -> dict[str, Any]:
        times = {n: _call_ms(harness, words, strategy, source, target, n // 4) for n in sizes}
        return {
            side: _transfer({size: ms[number] for size, ms in times.items()}, copy_ms)
            for number, side in enumerate(("upload", "download"))
        }

    transfers = calls(source, target)
    if strategy in _WITH_DIRECT_ARRAYS:
        pool = pool_of(harness.queue, locks=not harness.device.shares_host)
        source, target = (pool.empty(source.shape, source.dtype) for _ in range(2))
        _fill(source, 0)
        host.copy(target, source)
        transfers["direct"] = calls(source, target)
    trips = {
        size: _trip_ms(harness, words, strategy, size // 4) for size in (sizes[0], *sizes[-2:])
    }
    return {
        "bytes": nbytes,
        **table,
        **transfers,
        "zero_copy": {
            "verdict": verdict(trips[nbytes] - trips[sizes[0]], copy_ms),
            "ms": _by_size(trips),
            "host_copy_ms": rounded(copy_ms),
        },
    }


def verdict(growth_ms: float, copy_ms: float) -> str:
    return (
        "yes"
        if growth_ms < NO_COPY * copy_ms
        else "no"
        if growth_ms > COPY * copy_ms
        else "unclear"
    )


def _table(harness: Harness, words: PatternKernels, strategy: str, nbytes: int) -> dict[str, Any]:
    """Creates inputs and outputs with a search's flags, because drivers place them differently."""
    count, made = nbytes // 4, list[Memory]()
    allocate_ms = wall_ms(lambda: made.append(harness.memory(count, strategy=strategy, role="in")))
    source, small = made[0], harness.memory(1)

    def use() -> None:
        with source.writing() as lent:
            _fill(lent, 5)
        words.touch(source, small)

    words.touch(harness.memory(1), small)
    first_touch_ms = wall_ms(use) - min(wall_ms(use) for _ in range(2))
    with source.writing() as lent:
        host_write = harness.least_ms(lambda: wall_ms(partial(_fill, lent, 7)))
        host_read_input = _host_read_ms(harness, lent, 7)
    device_read = words.read_ms(source, 7 * count)
    _release(harness, source)
    target = harness.memory(count, strategy=strategy, role="out")
    device_write = words.write_ms(target, 9)
    with target.reading() as lent:
        host_read = _host_read_ms(harness, lent, PERIOD - 1 + 9)
    _release(harness, target)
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

    return harness.least_ms(lambda: wall_ms(read))


def _call_ms(
    harness: Harness, words: PatternKernels, strategy: str, source: Array, target: Array, count: int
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
        timings.append(runner.call(words.program, plan, arrays, stepwise=harness.by_wall_clock)())
        require_right(target[0] == turn + 1, "touch")
    runner.release()
    return min(t.upload_ms for t in timings), min(t.download_ms for t in timings)


def _trip_ms(harness: Harness, words: PatternKernels, strategy: str, count: int) -> float:
    """Times a round trip: the host writes a word, a kernel copies it, and the host reads it."""
    source = harness.memory(count, strategy=strategy, role="in")
    target = harness.memory(count, strategy=strategy, role="out")
    _give_pages(source)
    _give_pages(target)

    def trip(turn: int) -> None:
        with source.writing() as lent:
            lent[0] = turn
        words.touch(source, target)
        with target.reading() as lent:
            require_right(lent[0] == turn + 1, "touch")
        harness.queue.finish()

    ms = min(wall_ms(partial(trip, turn)) for turn in _turns(harness))
    _release(harness, source, target)
    return ms


def _turns(harness: Harness) -> Iterator[int]:
    """Repeats more often if that is cheap. With few runs, noise can look like growth."""
    deadline = time.monotonic() + _TURNS_SECONDS
    return itertools.takewhile(
        lambda turn: turn < harness.repeats or time.monotonic() < deadline,
        range(5 * harness.repeats),
    )


def _transfer(times: dict[int, float], copy_ms: float) -> dict[str, Any]:
    """If the time does not grow with the size, nothing is copied, and there is no bandwidth."""
    least, most = min(times), max(times)
    growth_ms = times[most] - times[least]
    moves = verdict(growth_ms, copy_ms) != "yes"
    return {
        "latency_us": rounded(times[least] * 1e3),
        "gbs": per_second(most - least, growth_ms) if moves else None,
        "ms": _by_size(times),
    }


def _by_size(times: dict[int, float]) -> dict[str, float]:
    return {str(size): rounded(ms) for size, ms in times.items()}


def _release(harness: Harness, *memories: Memory) -> None:
    harness.queue.finish()
    for memory in memories:
        memory.release()
