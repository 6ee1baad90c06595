"""What an application pays: for a lookup, and for a call beside the same in plain pyopencl."""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array
from common import empty_database

import tuner
from tuner.opencl.program import build
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.store.database import transaction, writing
from tuner.store.writer import SearchWriter
from tuner.trial import Timing, Trial

BURST = 50
STEPS = 10
SIZE = "32x32x3"
FIRST_LOOKUP = """
import json, sys, time
marks = [time.perf_counter()]
import pyopencl, tuner
best = tuner.best
pyopencl.get_platforms()[0].get_devices()
if sys.argv[4:]:
    tuner.spaces()

marks.append(time.perf_counter())
found = best("convolution", device=sys.argv[1], size=sys.argv[2], db=sys.argv[3])
marks.append(time.perf_counter())
print(json.dumps([found.match, *(b - a for a, b in zip(marks, marks[1:]))]))
"""


def store(db: Path, problem: Problem, copies: int = 1, **changes: str) -> Plan:
    """A search with made-up times, since only their number matters here."""
    trial = Trial.timed({**problem.baseline, **changes}, "ok", [Timing(0.1, 1.0, 0.1)] * 5)
    with writing(db) as opened:
        writer = SearchWriter(opened, problem, fresh=False, timeout=30)
        writer.add(trial)
        writer.add_run_off([trial], trial.config)
        with transaction(opened.conn):
            opened.execute(
                """
                WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :copies)
                INSERT INTO trials SELECT NULL, search_id, run_id, config, plan_key, status,
                    message, time_ms + abs(random() % 1000), upload_ms, kernel_ms, download_ms,
                    samples, metrics, launch_ms
                FROM n, (SELECT * FROM trials ORDER BY id DESC LIMIT 1) WHERE i < :copies
                """,
                {"copies": copies},
            )
    return problem.plan(trial.config)


def problem_of(device: str, size: str) -> Problem:
    space = next(space for space in tuner.spaces() if space.name == "convolution")
    return Problem(space, space.size(size), tuner.best(space, device=device).device, "call")


def microseconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append((time.perf_counter() - started) * 1e6)
    return times


def lookups(device: str, scale: float) -> None:
    db = empty_database()
    store(db, problem_of(device, SIZE), int(505_000 * scale))
    for height in range(1, int(100 * scale)):
        store(db, problem_of(device, f"{100 * height}x640x5"), 5000)
    for size in (SIZE, "1080x1920"):
        command = [sys.executable, "-c", FIRST_LOOKUP, device, size, str(db)]
        runs = [
            json.loads(subprocess.check_output(command + ["spaces"] * (n % 2)))
            for n in range(2 * math.ceil(11 * scale))
        ]
        imports, first = (statistics.median(run[i] for run in runs[::2]) * 1e3 for i in (1, 2))
        loaded = statistics.median(run[2] for run in runs[1::2]) * 1e3
        call = {"": lambda size=size: tuner.best("convolution", device=device, size=size, db=db)}
        repeated = statistics.median(microseconds(call, 5000)[""])
        print(
            f"{runs[0][0]}, {scale * 1e6:,.0f} trials: first lookup {first:.2f} ms, "
            f"or {loaded:.2f} ms with the space's module imported "
            f"(after {imports:.0f} ms of imports and starting OpenCL), repeated {repeated:.1f} µs"
        )


def calls(device: str, memory: str, scale: float) -> None:
    db, problem = empty_database(), problem_of(device, SIZE)
    plan = store(db, problem, memory_in=memory, memory_out=memory)
    tuned = tuner.load("convolution", device=device, db=db)
    context, (launch,) = tuned.queue.context, plan.launches
    queue = cl.CommandQueue(context)
    kernel = build(context, plan.source)["convolve"]
    kernel.set_scalar_arg_dtypes(
        [None, None, None, np.int32, np.int32, np.float32, np.int64, np.int64]
    )
    image, weights, out = (np.ones(buffer.shape, np.float32) for buffer in plan.buffers)
    arrays = [pyopencl.array.to_device(tuned.queue, x) for x in (image, weights, out)]
    kept, flags = [array.data for array in arrays], cl.mem_flags

    def run(buffers: list[cl.Buffer]) -> None:
        kernel(queue, launch.global_size, launch.local_size, *buffers, *image.shape, 0, 0, 0)

    def copying() -> None:
        sent = [
            cl.enqueue_copy(queue, kept[i], x, is_blocking=False)
            for i, x in enumerate((image, weights))
        ]
        run(kept)
        cl.enqueue_copy(queue, out, kept[2])
        del sent

    def wrapping() -> None:
        access = (flags.READ_ONLY, flags.READ_ONLY, flags.READ_WRITE)
        pairs = zip(access, (image, weights, out), strict=True)
        buffers = [cl.Buffer(context, flag | flags.USE_HOST_PTR, hostbuf=x) for flag, x in pairs]
        run(buffers)
        reading = (queue, buffers[2], cl.map_flags.READ, 0, out.shape, out.dtype)
        cl.enqueue_map_buffer(*reading, is_blocking=False)[0].base.release(queue)
        queue.finish()

    cases = {
        memory: (copying if memory == "copy" else wrapping, lambda: tuned(image, weights, out=out)),
        "device arrays": (
            lambda: (run(kept), queue.finish()),
            lambda: (tuned(*arrays[:2], out=arrays[2]), tuned.queue.finish()),
        ),
    }
    for name, (by_hand, loaded) in list(cases.items())[: 1 + (memory == "copy")]:
        times = microseconds({"by hand": by_hand, "tuned": loaded}, int(4000 * scale))
        added = statistics.median(np.subtract(times["tuned"], times["by hand"]))
        plain = statistics.median(times["by hand"])
        print(f"{name}: by hand {plain:.0f} µs, and load adds {added:.0f} µs")


