"""Locks that keep other work away from a timing, in this search and in the user's other ones."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tuner.hardware.device import Device
from tuner.system.locks import ReadWriteLock


class TimingLocks:
    """The host has a lock, and so has each discrete GPU. The host's is always taken first."""

    def __init__(
        self, device: Device, closed: threading.Event | None = None, folder: str | None = None
    ) -> None:
        """With a `folder` of its own, it neither waits for other searches nor holds them up."""
        self.closed = closed or threading.Event()
        self._host = self._device = ReadWriteLock("host", self.closed, folder)
        if not device.shares_host:
            self._device = ReadWriteLock(device.slot, self.closed, folder)

    def rivals(self) -> int:
        """How many workers of this search are using the host's cores and the device at once."""
        return max(1, len(self._device.sharers))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a trial's timing. Beside a discrete GPU, the host may go on compiling."""
        with ExitStack() as held:
            if self._device is not self._host:
                held.enter_context(self._host.shared())
            held.enter_context(self._device.exclusive())
            yield

    @contextmanager
    def whole_machine(self) -> Iterator[None]:
        """For the timings that decide: no search on this machine does anything else."""
        with self._host.exclusive():
            yield

    def on_host(self) -> AbstractContextManager[None]:
        """For compiling and the like."""
        return self._host.shared()

    def on_device(self) -> AbstractContextManager[None]:
        """For running a variant untimed. On a GPU one that hangs would hold up the others."""
        return self.on_host() if self._device is self._host else self.alone()

    @contextmanager
    def between_timings(self) -> Iterator[None]:
        """For work on the device that several workers may do at once."""
        with self._host.shared(), self._device.shared():
            yield
