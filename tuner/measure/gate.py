"""Keeps a timing apart from whatever would disturb it, in this search and in the user's others."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from tuner.hardware.device import Device

_RETRY_SECONDS = 0.005


class Gate:
    """A readers-writer lock made of two file locks, which a killed process gives back."""

    def __init__(self, device: Device) -> None:
        self._shares_host = device.shares_host
        name = "host" if device.shares_host else f"{device.id}-{device.position[1]}"
        self._stem = Path(tempfile.gettempdir()) / f"cltune-{os.getuid()}-{name}"
        self._own_turn = threading.Lock()
        self._sharing: set[int] = set()
        self.closed = threading.Event()

    def rivals(self) -> int:
        """How many workers of this search are using the host's cores and the device at once."""
        return max(1, len(self._sharing))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For timing."""
        with self._own_turn, self._enter(fcntl.LOCK_EX):
            yield

    def on_host(self) -> AbstractContextManager[None]:
        """For compiling and the like, which disturb a CPU or an APU and no other device."""
        return self.between_timings() if self._shares_host else nullcontext()

    def on_device(self) -> AbstractContextManager[None]:
        """For running a variant untimed. On a GPU one that hangs would hold up the others."""
        return self.between_timings() if self._shares_host else self.alone()

    @contextmanager
    def between_timings(self) -> Iterator[None]:
        """For work that several workers may do at once."""
        if threading.get_ident() in self._sharing:
            yield
            return
        with self._enter(fcntl.LOCK_SH):
            self._sharing.add(threading.get_ident())
            try:
                yield
            finally:
                self._sharing.discard(threading.get_ident())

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
                    if self.closed.wait(_RETRY_SECONDS):
                        raise CancelledError from None
            yield
        finally:
            os.close(descriptor)
