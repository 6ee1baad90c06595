"""What the times of launches gain a search, on a space where one of three kernels dominates.

    python benchmarks/launches.py macros --trials 20 --seeds 6
    python benchmarks/launches.py replay --trials 20 --seeds 40

Each seed searches twice: with a model for each kernel, and with one model of the total. With
`macros` or `rewrites` as parameters, the searches are real, and all winners are then timed in turn.
`replay` times each kernel once with all values of its macros, and searches that table.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyopencl.array as cla

import tuner
from tuner.measure.health import choose
from tuner.opencl.commands import Commands
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.space.problem import Problem
from tuner.trial import Timing, Trial
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.launch_sampler import LaunchSampler
from tuner.tuning.optimizer import Optimizer

PLAIN = """
__kernel void scale(__global const float *a, __global float *scaled, int n)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x < n && y < n)
        scaled[y * n + x] = 0.5f * a[y * n + x];
}

__kernel void multiply(__global const float *a, __global const float *b, __global float *c, int n)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x >= n || y >= n)
        return;
    float sum = 0;
    for (int k = 0; k < n; k++)
        sum += a[y * n + k] * b[k * n + x];
    c[y * n + x] = sum;
}

__kernel void clip(__global float *c, int n)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x < n && y < n)
        c[y * n + x] = fmax(c[y * n + x], 0.0f);
}
"""
# Each work-item of a kernel computes ROWS x COLUMNS values.
WITH_MACROS = """
#define EACH(rows, columns) \\
    _Pragma("unroll") for (int r = 0; r < rows; r++) \\
    _Pragma("unroll") for (int k = 0; k < columns; k++)
#define ROW(rows) (get_global_id(1) * rows + r)
#define COLUMN(columns) (get_global_id(0) * columns + k)
#define AT(rows, columns) (ROW(rows) * n + COLUMN(columns))

__kernel void scale(__global const float *a, __global float *scaled, int n)
{
    EACH(scale_ROWS, scale_COLUMNS)
        scaled[AT(scale_ROWS, scale_COLUMNS)] = 0.5f * a[AT(scale_ROWS, scale_COLUMNS)];
}

__kernel void multiply(__global const float *a, __global const float *b, __global float *c, int n)
{
    float sums[multiply_ROWS][multiply_COLUMNS] = {{0}};
    for (int i = 0; i < n; i++)
        EACH(multiply_ROWS, multiply_COLUMNS)
            sums[r][k] += a[ROW(multiply_ROWS) * n + i] * b[i * n + COLUMN(multiply_COLUMNS)];
    EACH(multiply_ROWS, multiply_COLUMNS)
        c[AT(multiply_ROWS, multiply_COLUMNS)] = sums[r][k];
}

