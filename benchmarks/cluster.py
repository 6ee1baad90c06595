"""Trials a second and quality of a cluster search, on SIMULATED devices.

The scheduler, the workers, the sampler and the database are real. Each worker's device is not: it
answers with a time from a recorded table, after a delay that stands for compiling and timing.
"""

import argparse
import logging
import os
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from distributed import Client, LocalCluster

import tuner
from tuner.hardware.device import Device
from tuner.measure import health
from tuner.measure.evaluator import Started
from tuner.measure.setup import Job
from tuner.trial import Timing, Trial, config_key
from tuner.tuning import dask_backend
from tuner.tuning.replay import RecordedSpace, read_table

GPU = Device(
    index=0, id="simulated", name="Simulated GPU", vendor="", kind="dgpu", kind_reason="",
    architecture="", driver="none", compute_units=1, vector_width=1, max_group_size=1024,
    max_group_shape=(1024,) * 3, local_memory=2**15, constant_memory=2**16, global_memory=2**32,
    cache=0, max_buffer=2**30, float64=True, max_image=(0, 0), memory={"copy": 2**32},
    position=(0, 0),
)  # fmt: skip


class SimulatedEvaluator:
    """One trial at a time."""

    def __init__(self, times: dict[str, float | None], delay: float, *_: object) -> None:
        self._times, self._delay = times, delay

    def start(self, context: object, *size: object) -> Started:
        return Started(workers=1)

    def _trial(self, job: Job) -> Trial:
        ms = self._times[config_key(job[0])]
        return (
            Trial.timed(job[0], "ok", [Timing(0, ms, 0)] * 6)
            if ms
            else Trial(job[0], "launch_error")
        )

    def step(self, jobs: Sequence[tuple[int, Job]], *_: object) -> tuple[list[Trial], None]:
        time.sleep(self._delay * random.uniform(0.5, 1.5) * len(jobs))
        return [self._trial(job) for _, job in jobs], None

    def run_off(self, jobs: Sequence[Job], *_: object) -> list[Trial]:
        time.sleep(2 * self._delay)
        return [*map(self._trial, jobs)]

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]:
        return []

    def close(self) -> None:
        """It holds nothing."""

    cancel = close


def simulate(times: dict[str, float | None], delay: float) -> None:
    health.devices = lambda: [replace(GPU, slot=str(os.getpid()))]
    dask_backend.Evaluator = partial(SimulatedEvaluator, times, delay)


def space_of(table: RecordedSpace) -> tuner.Space:
    rows = {tuple(trial.config.values()) for trial in table.trials}
    return tuner.Space(
        "recorded",
        source="__kernel void unused(__global float *y) {}",
        params=table.choices,
        constraints=[lambda **values: tuple(values[name] for name in table.choices) in rows],
        dims={"n": 1},
        buffers=[tuner.Buffer("y", "out", ("n",))],
        launches=[tuner.Launch("unused", args=["y"], global_size=(1,))],
        reference=lambda: [0.0],
    )


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("table", type=Path, help="anything that `cltune replay` reads")
    arguments.add_argument("--workers", type=int, nargs="+", default=[8, 1])
    arguments.add_argument("--trials", type=int, default=200)
    arguments.add_argument("--delay", type=float, default=1.0, help="mean seconds a trial")
    arguments.add_argument("--seeds", type=int, default=3)
    options = arguments.parse_args()
    table = read_table(options.table)
    times = {config_key(trial.config): trial.time_ms for trial in table.trials}
    optimum, rates = min(map(Trial.ms, table.trials)), []
    for count in options.workers:
        private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
        with (
            LocalCluster(
                n_workers=count, threads_per_worker=1, silence_logs=logging.CRITICAL, **private
            ) as cluster,
            Client(cluster) as client,
        ):
            client.run(simulate, times, options.delay)
            results = []
            for seed in range(options.seeds):
                with tempfile.TemporaryDirectory() as scratch:
                    budget = {"trials": options.trials, "seed": seed, "db": Path(scratch) / "db"}
                    where = {"cluster": cluster.scheduler_address, "objective": "kernel"}
                    results.append(tuner.search(space_of(table), **where, **budget))
        rates.append(statistics.mean(len(r.trials) / r.seconds["total"] for r in results))
        reached = {
            mark: [optimum / min(map(Trial.ms, result.trials[:mark])) for result in results]
            for mark in (options.trials // 4, options.trials // 2, options.trials)
        }
        shares = ", ".join(
            f"{statistics.mean(own):.3f} after {mark}" for mark, own in reached.items()
        )
        print(
            f"{count} simulated: {rates[-1]:.2f} trials a second over the whole search. "
            f"Of the optimum: {shares}",
            flush=True,
        )
    print(f"The first over the last: {rates[0] / rates[-1]:.2f}×")


if __name__ == "__main__":
    main()
