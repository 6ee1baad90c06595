"""The built-in spaces beside CuPy and cuBLAS on a GPU, or beside NumPy on a CPU.

Each row is a search with no history. Its winner, the peer and the limit are then timed in turn.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from common import cold_search, empty_database, interleaved, median_ratio, retime

import tuner
from tuner import host
from tuner.measure.health import choose
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import QueueRunner
from tuner.opencl.strategies import Copy
from tuner.space.problem import Problem
from tuner.trial import PLAIN_HOST
from tuner.tuning.result import Result

# Calls between two events, back to back, so that the gaps between launches count too.
BURST = 10
ROUNDS = 11


@dataclass(frozen=True)
class Work:
    space: str
    size: str
    objective: str

    def __str__(self) -> str:
        return f"{self.space} {self.size} {self.objective}"


LARGE = "8192x8192"
GPU_WORK = [
    *(Work("gemm", size, "kernel") for size in ("4096x4096x4096", "4000x4100x3900")),
    *(Work(space, LARGE, "kernel") for space in ("add", "reduction", "transpose")),
    *(Work("convolution", f"{LARGE}x{taps}", "kernel") for taps in (3, 7, 15)),
    Work("histogram", "16384x16384", "kernel"),
    Work("convolution", f"{LARGE}x7", "call"),
]
CPU_WORK = [
    *(Work("gemm", size, "call") for size in ("1024x1024x1024", "2048x2048x2048")),
    *(Work(space, "4096x4096", "call") for space in ("add", "reduction", "transpose", "histogram")),
]


def peer(xp: Any, space: str, inputs: Sequence[Any], out: Any) -> Any:
    """The library's own way, into an existing array where it has one."""
    if space == "convolution":
        from cupyx.scipy import ndimage

        return ndimage.correlate(*inputs, out, mode="constant")
    if space == "transpose":
        xp.copyto(out, inputs[0].T)
        return out
    if space == "histogram":
        return xp.bincount(inputs[0].ravel(), minlength=256)
    if space == "reduction":
        return inputs[0].sum()
    return {"add": xp.add, "gemm": xp.matmul}[space](*inputs, out=out)


def cases(problem: Problem) -> Iterator[tuple[str, list[np.ndarray]]]:
    rng = np.random.default_rng(1)
    shapes = [buffer.shape for buffer in problem.buffers if buffer.is_input]
    if problem.space.name == "histogram":
        yield ", random", [rng.integers(256, size=shapes[0], dtype=np.uint8)]
        yield ", all equal", [np.full(shapes[0], 77, np.uint8)]
    else:
        yield "", [rng.random(shape, np.float32) for shape in shapes]


def row(work: str, result: Result, times: dict[str, list[float]], peer_name: str) -> str:
    own, theirs, copying = (statistics.median(times[name]) for name in ("own", "peer", "copy"))
    rate = f"{result.traffic / own / 1e6:,.0f} GB/s, {copying / own:.0%} of a copy's"
    if result.space.name == "gemm":
        rate = f"{float(result.flops or 0) / own / 1e6:,.0f} GFLOP/s"
    ratio = median_ratio(times["peer"], times["own"])
    return f"| {work} | {own:#.4g} ms | {rate} | {peer_name} {theirs:#.4g} ms | {ratio:.2f}× |"


