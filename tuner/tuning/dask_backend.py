"""Runs evaluators on the workers of an existing Dask scheduler.

`DaskBackend` and `RemoteEvaluator` run in the searching process. `Lease` runs in a Dask worker.
Kernels run in that worker's child processes, as they do on one machine.
"""

import os
import pickle
import platform
import socket
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle
import distributed
from distributed.client import ClosedClientError
from distributed.versions import VersionMismatchWarning

from tuner.errors import CltuneError, RequestError, WorkerLostError
from tuner.hardware.device import Device
from tuner.measure import health
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup, require_fit
from tuner.system import machine

T = TypeVar("T")
Address = str | os.PathLike[str] | distributed.Client

_CONNECT_SECONDS = 10
_SURVEY_SECONDS = 120
_REFRESH_SECONDS = 1.0
_POLL_SECONDS = 0.5
# How long to wait for an evaluator to close. Dropping its lease also closes it.
_CLOSING_SECONDS = 5.0
# cloudpickle's list of modules to pickle by value is global.
_one_at_a_time = threading.Lock()


def _connect(address: str) -> distributed.Client:
    # Given no address, Dask would start a cluster of its own and open ports.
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


class DaskBackend:
    """The devices of a Dask cluster. Several searches may use it at once, each in a thread."""

    def __init__(self, address: Address) -> None:
        # cltune checks the versions that matter itself, and large test data is expected.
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
        except (OSError, CancelledError, ClosedClientError):
            raise CltuneError(
                f"The scheduler at {self._address} no longer answers. The finished trials are "
                "stored: start it again, and run the search again."
            ) from None

    def submit(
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
                    self._surveys[worker] = self.submit(worker, list_worker_devices)
                self._workers, self._refreshed = workers, time.monotonic()
            for worker, future in list(self._surveys.items()):
                if worker not in self._workers:
                    del self._surveys[worker]
                elif future.done():
                    found = future.exception() or future.result()
                    del self._surveys[worker]
                    if isinstance(found, list):
                        self._devices[worker] = found
                    else:
                        self.notes.append(f"The worker {worker} was left out: {found}.")

    def _fitting(self, workers: list[str]) -> Iterator[str]:
        """Yields the workers with the right versions. It works even where cltune is missing."""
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

    def has_worker(self, worker: str, at_once: bool = False) -> bool:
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

    def release(self, devices: Sequence[Device]) -> None:
        """No workers are kept, because other users may want the devices."""

    def open(self, setup: Setup, clock: Clock) -> "RemoteEvaluator":
        return RemoteEvaluator(self, setup, clock)


def _versions(cltune: object, python: tuple[str, ...]) -> str:
    """Python's version must match too, because a pickled function is bytecode."""
    package = f"cltune {cltune}" if isinstance(cltune, str) else "no cltune"
    return f"{package} on Python {python[0]}.{python[1]}"


class RemoteEvaluator:
    """Stands in for an `Evaluator` on a Dask worker. Each request is a task on that worker."""

    def __init__(self, backend: DaskBackend, setup: Setup, clock: Clock) -> None:
        self._backend, self._worker, self._clock = backend, setup.device.workers[0], clock
        self._cancelled, self._lost = threading.Event(), False
        shipped = _pickled(setup)
        self._lease = backend.submit(self._worker, Lease)
        self._opening = self._send(lambda lease: lease.open(shipped))
        self._opened = False

    def _send(self, request: Callable[["Lease"], Any]) -> distributed.Future[Any]:
        return self._backend.submit(
            self._worker, _in_worker, self._lease, cloudpickle.dumps(request)
        )

    def _receive(self, future: distributed.Future[Any]) -> Any:
        # Poll, because Dask would wait forever for a task whose only worker is gone.
        while not future.done():
            with suppress(TimeoutError, CancelledError):
                future.exception(_POLL_SECONDS)
            if self._cancelled.is_set():
                raise CancelledError
            if not future.done() and not self._backend.has_worker(self._worker):
                break
        try:
            if future.status not in ("finished", "error"):
                raise WorkerLostError
            answer, spent = pickle.loads(future.result(timeout=30))
        except (WorkerLostError, TimeoutError, CancelledError, distributed.KilledWorker):
            answer, spent = WorkerLostError(), []
        except Exception as error:
            alive = self._backend.has_worker(self._worker, at_once=True)
            answer = CltuneError(f"A worker failed with {error!r}.") if alive else WorkerLostError()
            spent = []
        self._clock.add(spent)
        if isinstance(answer, Exception):
            self._lost = isinstance(answer, WorkerLostError)
            # Raises a clearer error if the scheduler itself is gone.
            self._backend.has_worker(self._worker, at_once=True)
            raise answer
        return answer

    def run(self, request: Callable[[Evaluator], T]) -> T:
        if not self._opened:
            self._receive(self._opening)
            self._opened = True
        answer: T = self._receive(self._send(lambda lease: lease.run(request)))
        return answer

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        """Waits for the evaluator to close, so that the next search has the device to itself."""
        with suppress(CltuneError, TimeoutError, CancelledError):
            if not self._lost:
                self._send(Lease.close).exception(_CLOSING_SECONDS)
        self._opening.release()
        self._lease.release()


@cache
def _installed() -> set[str]:
    return {"tuner", "__main__", *sys.stdlib_module_names, *metadata.packages_distributions()}


def _pickled(setup: Setup) -> bytes:
    """Pickles the user's own modules by value, because the cluster does not have their files."""
    with _one_at_a_time:
        listed = cloudpickle.list_registry_pickle_by_value()
        own = [
            module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in _installed()
            and name not in listed
            and getattr(module, "__name__", None) == name
            and str(getattr(module, "__file__", "")).endswith(".py")
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(setup))
        except Exception as error:
            raise RequestError(
                f"The space cannot travel to the cluster: {error}. Let its reference, fill and "
                "atol use only what can be pickled, and no open file or OpenCL object."
            ) from None
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def list_worker_devices() -> list[Device] | str:
    """Returns the devices of this Dask worker's machine, or the reason why there are none."""
    place: dict[str, Any] = {"machine": machine.identity(), "host": socket.gethostname()}
    try:
        return [replace(device, **place) for device in health.devices()]
    except CltuneError as error:
        return str(error).partition(". ")[0]


class Lease:
    """Holds an evaluator on a Dask worker. If the client goes away, Dask drops and so closes it."""

    def __init__(self) -> None:
        self.evaluator: Evaluator | None = None
        self.clock = Clock()
        self._in_use, self._closed = threading.Lock(), False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Worker processes cannot be spilled to disk or moved, so a copy of a lease is empty.
        return Lease, ()

    def open(self, shipped: bytes) -> None:
        try:
            setup: Setup = pickle.loads(shipped)
        except (ImportError, AttributeError) as error:
            raise RequestError(
                f"A worker on {socket.gethostname()} cannot load the space: {error}. "
                "Install there the packages that its reference imports."
            ) from None
        require_fit(setup)
        with self._in_use:
            if self._closed:
                raise WorkerLostError
            self.evaluator = Evaluator(setup, self.clock)
            self._finalizer = weakref.finalize(self, self.evaluator.close)

    def run(self, request: Callable[[Evaluator], T]) -> T:
        with self._in_use:
            if self._closed or self.evaluator is None:
                raise WorkerLostError
            return request(self.evaluator)

    def close(self) -> None:
        self._closed = True
        if self.evaluator:
            self.evaluator.cancel()
        with self._in_use:
            if self.evaluator:
                self._finalizer()


def _in_worker(lease: Lease, request: bytes) -> bytes:
    """The request and its answer are pickled, or Dask could mistake parts of a plan for tasks."""
    # This task only waits for child processes. It must not block the worker's other devices.
    distributed.secede()
    try:
        answer = pickle.loads(request)(lease)
    except (CltuneError, WorkerLostError, CancelledError) as error:
        answer = error.with_traceback(None)
    return pickle.dumps((answer, lease.clock.take()))
