"""Turns `--device` and `--cluster` into groups of identical devices. Each group shares a search."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from tuner.errors import CltuneError
from tuner.hardware.device import (
    Device,
    Selector,
    is_all,
    is_index,
    matching,
    preferred,
    without_stand_ins,
)
from tuner.measure import health
from tuner.measure.client import WorkerPool
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup
from tuner.space.argument_types import checked

if TYPE_CHECKING:
    from tuner.tuning.dask_backend import Address

T = TypeVar("T")


class AnyEvaluator(Protocol):
    """An `Evaluator` in this process, or one on a Dask worker."""

    def run(self, request: Callable[[Evaluator], T]) -> T: ...

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    notes: list[str]

    def present(self) -> list[Device]:
        """Lists each physical device once for each driver. The list can change between calls."""

    def open(self, setup: Setup, clock: Clock) -> AnyEvaluator: ...

    def release(self, devices: Sequence[Device]) -> None:
        """Ends the workers that were kept for the next search on these devices."""


class LocalBackend:
    """Devices of this machine. Each keeps its workers from one search to the next."""

    def __init__(self, devices: Sequence[Device], started: WorkerPool | None = None) -> None:
        """The first device that is opened gets the `started` workers."""
        self._devices = list(dict.fromkeys(devices))
        self._spare = [started] if started else []
        self._pools: dict[Device, WorkerPool] = {}
        self._lock = threading.Lock()
        self.notes: list[str] = []

    def present(self) -> list[Device]:
        return self._devices

    def open(self, setup: Setup, clock: Clock) -> AnyEvaluator:
        with self._lock:
            if setup.device not in self._pools:
                pool = self._spare.pop() if self._spare else WorkerPool(setup.objective)
                self._pools[setup.device] = pool
        return Evaluator(setup, clock, self._pools[setup.device])

    def release(self, devices: Sequence[Device]) -> None:
        for device in devices:
            if pool := self._pools.pop(device, None):
                pool.close()


@dataclass(frozen=True)
class DeviceGroup:
    """The physical devices of one model. They share a search."""

    backend: Backend
    device: Device
    # None means every device of this model, including those that join later.
    places: frozenset[tuple[str, str]] | None = None
    # Every device that the command uses. Those on one machine share its cores.
    beside: Sequence[Device] = ()

    def members(self) -> list[Device]:
        return [
            each
            for each in self.backend.present()
            if each.model == self.device.model
            and not each.fault
            and (self.places is None or each.place in self.places)
        ]

    def neighbours(self, device: Device) -> int:
        """How many GPUs of the device's machine are searched at once. A CPU or APU runs alone."""
        gpus = (d for d in [device, *self.beside, *self.members()] if not d.shares_host)
        return (
            1 if device.shares_host else len({d.slot for d in gpus if d.machine == device.machine})
        )


@contextmanager
def connected(address: "Address") -> Iterator[Backend]:
    try:
        from tuner.tuning.dask_backend import DaskBackend
    except ModuleNotFoundError:
        raise CltuneError(
            'A cluster needs Dask. In cltune\'s folder, run: pip install ".[cluster]"'
        ) from None
    with DaskBackend(address) as cluster:
        yield cluster


@checked()
def devices(cluster: "Address | None" = None) -> list[Device]:
    """Lists every OpenCL device. One that cannot build a kernel has a `fault`.

    Args:
        cluster: Lists the devices of this Dask cluster, and not those of this machine.

    Example:
        print([(device.index, device.name, device.kind) for device in tuner.devices()])
    """
    if cluster is None:
        return health.devices()
    with connected(cluster) as backend:
        for note in backend.notes:
            logging.getLogger("tuner").warning(note)
        return backend.present()


@contextmanager
def device_groups(
    selectors: Sequence[Selector], cluster: "Address | None", started: WorkerPool | None = None
) -> Iterator[list[DeviceGroup]]:
    """Yields a group for each model, the preferred first. In a cluster, all matches are used."""
    if cluster is None:
        listed = health.devices() if any(map(is_all, selectors)) else []
        pool = started if len(selectors) == 1 else None
        named = [health.choose(each, pool) for each in selectors if not is_all(each)]
        chosen = [*without_stand_ins(listed), *named]
        local = LocalBackend(chosen, started)
        local.notes += _left_out(listed, chosen)
        try:
            yield _by_model(local, chosen, fixed=chosen)
        finally:
            local.release(chosen)
        return
    with connected(cluster) as backend:
        present = backend.present()
        found = [(each, matching(None if is_all(each) else each, present)) for each in selectors]
        loose = [d for each, fitting in found if not _is_one(each) for d in fitting]
        chosen = [device for _, fitting in found for device in without_stand_ins(fitting)]
        backend.notes += _left_out([d for _, fitting in found for d in fitting], chosen)
        yield _by_model(backend, chosen, fixed=[d for d in chosen if d not in loose])


def _left_out(fitting: Sequence[Device], chosen: Sequence[Device]) -> list[str]:
    return [
        f"{device} was left out: it is {device.standing}. Its index, {device.index}, selects it."
        for device in fitting
        if device not in chosen
    ]


def _is_one(selector: Selector) -> bool:
    return is_index(selector) or isinstance(selector, Device)


def _by_model(
    backend: Backend, chosen: Sequence[Device], fixed: Sequence[Device]
) -> list[DeviceGroup]:
    backend.notes += [
        f"{device} was left out: {device.fault}." for device in chosen if device.fault
    ]
    if not (working := preferred([device for device in chosen if not device.fault])):
        raise CltuneError(
            "\n".join([*backend.notes, "Install another OpenCL runtime, or a newer one."])
        )
    found = []
    for model in dict.fromkeys(device.model for device in working):
        own = [device for device in working if device.model == model]
        places = frozenset(d.place for d in own) if all(d in fixed for d in own) else None
        found.append(DeviceGroup(backend, own[0], places, working))
    return found
