"""A readers-writer lock among one user's processes and threads."""

import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tuner.system import native

_RETRY_SECONDS = 0.005


class ReadWriteLock:
    """Made of two file locks, which a killed process releases. Setting `closed` ends a wait."""

    def __init__(self, name: str, closed: threading.Event, folder: str | None = None) -> None:
        self._stem = Path(folder or tempfile.gettempdir()) / f"cltune-{name}"
        self._closed, self._own_turn = closed, threading.Lock()
        # The threads that hold the shared lock through this object.
        self.sharers: set[int] = set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._own_turn, self._enter(shared=False):
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        if threading.get_ident() in self.sharers:
            yield
            return
        with self._enter(shared=True):
            self.sharers.add(threading.get_ident())
            try:
                yield
            finally:
                self.sharers.discard(threading.get_ident())

    @contextmanager
    def _enter(self, shared: bool) -> Iterator[None]:
        with ExitStack() as held:
            # A waiter holds the queue lock, so that a stream of readers cannot starve a writer.
            with self._locked("queue", shared=False):
                held.enter_context(self._locked("lock", shared))
            yield

    @contextmanager
    def _locked(self, suffix: str, shared: bool) -> Iterator[None]:
        descriptor = native.open_lock(f"{self._stem}.{suffix}")
        try:
            while not native.try_lock(descriptor, shared):
                if self._closed.wait(_RETRY_SECONDS):
                    raise CancelledError
            yield
        finally:
            native.unlock(descriptor)
            os.close(descriptor)
