"""`probe`: runs the experiments one after another in a worker, and stores their figures."""

import os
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
from tuner.measure.turns import TimingLocks
from tuner.measure.worker import Open, Worker, WorkerRequest
from tuner.opencl.strategies import STRATEGIES
from tuner.probing import experiments
from tuner.probing.figures import advice, summary
from tuner.probing.harness import Harness, buffer_bytes
from tuner.space import declarations
from tuner.space.argument_types import checked
from tuner.store.database import writing
from tuner.store.location import database_path
from tuner.store.writer import add_probe
from tuner.text import blocks_html, blocks_text

# The deadline for one kernel or one compile. A whole experiment may take longer.
_TIMEOUT = 120.0
_REMEDY = "Run `cltune devices` to check the device."
_harness = cache(Harness)


@dataclass(frozen=True, repr=False)
class Probe:
    """What `probe` measured. Print it for the tables and the advice.

    Attributes:
        device: The `Device` that was measured.
        figures: Every measured figure, as nested dicts.
        seconds: How long the probe took.
        advice: What follows from the figures, as a list of sentences.
    """

    device: Device
    figures: Mapping[str, Any]
    seconds: float

    @property
    def advice(self) -> list[str]:
        return advice(self.figures)

    def __repr__(self) -> str:
        return blocks_text(summary(self.device, self.figures, self.advice, self.seconds))

    def _repr_html_(self) -> str:
        return blocks_html(summary(self.device, self.figures, self.advice, self.seconds))


@checked()
def probe(
    *,
    device: Selector = None,
    memory: str | Sequence[str] | None = None,
    quick: bool = False,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Probe:
    """Measures which memory is zero-copy and how fast a device is, and stores the figures.

    Args:
        device: `"cpu"`, `"apu"`, `"dgpu"`, `"gpu"`, an index, part of a name, or a `Device`.
        memory: The only memory strategies to measure, such as `["copy", "pinned"]`.
        quick: Uses smaller buffers and fewer repeats.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.
        progress: Whether to name each step. By default, that is done on a terminal.

    Example:
        print(tuner.probe(quick=True, memory="copy").advice)
    """
    started, chosen = time.monotonic(), choose(device)
    wanted = {} if memory is None else {"memory": memory}
    strategies = declarations.narrow_choices({"memory": tuple(chosen.memory)}, wanted)["memory"]
    with writing(database_path(db)) as opened, _announcer(progress) as announce:
        figures = run_experiments(chosen, [*map(str, strategies)], quick, announce)
        add_probe(opened, chosen, figures)
    return Probe(chosen, figures, time.monotonic() - started)


@contextmanager
def _announcer(progress: bool | None) -> Iterator[Callable[[str], None]]:
    """Names each step: on a terminal in one line, and elsewhere in a line each."""
    # Workers import this module too, and Rich is slow to load.
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True, highlight=False, force_jupyter=False)
    if console.is_terminal and progress is not False:
        # Refreshing by itself would need a thread, which disturbs timings.
        line = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        with line:
            yield lambda label: line.update(f"Measuring {label}", refresh=True)
    else:
        console.quiet = not progress
        yield lambda label: console.print(f"Measuring {label}")


@dataclass(frozen=True)
class Experiment:
    # The keys under which its figures are stored.
    place: tuple[str, ...]
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    supported: bool = True


@dataclass
class _RunExperiment(WorkerRequest[Any]):
    experiment: Experiment
    device: Device
    quick: bool

    def run(self, worker: Worker) -> Any:
        harness = _harness(worker.queue, worker.heartbeat, self.device, self.quick)
        return self.experiment.function(harness, *self.experiment.arguments)


def _planned(device: Device, memory: Sequence[str]) -> Iterator[Experiment]:
    # Skip strategies that the user left out. Keep those that the device lacks, to report that.
    names = [name for name in STRATEGIES if name in memory or name not in device.memory]
    for name in names:
        yield Experiment(("memory", name), experiments.measure_strategy, (name,), name in memory)
    yield Experiment(("access",), experiments.patterns)
    yield Experiment(("local",), experiments.local_memory)
    yield Experiment(("atomics",), experiments.atomics)
    yield Experiment(("arithmetic", "float32"), experiments.arithmetic, ("float32",))
    yield Experiment(
        ("arithmetic", "float64"), experiments.arithmetic, ("float64",), device.float64
    )
    yield Experiment(("launch",), experiments.launches)
    yield Experiment(("shapes",), experiments.shapes)
    yield Experiment(("hop_ns", "indices"), experiments.linked_list, ("copy",))
    for name in names:
        if name.startswith("svm"):
            yield Experiment(("hop_ns", name), experiments.linked_list, (name,), name in memory)


def run_experiments(
    device: Device, memory: Sequence[str], quick: bool, announce: Callable[[str], None]
) -> dict[str, Any]:
    """In the result, None marks what the device lacks. Failed experiments are under `failures`."""
    figures: dict[str, Any] = {"quick": quick, "bytes": buffer_bytes(device, quick)}
    failures: dict[str, str] = {}
    planned, locks = list(_planned(device, memory)), TimingLocks(device)
    client = None
    try:
        for experiment in planned:
            label, value = " ".join(experiment.place), None
            if experiment.supported:
                announce(label)
                client = client or _started(device)
                try:
                    with locks.for_whole_machine():
                        ask = partial(client.ask, timeout=_TIMEOUT)
                        device = replace(device, timer_fault=timer_fault(device, ask))
                        value = client.ask(_RunExperiment(experiment, device, quick), _TIMEOUT)
                except VariantError as error:
                    failures[label] = f"{error.status}: {error}"
                    client.close()
                    client = None
                    continue
            section = figures
            for key in experiment.place[:-1]:
                section = section.setdefault(key, {})
            section[experiment.place[-1]] = value
    finally:
        if client:
            client.close()
    if len(failures) == sum(experiment.supported for experiment in planned):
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
