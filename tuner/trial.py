"""The types that every layer shares: config, timing and trial."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal, Self

Value = bool | int | float | str
Config = dict[str, Value]
# Only an imported trial can be "failed": its file gave no cause.
Status = Literal[
    "ok", "slow", "wrong", "compile_error", "launch_error", "crash", "timeout", "failed"
]

MEMORY_IN = "memory_in"
MEMORY_OUT = "memory_out"
CHUNKS = "chunks"
# With two devices, the first one's part of a call.
SHARE = "share"
# The parameters that change the host's work and not the kernel, with their default values.
PLAIN_HOST: Config = {CHUNKS: 1, MEMORY_IN: "copy", MEMORY_OUT: "copy"}
CAUSES: dict[Status, str] = {
    "wrong": "gave a wrong result",
    "compile_error": "did not compile",
    "launch_error": "could not be launched",
    "crash": "crashed",
    "timeout": "ran out of time",
    "failed": "failed for a reason that the file does not give",
}
# Two trials run at different moments, and noise can make this much of a difference.
NOISE = 1.2
# How each memory strategy moves an array.
STRATEGY_MEANINGS = {
    "copy": "a plain write or read of a device buffer",
    "map": "a mapped device buffer",
    "pinned": "a copy through page-locked memory",
    "alloc_host": "a CL_MEM_ALLOC_HOST_PTR buffer",
    "use_host": "CL_MEM_USE_HOST_PTR on your array",
    "persistent": "a CL_MEM_USE_PERSISTENT_MEM_AMD buffer",
    "svm_coarse": "coarse-grained shared virtual memory",
    "svm_fine": "fine-grained shared virtual memory",
    "svm_system": "your array's own pointer",
}
STRATEGY_NAMES = tuple(STRATEGY_MEANINGS)
# The phase of a call that each strategy decides.
HOST_PHASES = {MEMORY_IN: "upload_ms", MEMORY_OUT: "download_ms"}
# With six samples, the least and the largest enclose the median with 95% confidence.
LEAST_ROUNDS = 6
# The metrics that a measurement of energy adds to a trial.
ENERGY_J, WATTS = "energy_j", "watts"
# The message of a right trial on a device whose event timer is wrong.
BY_WALL_CLOCK = "Timed by the wall clock."
# The prefix of a trial's message if the machine was at fault. Such a trial is never stored.
MACHINE_FAULT = "The machine failed. "
# Where a buffer's two guard bands are, in the message of a trial that changed one.
GUARD_SIDES = ("before the start", "past the end")
# Trials within this ratio count as equal, however precisely they were measured.
_NEGLIGIBLE = 1.01


def config_key(config: Mapping[str, Value]) -> str:
    """The canonical text of a config, for sets and for the database."""
    return json.dumps(config, sort_keys=True)


def value_order(value: Value) -> tuple[bool, Value]:
    """A key that sorts a parameter's values, with numbers before words."""
    return isinstance(value, str), value


def host_part(config: Mapping[str, Value]) -> Config:
    return {name: value for name, value in config.items() if name in PLAIN_HOST}


def kernel_part(config: Mapping[str, Value]) -> Config:
    return {name: value for name, value in config.items() if name not in PLAIN_HOST}


