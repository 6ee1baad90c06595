"""The words that every layer shares: config, objective, timing and trial."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

Value = bool | int | float | str
Config = dict[str, Value]
Objective = Literal["call", "stream", "first-call", "kernel"]
Status = Literal["ok", "slow", "wrong", "compile_error", "launch_error", "crash", "timeout"]

OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
MEMORY_IN = "memory_in"
MEMORY_OUT = "memory_out"
CHUNKS = "chunks"
# The parameters that change the host's work and not the kernel, with their plainest values.
PLAIN_HOST: Config = {CHUNKS: 1, MEMORY_IN: "copy", MEMORY_OUT: "copy"}
# The phase of a call that each strategy decides.
HOST_PHASES = {MEMORY_IN: "upload_ms", MEMORY_OUT: "download_ms"}
# The message of a right trial on a device whose event timer is wrong.
BY_WALL_CLOCK = "Timed by the wall clock."
# Starts the message of a trial that the machine spoilt. Such a trial is never stored.
MACHINE_FAULT = "The machine failed. "


def config_key(config: Mapping[str, Value]) -> str:
    """The one spelling of a config, for sets and for the database."""
    return json.dumps(config, sort_keys=True)


def describe(config: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


@dataclass(frozen=True, slots=True)
class Timing:
    """One run, split into phases that add up to `time_ms`."""

    upload_ms: float
    kernel_ms: float
    download_ms: float

    @property
    def time_ms(self) -> float:
        return self.upload_ms + self.kernel_ms + self.download_ms

    def scaled_to(self, time_ms: float) -> "Timing":
        """The kernel's time counts in full. The two sides share the rest as they do here."""
        rest, sides = max(time_ms - self.kernel_ms, 0), self.upload_ms + self.download_ms
        upload_ms = rest * (self.upload_ms / sides if sides else 0.5)
        return Timing(upload_ms, time_ms - rest, rest - upload_ms)


@dataclass(frozen=True, slots=True)
class Trial:
    """One config measured on one device. Times are medians, and None after a failure."""

    config: Config
    status: Status
    message: str = ""
    time_ms: float | None = None
    upload_ms: float | None = None
    kernel_ms: float | None = None
    download_ms: float | None = None
    interval_ms: tuple[float, float] | None = None
    # None where the program was compiled already.
    compile_s: float | None = None
    samples: tuple[Timing, ...] = field(default=(), repr=False)

    @classmethod
    def timed(
        cls,
        config: Config,
        status: Status,
        samples: Sequence[Timing],
        compile_s: float | None = None,
        message: str = "",
    ) -> Self:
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
        )

    @property
    def right(self) -> bool:
        return self.status in ("ok", "slow")

    @property
    def calm_kernel_ms(self) -> float:
        """The least disturbed kernel time. Noise only adds, so this ranks short trials best."""
        return min((sample.kernel_ms for sample in self.samples), default=self.ms("kernel_ms"))

    def ms(self, phase: str = "time_ms") -> float:
        """A time that sorts: infinite for a failure."""
        value: float | None = getattr(self, phase)
        return float("inf") if value is None else value
