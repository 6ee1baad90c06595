"""What the benchmarks on live devices share."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config, Trial
from tuner.tuning.result import Result

_SCRATCH = tempfile.TemporaryDirectory()


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--size", default="2048x2048x7")
    arguments.add_argument("--trials", type=int, default=150)
    arguments.add_argument("--seed", type=int, default=0)
    return arguments


def arrays_for(size: Size) -> tuple[np.ndarray, np.ndarray]:
    height, width, taps = size.dims.values()
    rng = np.random.default_rng(1)
    return rng.random((height, width), np.float32), rng.random((taps, taps), np.float32)


def empty_database() -> Path:
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / "cltune.db"


def cold_search(options: argparse.Namespace, space: str = "convolution", **changes: Any) -> Result:
    """A search with no history, not even that of the starter results."""
    settings = {name: getattr(options, name) for name in ("device", "size", "trials", "seed")}
    result = tuner.search(space, **{"db": empty_database(), "fresh": True, **settings, **changes})
    print(result, end="\n\n", flush=True)
    return result


def retime(
    result: Result | Problem,
    configs: Sequence[Config],
    seconds: float = 3,
    energy_seconds: float = 0,
) -> list[Trial]:
    """Verifies the configs and times them in turn, in a new process."""
    problem = Problem(result.space, result.size, result.device, result.objective)
    setup = replace(Setup.of(problem, timeout=60), energy_seconds=energy_seconds)
    with Evaluator(setup, Clock()) as evaluator:
        return evaluator.run_off(
            [(config, problem.plan(config)) for config in configs], seconds, True
        )


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0
) -> dict[str, list[float]]:
    """Wall times in ms. Each timed call follows one of its own kind, so caches favour none."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)
            call()
            started = time.perf_counter()
            call()
            times[name].append((time.perf_counter() - started) * 1e3)
    return times


def median_ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))
