"""Locks that keep other work away from a timing, in this search and in the user's other ones."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tuner.hardware.device import Device
from tuner.system.locks import ReadWriteLock


def host_lock(closed: threading.Event, folder: str | None = None) -> ReadWriteLock:
    return ReadWriteLock("host", closed, folder)


class TimingLocks:
    """One lock for the host, and one for each GPU. The host's is always taken first.

    With a private `folder`, a search neither waits for other searches nor delays them.
    """

    def __init__(
        self, device: Device, closed: threading.Event | None = None, folder: str | None = None
    ) -> None:
        self.closed = closed or threading.Event()
        self._host = self._device = host_lock(self.closed, folder)
        self._shares_host = device.shares_host
        if device.kind != "cpu":
            self._device = ReadWriteLock(device.slot, self.closed, folder)

    def sharers(self) -> int:
        """How many of this search's workers are using the device, or its cores, right now."""
        return max(1, len((self._host if self._shares_host else self._device).sharers))

    def for_timing(self) -> AbstractContextManager[None]:
        """Nothing else uses the device. With a discrete GPU, the host may go on compiling."""
        return self.for_whole_machine() if self._shares_host else self._turn_on_the_gpu()

    @contextmanager
    def _turn_on_the_gpu(self) -> Iterator[None]:
        with self._host.shared(), self._device.exclusive():
            yield

    def for_whole_machine(self) -> AbstractContextManager[None]:
        """For a run-off or a probe. No search on this machine does anything else."""
        return self._host.exclusive()

    def for_host_work(self) -> AbstractContextManager[None]:
        """For compiling, computing a reference and proposing configs."""
        return self._host.shared()

    def for_untimed_run(self) -> AbstractContextManager[None]:
        """Workers take turns on a GPU, where one kernel's fault can end every context."""
        return self.for_host_work() if self._device is self._host else self._turn_on_the_gpu()

    @contextmanager
    def for_device_setup(self) -> Iterator[None]:
        """For work on the device that several workers may do at once, such as loading data."""
        with self._host.shared(), self._device.shared():
            yield