def on_gpu(work: Work, result: Result) -> Iterator[str]:
    import cupy

    problem = Problem(result.space, result.size, result.device, "kernel")
    plan, queue = problem.plan(result.best.config), open_queue(result.device)
    program, runner = Program(queue, plan), QueueRunner(queue, 1)
    memory = {buffer.name: runner.memory(buffer, Copy) for buffer in plan.buffers}
    objects = runner.images.added_to(plan, {name: each.argument for name, each in memory.items()})
    source = cupy.random.random(2**26, cupy.float32)
    target = cupy.empty_like(source)

    def own_ms() -> float:
        events = [event for _ in range(BURST) for event in program.enqueue(queue, plan, objects)]
        queue.finish()
        return (events[-1].profile.end - events[0].profile.start) / 1e6 / BURST

    def cupy_ms(call: Callable[[], object]) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        # The device is busy with this one while the timed ones are enqueued.
        call()
        start.record()
        for _ in range(BURST):
            call()
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / BURST

    for label, inputs in cases(problem):
        for buffer, array in zip(problem.buffers, inputs, strict=False):
            cl.enqueue_copy(queue, objects[buffer.name], array)
        out = np.empty(problem.buffers[-1].shape, problem.buffers[-1].dtype)
        theirs = partial(peer, cupy, work.space, [*map(cupy.asarray, inputs)], cupy.asarray(out))
        times: dict[str, list[float]] = {"own": [], "peer": [], "copy": []}
        for _ in range(ROUNDS):
            times["own"].append(own_ms())
            times["peer"].append(cupy_ms(theirs))
            copying = cupy_ms(partial(cupy.copyto, target, source))
            times["copy"].append(copying * result.traffic / (2 * source.nbytes))
        memory["out"].download(out)
        np.testing.assert_allclose(out.ravel()[::97], theirs().get().ravel()[::97], 5e-5)
        yield row(f"{work}{label}", result, times, "cuBLAS" if work.space == "gemm" else "CuPy")
    runner.release()
    print(f"A copy moves {2 * source.nbytes / copying / 1e6:,.0f} GB/s", flush=True)


def against_copies(work: Work, result: Result) -> Iterator[str]:
    config = result.best.config
    own, plain = (trial.ms() for trial in retime(result, [config, {**config, **PLAIN_HOST}]))
    chosen = ", ".join(f"{name}={config[name]}" for name in PLAIN_HOST)
    yield f"| {work} | {own:#.4g} ms | {chosen} | `copy` {plain:#.4g} ms | {plain / own:.2f}× |"


def on_cpu(work: Work, result: Result) -> Iterator[str]:
    problem = Problem(result.space, result.size, result.device, "call")
    tuned = tuner.load(work.space, device=result.device, db=result.db)
    source = np.ones(2**25, np.float32)
    target = np.empty_like(source)
    for label, inputs in cases(problem):
        last = problem.buffers[-1]
        ours, theirs = (np.empty(last.shape, last.dtype) for _ in range(2))
        calls = {
            "own": partial(tuned, *inputs, out=ours),
            "peer": partial(peer, np, work.space, inputs, theirs),
            "copy": partial(host.copy, target, source),
        }
        # OpenBLAS's threads spin for a while after their work, and would slow what follows.
        times = interleaved(calls, 21, pause=0.3 if work.space == "gemm" else 0)
        times["copy"] = [ms * result.traffic / (2 * source.nbytes) for ms in times["copy"]]
        np.testing.assert_allclose(ours, calls["peer"](), 5e-5)
        yield row(f"{work}{label}", result, times, "NumPy")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--trials", type=int, default=300)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--size", help="in place of each row's own")
    arguments.add_argument("--memory", help="the strategies to search")
    arguments.add_argument("--db", type=Path, help="a new database that keeps the searches")
    arguments.add_argument("only", nargs="*", help="the rows whose names hold one of these")
    options = arguments.parse_args()
    size = options.size
    is_cpu, db = choose(options.device).kind == "cpu", options.db or empty_database()
    rows = ["| Work | cltune | Rate | Peer | Speed over the peer's |", "|---|---|---|---|---|"]
    for work in CPU_WORK if is_cpu else GPU_WORK:
        if not options.only or any(part in str(work) for part in options.only):
            work = replace(work, size=size or work.size)
            options.size = work.size
            settings = {"objective": work.objective, "memory": options.memory, "timeout": 120}
            if not is_cpu and work.objective == "call":
                # Such a trial takes a hundred times as long, and the kernel hardly matters.
                settings["trials"] = min(options.trials, 100)
            result = cold_search(options, work.space, db=db, **settings)
            compare = on_cpu if is_cpu else on_gpu if work.objective == "kernel" else against_copies
            for line in compare(work, result):
                rows.append(line)
                print(line, end="\n\n", flush=True)
    print("\n".join(rows))


if __name__ == "__main__":
    main()
