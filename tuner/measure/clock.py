"""Adds up where a search's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @contextmanager
    def spend(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[activity] += time.monotonic() - started
                self.counts[activity] += 1

    def take(self) -> list[tuple[str, float, int]]:
        """What was spent since the last call, for a clock in another process."""
        with self._lock:
            spent = [(name, seconds, self.counts[name]) for name, seconds in self.seconds.items()]
            self.seconds.clear()
            self.counts.clear()
        return spent

    def add(self, spent: Iterable[tuple[str, float, int]]) -> None:
        with self._lock:
            for name, seconds, count in spent:
                self.seconds[name] += seconds
                self.counts[name] += count

    def move(self, seconds: float, booked: str, actual: str) -> None:
        with self._lock:
            self.seconds[booked] -= seconds
            self.seconds[actual] += seconds
