"""What a search asks of wherever its devices are."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tuner.errors import CltuneError
from tuner.hardware.device import Device
from tuner.measure.evaluator import Evaluator, SearchContext, Started
from tuner.measure.setup import Clock, Job, Setup
from tuner.trial import Trial

if TYPE_CHECKING:
    from distributed import Client

    Address = str | os.PathLike[str] | Client


class LostError(Exception):
    """A evaluator has gone with its machine, which says nothing of the configs that were on it."""


class AnyEvaluator(Protocol):
    def start(self, context: SearchContext) -> Started: ...

    def step(
        self, jobs: Sequence[Job], context: SearchContext, seconds: float
    ) -> tuple[list[Trial], Job | None]: ...

    def run_off(
        self, jobs: Sequence[Job], seconds: float, fresh: bool, reference_job: Job | None
    ) -> list[Trial]: ...

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]: ...

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class Fleet(Protocol):
    notes: list[str]

    def present(self) -> list[Device]:
        """Each physical device once for each of its drivers. It may change from call to call."""

    def open(self, setup: Setup, clock: Clock) -> AnyEvaluator: ...


class Machine:
    """Devices of this machine."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = list(dict.fromkeys(devices))
        self.notes: list[str] = []

    def present(self) -> list[Device]:
        return self._devices

    def open(self, setup: Setup, clock: Clock) -> AnyEvaluator:
        return Evaluator(setup, clock)


@dataclass(frozen=True)
class Team:
    """The instances of one model of device, which share a search."""

    fleet: Fleet
    device: Device
    # None for all there are, and all that join.
    places: frozenset[tuple[str, str]] | None = None
    # Every device that the command uses, so that those of one machine share its cores.
    beside: Sequence[Device] = ()

    def members(self) -> list[Device]:
        return [
            each
            for each in self.fleet.present()
            if each.model == self.device.model
            and not each.fault
            and (self.places is None or each.place in self.places)
        ]

    def neighbours(self, device: Device) -> int:
        """A CPU or an APU is searched with nothing beside it."""
        gpus = (d for d in [device, *self.beside, *self.members()] if not d.shares_host)
        return (
            1 if device.shares_host else len({d.slot for d in gpus if d.machine == device.machine})
        )


@contextmanager
def connected(address: "Address") -> Iterator[Fleet]:
    try:
        from tuner.fleet.cluster import Cluster
    except ModuleNotFoundError:
        raise CltuneError(
            'A cluster needs Dask. In cltune\'s folder, run: pip install ".[cluster]"'
        ) from None
    with Cluster(address) as cluster:
        yield cluster
