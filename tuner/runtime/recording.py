"""Counts the sizes of an application's calls, in the file that `--size @FILE` reads."""

import os
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

from tuner.errors import RequestError
from tuner.space import size_range
from tuner.space.plan import digest
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.system.files import write_atomically
from tuner.system.processes import ReadWriteLock

# After this many calls, a known size no longer causes a write, except once a second.
_PROMPT_CALLS, _SECONDS = 100, 1.0


class Recorder:
    """Adds to the counts that the file has, so that runs and processes can share one."""

    def __init__(self, path: Path, space: BaseSpace) -> None:
        self._path, self._space = path.expanduser().resolve(), space
        self._lock = ReadWriteLock(f"sizes-{digest(str(self._path))}", threading.Event())
        self._unwritten: Counter[Size] = Counter()
        self._calls, self._due, self._process = 0, 0.0, os.getpid()
        self._write()

    def count(self, size: Size, is_new: bool) -> None:
        self._unwritten[size] += 1
        self._calls += 1
        if is_new or self._calls <= _PROMPT_CALLS or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        """A file that cannot be written must not stop the application."""
        try:
            # A forked child has a copy of the counts that its parent will write.
            if self._unwritten and os.getpid() == self._process:
                self._write()
        except RequestError as error:
            warnings.warn(f"Sizes are not recorded. {error}", RuntimeWarning, stacklevel=2)
        self._due = time.monotonic() + _SECONDS

    def _write(self) -> None:
        path = self._path
        try:
            with self._lock.exclusive():
                counts = size_range.read_sizes(path, self._space) if path.exists() else Counter()
                counts.update(self._unwritten)
                write_atomically(size_range.sizes_as_csv(self._space, counts).encode(), path)
        except OSError as error:
            raise RequestError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
        self._unwritten.clear()
