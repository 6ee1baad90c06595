"""`probe`: runs the experiments one after another in a worker, and stores their figures."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from tuner.errors import CltuneError, VariantError
from tuner.hardware.device import Device, Selector
from tuner.measure.client import WorkerClient, timer_fault
from tuner.measure.health import choose
from tuner.measure.locks import TimingLocks
from tuner.measure.worker import Open, Request, Worker
from tuner.opencl.memory import STRATEGIES
from tuner.probing import kernels, transfers
from tuner.probing.figures import advice, as_text
from tuner.probing.harness import Harness, buffer_bytes
from tuner.space import declarations
from tuner.space.argument_types import checked
from tuner.store.database import database_path, writing
from tuner.store.writer import add_probe


@dataclass(frozen=True, repr=False)
class Probe:
    """`print(probe)` gives the tables and the advice. docs/probe.md describes `figures`."""

    device: Device
    figures: Mapping[str, Any]
    seconds: float

    @property
    def advice(self) -> list[str]:
        return advice(self.figures)

    def __repr__(self) -> str:
        return as_text(self.device, self.figures, self.advice, self.seconds)


@checked()
def probe(
    *,
    device: Selector = None,
    memory: str | Sequence[str] | None = None,
    quick: bool = False,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Probe:
    """Measures a device's memory and compute units, and stores the figures."""
    started, chosen = time.monotonic(), choose(device)
    wanted = {} if memory is None else {"memory": memory}
    strategies = declarations.narrow_choices({"memory": tuple(chosen.memory)}, wanted)["memory"]
    with writing(database_path(db)) as opened, _announcer(progress) as announce:
        figures = run_experiments(chosen, [*map(str, strategies)], quick, announce)
        add_probe(opened, chosen, figures)
    return Probe(chosen, figures, time.monotonic() - started)


@contextmanager
def _announcer(progress: bool | None) -> Iterator[Any]:
    """A line for each step, and no animation: its thread would disturb the timings."""
    shown = sys.stderr.isatty() if progress is None else progress
    # Older Windows consoles know no escape codes.
    back, end = (f"\r{' ' * 40}\r", "") if sys.stderr.isatty() else ("", "\n")

    def announce(label: str) -> None:
        if shown:
            print(f"{back}Measuring {label}", end=end, file=sys.stderr, flush=True)

    try:
        yield announce
    finally:
        print(back * shown, end="", file=sys.stderr, flush=True)


# For one kernel or one compile, and not for a whole experiment.
_TIMEOUT = 120.0
_REMEDY = "Run `cltune devices` to check the device."


@dataclass(frozen=True)
class Experiment:
    # The keys under which its figures are stored.
    place: tuple[str, ...]
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    supported: bool = True


@dataclass
class _RunExperiment(Request[Any]):
    experiment: Experiment
    device: Device
    quick: bool

    def run(self, worker: Worker) -> Any:
        harness = _harness(worker.queue, worker.heartbeat, self.device, self.quick)
        return self.experiment.function(harness, *self.experiment.arguments)


_harness = cache(Harness)


def _experiments(device: Device, memory: Sequence[str]) -> Iterator[Experiment]:
    # Those that are on offer and not wanted stay out. Those not on offer are listed as such.
    names = [name for name in STRATEGIES if name in memory or name not in device.memory]
    for name in names:
        yield Experiment(("memory", name), transfers.measure_strategy, (name,), name in memory)
    yield Experiment(("access",), kernels.patterns)
    yield Experiment(("local",), kernels.local_memory)
    yield Experiment(("atomics",), kernels.atomics)
    yield Experiment(("arithmetic", "float32"), kernels.arithmetic, ("float32",))
    yield Experiment(("arithmetic", "float64"), kernels.arithmetic, ("float64",), device.float64)
    yield Experiment(("launch",), kernels.launches)
    yield Experiment(("shapes",), kernels.shapes)
    yield Experiment(("hop_ns", "indices"), kernels.linked_list, ("copy",))
    for name in (name for name in names if name.startswith("svm")):
        yield Experiment(("hop_ns", name), kernels.linked_list, (name,), name in memory)


def run_experiments(
    device: Device, memory: Sequence[str], quick: bool, announce: Callable[[str], None]
) -> dict[str, Any]:
    """None stands for what the device lacks. What failed is absent, and named under `failures`."""
    figures: dict[str, Any] = {"quick": quick, "bytes": buffer_bytes(device, quick)}
    failures: dict[str, str] = {}
    client, locks = None, TimingLocks(device)
    try:
        for experiment in _experiments(device, memory):
            label, value = " ".join(experiment.place), None
            if experiment.supported:
                announce(label)
                client = client or _started(device)
                try:
                    with locks.for_run_off():
                        ask = partial(client.ask, timeout=_TIMEOUT)
                        device = replace(device, timer_fault=timer_fault(device, ask))
                        value = client.ask(_RunExperiment(experiment, device, quick), _TIMEOUT)
                except VariantError as error:
                    failures[label] = f"{error.status}: {error}"
                    client.close()
                    client = None
                    continue
            *outer, last = experiment.place
            (figures.setdefault(outer[0], {}) if outer else figures)[last] = value
    finally:
        if client:
            client.close()
    if len(failures) == sum(experiment.supported for experiment in _experiments(device, memory)):
        raise CltuneError(f"No probe ran on {device}: {next(iter(failures.values()))} {_REMEDY}")
    return {**figures, "timer_fault": device.timer_fault or None, "failures": failures}


def _started(device: Device) -> WorkerClient:
    client = WorkerClient()
    try:
        client.ask(Open(device), _TIMEOUT)
    except VariantError as error:
        client.close()
        raise CltuneError(f"A worker could not open {device}: {error} {_REMEDY}") from None
    return client