__kernel void clip(__global float *c, int n)
{
    EACH(clip_ROWS, clip_COLUMNS)
        c[AT(clip_ROWS, clip_COLUMNS)] = fmax(c[AT(clip_ROWS, clip_COLUMNS)], 0.0f);
}
"""
VALUES = {
    "ROWS": [1, 2, 4, 8],
    "COLUMNS": [1, 2, 4, 8, 16],
    "X": [1, 2, 4, 8],
    "Y": [1, 2, 4, 8, 16],
}
ROLES: dict[str, Any] = {"a": "in", "b": "in", "scaled": "scratch", "c": "out"}
ARGUMENTS = {"scale": ["a", "scaled"], "multiply": ["scaled", "b", "c"], "clip": ["c"]}
ROUNDS = 31


def space_of(kind: str, n: int) -> tuner.Space:
    """With macros, `n` must be a multiple of 128."""
    params: dict[str, list[int]] = {}
    launches = []
    for kernel, args in ARGUMENTS.items():
        grid, group = "n, n", None
        if kind == "macros":
            params |= {f"{kernel}_{name}": values for name, values in VALUES.items()}
            grid, group = f"n // {kernel}_COLUMNS, n // {kernel}_ROWS", f"{kernel}_X, {kernel}_Y"
        launches.append(tuner.Launch(kernel, args=[*args, "n"], global_size=grid, local_size=group))
    return tuner.Space(
        "three",
        source=WITH_MACROS if kind == "macros" else PLAIN,
        params=params,
        dims={"n": n},
        buffers=[tuner.Buffer(name, role, "n, n") for name, role in ROLES.items()],
        launches=launches,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["macros", "rewrites", "replay"])
    parser.add_argument("--device")
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    if options.kind == "replay":
        replay(options)
    else:
        search(options)


def replay(options: argparse.Namespace) -> None:
    space, device = space_of("macros", options.size), choose(options.device)
    problem = Problem(space, space.size(), device, "kernel")
    table = measured_table(problem)
    least = {k: min(ms for key, ms in table.items() if key[0] == k) for k in ARGUMENTS}
    print("The least ms of each kernel:", least)

    def share_of_the_best(seed: int, by_launch: bool) -> float:
        facts = LaunchFacts(problem, problem.domain.choices)
        optimizer = Optimizer(problem.domain, "model", seed, (), facts)
        configs, totals = [problem.baseline], list[float]()
        while len(totals) < options.trials:
            for config in configs:
                times = {k: table[k, *(config[f"{k}_{x}"] for x in VALUES)] for k in ARGUMENTS}
                totals.append(sum(times.values()))
                timing = Timing(0, totals[-1], 0, _launch_ms=times if by_launch else {})
                optimizer.tell(Trial.timed(config, "ok", [timing]))
            configs = optimizer.ask(2)
        return sum(least.values()) / min(totals[: options.trials])

    for label, by_launch in (("by launch", True), ("by total", False)):
        shares = [share_of_the_best(seed, by_launch) for seed in range(options.seeds)]
        print(
            f"{label}: {statistics.mean(shares):.1%} of the best speed, at least {min(shares):.1%}"
        )


def measured_table(problem: Problem) -> dict[tuple[Any, ...], float]:
    """The least time of each kernel with each set of values."""
    queue, table = open_queue(problem.device), dict[tuple[Any, ...], float]()
    data = np.ones(problem.buffers[0].shape, np.float32)
    memory = {name: cla.to_device(queue, data).data for name in ROLES}
    programs: dict[str, Program] = {}
    for values in [*itertools.product(*VALUES.values())] * 3:
        named = dict(zip(VALUES, values, strict=True))
        plan = problem.plan({f"{k}_{x}": value for k in ARGUMENTS for x, value in named.items()})
        if plan.program_key not in programs:
            programs[plan.program_key] = Program(queue, plan)
        runs: list[Commands] = []
        for _ in range(2):
            programs[plan.program_key].logged(runs).run(queue, plan, memory)
        for kernel, ms in (each for run in runs for each in run.ms_by_kernel().items()):
            table[kernel, *values] = min(ms, table.get((kernel, *values), ms))
    return table


def search(options: argparse.Namespace) -> None:
    # Otherwise the second search would reuse what the first has compiled.
    os.environ["POCL_KERNEL_CACHE"] = "0"
    space = space_of(options.kind, options.size)
    request: dict[str, Any] = {"device": options.device, "objective": "kernel"}
    with tempfile.TemporaryDirectory() as folder:
        request["db"] = Path(folder) / "results.db"

        def winner(label: str, seed: int) -> tuner.Tuned:
            result = tuner.search(space, trials=options.trials, seed=seed, fresh=True, **request)
            total, sampler = result.seconds["total"], result.seconds.get("proposing", 0)
            print(f"{label}, seed {seed}: {total:.0f} s, of which {sampler:.1f} s in the sampler")
            return tuner.load(space, config=result.best.config, **request)

        calls = {"baseline": tuner.load(space, config={}, **request)}
        for seed in range(options.seeds):
            calls[f"by launch, seed {seed}"] = winner("by launch", seed)
            with patch.object(LaunchSampler, "propose", lambda *_: []):
                calls[f"by total, seed {seed}"] = winner("by total", seed)

        times: dict[str, list[float]] = {label: [] for label in sorted(calls)}
        values = np.random.default_rng(0).random((options.size, options.size), np.float32)
        for _ in range(ROUNDS):
            for label, call in calls.items():
                a, b, c = (cla.to_device(call.queue, values) for _ in range(3))
                started = time.perf_counter()
                call(a, b, out=c)
                call.queue.finish()
                times[label].append((time.perf_counter() - started) * 1e3)
    for label, own in times.items():
        print(f"{label}: median {statistics.median(own):.2f} ms, least {min(own):.2f} ms")


if __name__ == "__main__":
    main()