def describe(config: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def describe_transfers(config: Mapping[str, Value]) -> str:
    """A config's host part in words. It is empty if the config moves no arrays."""
    arrays: dict[str, list[str]] = {}
    for side, name in ((MEMORY_IN, "inputs"), (MEMORY_OUT, "outputs")):
        if side in config:
            arrays.setdefault(str(config[side]), []).append(name)
    parts = [
        f"{' and '.join(names)} by {strategy} ({STRATEGY_MEANINGS.get(strategy, 'unknown')})"
        for strategy, names in arrays.items()
    ]
    if config.get(CHUNKS, 1) != 1:
        parts.append(f"cut into {config[CHUNKS]} chunks, so that transfers and kernels overlap")
    return ", ".join(parts)


@dataclass(frozen=True, slots=True)
class Timing:
    """One run, split into phases that add up to `time_ms`."""

    upload_ms: float
    kernel_ms: float
    download_ms: float
    # In a search, each kernel's time in this run. See `Trial.launch_ms`.
    _launch_ms: Mapping[str, float] = field(
        default_factory=dict, repr=False, compare=False, kw_only=True
    )

    @property
    def time_ms(self) -> float:
        return self.upload_ms + self.kernel_ms + self.download_ms

    def scaled_to(self, time_ms: float) -> "Timing":
        """Keeps the kernel's time, and scales the transfers so that the total is `time_ms`."""
        rest, sides = max(time_ms - self.kernel_ms, 0), self.upload_ms + self.download_ms
        upload_ms = rest * (self.upload_ms / sides if sides else 0.5)
        return Timing(upload_ms, time_ms - rest, rest - upload_ms)


@dataclass(frozen=True, slots=True)
class Trial:
    """One config, measured on one device. Times are medians, and `None` after a failure.

    Attributes:
        config: The value of each parameter, and the memory strategies.
        status: `ok`, `slow`, or the cause of a failure, such as `wrong` or `compile_error`.
        right: Whether the status is `ok` or `slow`.
        message: Why it failed.
        time_ms: The time under the search's objective.
        upload_ms: The part of that time before the kernels start.
        kernel_ms: The part in the kernels.
        download_ms: The part after the kernels.
        launch_ms: With several kernels, each one's time by its name, summed over all repetitions.
        interval_ms: The 95% interval of `time_ms`. Only a trial from a run-off has one.
        compile_s: Seconds of compiling, or `None` if an earlier trial had built the same source.
        samples: The phases of each single run.
        metrics: The value of each of your metrics. With energy, also `energy_j` and `watts`.
        energy_j: The joules of one call, or `None` if they were not measured.
        bursts_j: The same from each single burst. Only a trial from a run-off has them.
    """

    config: Config
    status: Status
    message: str = ""
    time_ms: float | None = None
    upload_ms: float | None = None
    kernel_ms: float | None = None
    download_ms: float | None = None
    interval_ms: tuple[float, float] | None = None
    compile_s: float | None = None
    samples: tuple[Timing, ...] = field(default=(), repr=False)
    metrics: Mapping[str, float] = field(default_factory=dict)
    bursts_j: tuple[float, ...] = field(default=(), repr=False)
    launch_ms: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    # The key of its plan and its verdict, if it was read from a database.
    _stored_key: str = field(default="", repr=False, compare=False)
    # The cost of each round, if energy or a metric decides. See `cost`.
    _costs: tuple[float, ...] = field(default=(), repr=False, compare=False, kw_only=True)

    @classmethod
    def timed(
        cls,
        config: Config,
        status: Status,
        samples: Sequence[Timing],
        compile_s: float | None = None,
        message: str = "",
    ) -> Self:
        runs = [sample._launch_ms for sample in samples if sample._launch_ms]
        kernels = runs[0] if runs else ()
        return cls(
            config,
            status,
            message,
            time_ms=statistics.median(sample.time_ms for sample in samples),
            upload_ms=statistics.median(sample.upload_ms for sample in samples),
            kernel_ms=statistics.median(sample.kernel_ms for sample in samples),
            download_ms=statistics.median(sample.download_ms for sample in samples),
            compile_s=compile_s,
            samples=tuple(samples),
            launch_ms={name: statistics.median(run[name] for run in runs) for name in kernels},
        )

    @property
    def right(self) -> bool:
        return self.status in ("ok", "slow")

    @property
    def energy_j(self) -> float | None:
        return self.metrics.get(ENERGY_J)

    @property
    def cost(self) -> float:
        """What a search minimises: the time, or a number that falls as the objective improves."""
        return statistics.median(self._costs) if self._costs else self.ms()

    @property
    def costs(self) -> Sequence[float]:
        """The cost of each round."""
        return self._costs or [sample.time_ms for sample in self.samples]

    def cost_of(self, phase: str) -> float:
        """The phase's part of the cost."""
        return self.cost * self.ms(phase) / self.ms() if self._costs else self.ms(phase)

    @property
    def kernel_cost(self) -> float:
        """The kernel's part of the cost. Its shortest time counts, as noise only adds time."""
        if self._costs or not self.samples:
            return self.cost_of("kernel_ms")
        return min(sample.kernel_ms for sample in self.samples)

    def launch_cost(self, kernel: str) -> float:
        """As `kernel_cost`, for one of the kernels in `launch_ms`."""
        times = (sample._launch_ms[kernel] for sample in self.samples if sample._launch_ms)
        return min(times, default=self.launch_ms[kernel])

    def ms(self, phase: str = "time_ms") -> float:
        """Returns a time that can be sorted. It is infinite for a failure."""
        value: float | None = getattr(self, phase)
        return float("inf") if value is None else value


def energy_front(trials: Iterable[Trial], slack: float = 1.0) -> list[Trial]:
    """The trials that no faster one beats in energy by more than `slack`, the fastest first."""
    front: list[Trial] = []
    least = math.inf
    for trial in sorted(trials, key=Trial.ms):
        if trial.right and trial.energy_j and trial.energy_j < slack * least:
            front.append(trial)
            least = min(least, trial.energy_j)
    return front


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns the median's 95% interval from order statistics. Timings are far from normal."""
    ordered, count = sorted(values), len(values)
    tails = accumulate(math.comb(count, k) / 2**count for k in range(count // 2))
    skip = max((k for k, tail in enumerate(tails) if tail <= 0.025), default=0)
    return ordered[skip], ordered[-1 - skip]


def with_interval(trial: Trial) -> Trial:
    times = [sample.time_ms for sample in trial.samples]
    return replace(trial, interval_ms=median_interval(times)) if times else trial


def _ratios(trial: Trial, other: Trial, phase: str) -> list[float]:
    pairs = zip(trial.samples, other.samples, strict=False)
    return [getattr(ours, phase) / getattr(theirs, phase) for ours, theirs in pairs]


def is_clearly_over_one(ratios: Sequence[float]) -> bool:
    return median_interval(ratios)[0] > _NEGLIGIBLE or statistics.median(ratios) > 1.5


def slower(trial: Trial, other: Trial, phase: str = "time_ms") -> bool:
    """Whether `trial` is clearly slower, judged by the rounds in which both ran."""
    return is_clearly_over_one(_ratios(trial, other, phase))


def costlier(trial: Trial, other: Trial) -> bool:
    """As `slower`, for the cost."""
    pairs = zip(trial.costs, other.costs, strict=False)
    return is_clearly_over_one([ours / theirs for ours, theirs in pairs])


def is_settled(trial: Trial, other: Trial, phase: str = "time_ms") -> bool:
    """Whether further rounds are unlikely to change how the two compare."""
    low, high = median_interval(_ratios(trial, other, phase))
    is_level = low >= 1 / _NEGLIGIBLE and high <= _NEGLIGIBLE
    return is_level or low > _NEGLIGIBLE or high < 1 / _NEGLIGIBLE


def beats(winner: Trial, baseline: Trial) -> bool:
    """Whether the run-off proved the winner faster. Without a run-off, the medians decide."""
    in_run_off = winner.interval_ms and baseline.interval_ms
    return winner.ms() < baseline.ms() and (not in_run_off or slower(baseline, winner))
