"""The devices on the workers of an existing Dask scheduler."""

# In older versions of Dask, `Future` takes no subscript.
from __future__ import annotations

import os
import platform
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import distributed
from distributed.versions import VersionMismatchWarning

from tuner.errors import CltuneError, RequestError
from tuner.fleet import agent, shipping
from tuner.fleet.remote import RemoteEvaluator
from tuner.hardware.device import Device
from tuner.measure.setup import Clock, Setup

if TYPE_CHECKING:
    from tuner.fleet.fleet import Address

_CONNECT_SECONDS = 10
_SURVEY_SECONDS = 120
_REFRESH_SECONDS = 1.0
# Older versions of Dask have no such class.
_ClosedClientError: type[Exception] = getattr(distributed.client, "ClosedClientError", OSError)


def _connect(address: str) -> distributed.Client:
    # With no address at all, Dask would start a cluster of its own, and open ports.
    if not address.strip():
        raise RequestError("The cluster's address is empty. Give one such as tcp://head:8786.")
    if address.endswith(".json") and not Path(address).is_file():
        raise RequestError(f"There is no scheduler file {address}. Check the path.")
    place = {"scheduler_file" if address.endswith(".json") else "address": address}
    try:
        return distributed.Client(**place, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise RequestError(
            f"Cannot use the cluster address {address!r}: {str(error).rstrip('.')}. "
            "Give one such as tcp://head:8786, or the path of a scheduler file."
        ) from None
    except OSError:
        raise CltuneError(
            f"No Dask scheduler answered at {address} within {_CONNECT_SECONDS} s. "
            "Start one with `dask scheduler`, or check the address, the firewall and TLS."
        ) from None


class Cluster:
    """Several searches may use it at once, each from its own thread."""

    def __init__(self, address: Address) -> None:
        # Those versions that matter are checked below, and a user's test data may be large.
        warnings.filterwarnings("ignore", category=VersionMismatchWarning)
        warnings.filterwarnings("ignore", "Sending large graph")
        self._borrowed = isinstance(address, distributed.Client)
        self._client = (
            address if isinstance(address, distributed.Client) else _connect(os.fspath(address))
        )
        self._address = getattr(self._client.scheduler, "address", address)
        self._lock, self._refreshed = threading.RLock(), 0.0
        self._workers: set[str] = set()
        self._surveys: dict[str, distributed.Future[Any]] = {}
        self._devices: dict[str, list[Device]] = {}
        self._misfits: list[str] = []
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        try:
            self._take_stock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._surveys.clear()
        if not self._borrowed:
            with suppress(TimeoutError):
                self._client.close(timeout=_CONNECT_SECONDS)

    def _take_stock(self) -> None:
        deadline = time.monotonic() + _SURVEY_SECONDS
        self._refresh(at_once=True)
        if self._misfits:
            raise CltuneError("\n".join([*self._misfits, "Install the same versions everywhere."]))
        if not self._workers:
            raise CltuneError(
                f"The scheduler at {self._address} has no workers. "
                f"Start one on each machine: dask worker {self._address}"
            )
        while self._surveys and time.monotonic() < deadline:
            time.sleep(0.05)
            self._refresh()
        self.notes += [f"The worker {worker} is too busy to answer." for worker in self._surveys]
        if not self.present():
            raise CltuneError(
                "\n".join(["No worker has an OpenCL device. Install a runtime there.", *self.notes])
            )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError
            yield
        except (OSError, CancelledError, _ClosedClientError):
            raise CltuneError(
                f"The scheduler at {self._address} no longer answers. The finished trials are "
                "stored: start it again, and run the search again."
            ) from None

    def _submit(
        self, worker: str, function: Callable[..., Any], *arguments: Any
    ) -> distributed.Future[Any]:
        with self._reaching():
            return self._client.submit(
                function, *arguments, workers=[worker], pure=False, priority=100
            )

    def _refresh(self, at_once: bool = False) -> None:
        with self._lock, self._reaching():
            if at_once or time.monotonic() > self._refreshed + _REFRESH_SECONDS:
                workers = set(self._client.nthreads(callback_timeout=3 * _CONNECT_SECONDS))
                for worker in self._fitting(sorted(workers - self._workers)):
                    self._surveys[worker] = self._submit(worker, agent.survey)
                self._workers, self._refreshed = workers, time.monotonic()
            for worker, survey in list(self._surveys.items()):
                if worker not in self._workers:
                    del self._surveys[worker]
                elif survey.done():
                    found = survey.exception() or survey.result()
                    del self._surveys[worker]
                    if isinstance(found, list):
                        self._devices[worker] = found
                    else:
                        self.notes.append(f"The worker {worker} was left out: {found}.")

    def _fitting(self, workers: list[str]) -> Iterator[str]:
        """Asked with the standard library's functions, which a worker has even without cltune."""
        if not workers:
            return
        ask = partial(self._client.run, workers=workers, on_error="return")
        versions, pythons = ask(metadata.version, "cltune"), ask(platform.python_version_tuple)
        own = _versions(metadata.version("cltune"), platform.python_version_tuple())
        for worker in workers:
            if isinstance(pythons.get(worker), tuple | list):
                if (theirs := _versions(versions.get(worker), pythons[worker])) == own:
                    yield worker
                else:
                    self._misfits.append(f"The worker {worker} has {theirs}. Here it is {own}.")
                    self.notes.append(self._misfits[-1])

    def _alive(self, worker: str, at_once: bool) -> bool:
        self._refresh(at_once)
        return worker in self._workers

    def present(self) -> list[Device]:
        with self._lock:
            self._refresh()
            merged: dict[object, Device] = {}
            for worker in sorted(self._workers & self._devices.keys()):
                for device in self._devices[worker]:
                    key = (device.place, device.model, device.fault)
                    first = merged.get(key, device)
                    merged[key] = replace(first, workers=(*first.workers, worker))
        ordered = sorted(merged.values(), key=lambda d: (d.host, d.machine, d.index, d.slot))
        return [replace(d, index=index, selector=d.id) for index, d in enumerate(ordered)]

    def open(self, setup: Setup, clock: Clock) -> RemoteEvaluator:
        worker = setup.device.workers[0]
        submit, alive = partial(self._submit, worker), partial(self._alive, worker)
        return RemoteEvaluator(submit, alive, shipping.shipped(setup), clock)


def _versions(cltune: object, python: tuple[str, ...]) -> str:
    """Python's counts too, since a pickled function is bytecode."""
    package = f"cltune {cltune}" if isinstance(cltune, str) else "no cltune"
    return f"{package} on Python {python[0]}.{python[1]}"
