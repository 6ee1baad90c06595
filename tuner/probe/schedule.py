"""Runs the experiments one after another in a worker, and collects their figures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from tuner.errors import CltuneError, VariantError
from tuner.hardware.device import Device
from tuner.measure.client import WorkerClient, timer_fault
from tuner.measure.locks import TimingLocks
from tuner.opencl.memory import STRATEGIES
from tuner.probe import access, strategies, units
from tuner.probe.rig import Rig, buffer_bytes

# For one kernel or one compile, and not for a whole experiment.
_TIMEOUT = 120.0
_REMEDY = "Run `cltune devices` to check the device."


@dataclass(frozen=True)
class Experiment:
    # The keys under which its figures are kept.
    place: tuple[str, ...]
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    supported: bool = True


def _experiments(device: Device, memory: Sequence[str]) -> Iterator[Experiment]:
    # Those that are on offer and not wanted stay out. Those not on offer are listed as such.
    names = [name for name in STRATEGIES if name in memory or name not in device.memory]
    for name in names:
        yield Experiment(("memory", name), strategies.measure, (name,), name in memory)
    yield Experiment(("access",), access.patterns)
    yield Experiment(("local",), units.local_memory)
    yield Experiment(("atomics",), units.atomics)
    yield Experiment(("arithmetic", "float32"), units.arithmetic, ("float32",))
    yield Experiment(("arithmetic", "float64"), units.arithmetic, ("float64",), device.float64)
    yield Experiment(("launch",), access.launches)
    yield Experiment(("shapes",), access.shapes)
    yield Experiment(("hop_ns", "indices"), access.linked_list, ("copy",))
    for name in (name for name in names if name.startswith("svm")):
        yield Experiment(("hop_ns", name), access.linked_list, (name,), name in memory)


def run(
    device: Device, memory: Sequence[str], quick: bool, announce: Callable[[str], None]
) -> dict[str, Any]:
    """None stands for what the device lacks. What failed is absent, and named under `failures`."""
    figures: dict[str, Any] = {"quick": quick, "bytes": buffer_bytes(device, quick)}
    failures: dict[str, str] = {}
    worker, locks = None, TimingLocks(device)
    try:
        for experiment in _experiments(device, memory):
            label, value = " ".join(experiment.place), None
            if experiment.supported:
                announce(label)
                worker = worker or _started(device)
                try:
                    with locks.whole_machine():
                        check = partial(worker.ask, "check_timer", timeout=_TIMEOUT)
                        device = replace(device, timer_fault=timer_fault(device, check))
                        request = (device, quick, experiment.function, experiment.arguments)
                        value = worker.ask("experiment", _in_worker, *request, timeout=_TIMEOUT)
                except VariantError as error:
                    failures[label] = f"{error.status}: {error}"
                    worker.close()
                    worker = None
                    continue
            *outer, last = experiment.place
            (figures.setdefault(outer[0], {}) if outer else figures)[last] = value
    finally:
        if worker:
            worker.close()
    if len(failures) == sum(experiment.supported for experiment in _experiments(device, memory)):
        raise CltuneError(f"No probe ran on {device}: {next(iter(failures.values()))} {_REMEDY}")
    return {**figures, "timer_fault": device.timer_fault or None, "failures": failures}


def _started(device: Device) -> WorkerClient:
    worker = WorkerClient()
    try:
        worker.ask("open", device, timeout=_TIMEOUT)
    except VariantError as error:
        worker.close()
        raise CltuneError(f"A worker could not open {device}: {error} {_REMEDY}") from None
    return worker


_rig = cache(Rig)


def _in_worker(
    queue: Any,
    heartbeat: Callable[[], None],
    device: Device,
    quick: bool,
    function: Callable[..., Any],
    arguments: Sequence[Any],
) -> Any:
    return function(_rig(queue, heartbeat, device, quick), *arguments)
