"""Keeps a timing apart from whatever would disturb it, in this search and in the user's others."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tuner.hardware.device import Device

_RETRY_SECONDS = 0.005


class Gate:
    """The host has a lock, and so has each discrete GPU. The host's is always taken first."""

    def __init__(self, device: Device, closed: threading.Event | None = None) -> None:
        self.closed = closed or threading.Event()
        self._host = _Lock("host", self.closed)
        self._device = self._host if device.shares_host else _Lock(device.slot, self.closed)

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
    def in_silence(self) -> Iterator[None]:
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


class _Lock:
    """A readers-writer lock made of two file locks, which a killed process gives back."""

    def __init__(self, name: str, closed: threading.Event) -> None:
        self._stem = Path(tempfile.gettempdir()) / f"cltune-{os.getuid()}-{name}"
        self._closed, self._own_turn = closed, threading.Lock()
        self.sharers: set[int] = set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._own_turn, self._enter(fcntl.LOCK_EX):
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        if threading.get_ident() in self.sharers:
            yield
            return
        with self._enter(fcntl.LOCK_SH):
            self.sharers.add(threading.get_ident())
            try:
                yield
            finally:
                self.sharers.discard(threading.get_ident())

    @contextmanager
    def _enter(self, mode: int) -> Iterator[None]:
        with ExitStack() as held:
            # Whoever waits holds the queue, so that a stream of compiles cannot starve a timing.
            with self._locked(".queue", fcntl.LOCK_EX):
                held.enter_context(self._locked(".lock", mode))
            yield

    @contextmanager
    def _locked(self, suffix: str, mode: int) -> Iterator[None]:
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(self._stem.with_suffix(suffix), flags, 0o600)
        try:
            while True:
                try:
                    fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if self._closed.wait(_RETRY_SECONDS):
                        raise CancelledError from None
            yield
        finally:
            os.close(descriptor)