def scaling(**repeating: object) -> tuner.Space:
    """A kernel with a named scalar."""
    x = np.linspace(1, 2, 64, dtype="f4")
    return tuner.define(
        name=f"{STEPS} steps with a swap" if repeating else "a named scalar",
        source="kernel void k(global const float *x, global float *y, float a)"
        "{ y[get_global_id(0)] = a * x[get_global_id(0)]; }",
        kernel="k",
        args=[tuner.In(x), tuner.Out(x), tuner.Scalar("a", 0.9)],
        global_size=x.size,
        **repeating,
    )


def launches(device: str, scale: float) -> None:
    """The host's time for a call on device arrays, beside pyopencl's own enqueue."""
    calls = [("add", [(64, 64)] * 2, {}), ("gemm", [(32, 32)] * 2, {})]
    calls.append(("reduction", [(64, 64)], {"axis": 1}))
    calls += [(scaling(), [(64,)], {"a": 0.5}), (scaling(repeat=STEPS, swap=(0, 1)), [(64,)], {})]
    for (space, shapes, options), profiling in itertools.product(calls, (None, True)):
        tuned = tuner.load(space, device=device, db=empty_database(), profiling=profiling)
        queue = tuned.queue
        inputs = [pyopencl.array.to_device(queue, np.ones(shape, "f4")) for shape in shapes]
        out = tuned(*inputs, **options)
        kernel = build(queue.context, "kernel void k(global float *x) { *x = 1; }")["k"]
        kernel.set_args(out.data)
        both = [
            partial(cl.enqueue_nd_range_kernel, queue, kernel, (1,), (1,)),
            partial(tuned, *inputs, out=out, **options),
        ]
        times = np.empty((max(int(100 * scale), 1), len(both)))
        for row, column in np.ndindex(times.shape):
            started = time.perf_counter()
            for _ in range(BURST):
                both[column]()
            times[row, column] = (time.perf_counter() - started) / BURST * 1e6
            queue.finish()
        plain, added = np.median(times[:, 0]), np.median(times[:, 1] - times[:, 0])
        name = getattr(space, "name", space)
        print(
            f"{name}, profiling={profiling}: enqueue {plain:.1f} µs, and load adds {added:.1f} µs"
        )


FIRST_CALL = """
import sys, time, numpy as np, tuner
space, device, db, *shapes = sys.argv[1:]
inputs = [np.ones([*map(int, shape.split("x"))], "f4") for shape in shapes]
marks, load = [], tuner.load
marks.append(time.perf_counter())
tuned = load(space, device=device, db=db)
for _ in range(2):
    marks.append(time.perf_counter())
    tuned(*inputs)
print(*np.diff([*marks, time.perf_counter()]))
"""


def first_calls(device: str) -> None:
    """One process makes the check. Later ones call at other sizes, which get the same config."""
    db = empty_database()
    # Linux keeps passed checks and PoCL's programs there.
    os.environ["XDG_CACHE_HOME"] = str(db.parent)
    for space, sizes in {
        "gemm": [f"{m}x1200 1200x1200" for m in (1200, 1160, 1180, 1220)],
        "convolution": [f"{height}x1920 5x5" for height in (1080, 1000, 1031, 1200)],
        "add": [f"{n}x1000 {n}x1000" for n in (1000, 977, 1024, 1100)],
    }.items():
        command = [sys.executable, "-P", "-c", FIRST_CALL, space, device, str(db)]
        first, *later = (
            np.array(subprocess.check_output([*command, *size.split()]).split(), float)
            for size in sizes
        )
        load_s, call_s, again_s = np.median(later, 0)
        print(
            f"{space}: the very first call {first[1]:.2f} s. In a later process: load "
            f"{load_s:.3f} s, the first call {call_s:.3f} s, the second {again_s:.3f} s"
        )


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--scale", type=float, default=1, help="multiplies trials and rounds")
    arguments.add_argument("parts", nargs="+", choices=["lookups", "calls", "launches", "first"])
    options = arguments.parse_args()
    if "lookups" in options.parts:
        lookups(options.device, options.scale)
    for memory in ("copy", "use_host") if "calls" in options.parts else ():
        calls(options.device, memory, options.scale)
    if "launches" in options.parts:
        launches(options.device, options.scale)
    if "first" in options.parts:
        first_calls(options.device)


if __name__ == "__main__":
    main()
