"""What runs in a Dask worker. Variants run in its child processes, as they do anywhere."""

import pickle
import socket
import threading
import weakref
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import distributed

from tuner.errors import CltuneError, RequestError
from tuner.fleet.fleet import LostError
from tuner.hardware.device import Device
from tuner.measure import health
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup, require_fit
from tuner.system import machine


def survey() -> list[Device] | str:
    """The devices, or why there are none."""
    place: dict[str, Any] = {"machine": machine.identity(), "host": socket.gethostname()}
    try:
        return [replace(device, **place) for device in health.devices()]
    except CltuneError as error:
        return str(error).partition(". ")[0]


class Lease:
    """A task's result that holds a evaluator. Dask drops it with its client, which closes the evaluator."""

    def __init__(self) -> None:
        self.evaluator: Evaluator | None = None
        self.clock = Clock()
        self._in_use, self._closed = threading.Lock(), False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Processes cannot be spilled to disk or moved, so a copy is empty.
        return Lease, ()

    def _open(self, shipped: bytes) -> None:
        try:
            setup: Setup = pickle.loads(shipped)
        except (ImportError, AttributeError) as error:
            raise RequestError(
                f"A worker on {socket.gethostname()} cannot load the space: {error}. "
                "Install there the packages that its reference imports."
            ) from None
        require_fit(setup)
        self.evaluator = Evaluator(setup, self.clock)
        self._finalizer = weakref.finalize(self, self.evaluator.close)

    def call(self, method: str, *arguments: Any) -> Any:
        if method == "close":
            self._closed = True
            if self.evaluator:
                self.evaluator.cancel()
        with self._in_use:
            if method == "close":
                return self.evaluator and self._finalizer()
            if self._closed or (method != "open" and self.evaluator is None):
                raise LostError
            return (self._open if method == "open" else getattr(self.evaluator, method))(*arguments)


def call(lease: Lease, method: str, arguments: bytes) -> bytes:
    """Pickled both ways, so that Dask takes nothing in a plan for a task of its own."""
    # This only waits for child processes, and must not hold up the worker's other devices.
    distributed.secede()
    try:
        answer = lease.call(method, *pickle.loads(arguments))
    except (CltuneError, LostError, CancelledError) as error:
        answer = error.with_traceback(None)
    return pickle.dumps((answer, lease.clock.take()))
