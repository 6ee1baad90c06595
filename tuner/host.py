"""Copies and scans large host arrays. Uses several threads, as one cannot fill the memory bus."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tuner.system.machine import PAGE, after_fork, cores

T = TypeVar("T")
Inbox = SimpleQueue[Callable[[], None]]

# The inboxes of the threads that wait for a job.
_idle: list[Inbox] = []
# Held during a pass over memory with several threads.
_one_pass = threading.Lock()

# A smaller part is not worth waking a thread for. A larger one does not fit the caches.
LEAST_PART_BYTES, MOST_PART_BYTES = 3 * 2**20, 8 * 2**20
MOST_THREADS = 12
# Each part of a copy takes the interpreter's lock twice, and a thread that finds it taken sleeps
# for 30 µs. So more threads, or smaller parts, gained nothing on 16 cores.
MOST_COPIERS, COPIED_PART_BYTES = 8, 2**21
# Intel's GPUs use host memory in place only if its length is a multiple of this.
PADDING = 64
# Three queues keep upload, kernel and download busy. More only speed up the staging copies.
LEAST_QUEUES, MOST_QUEUES = 3, 8
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def _forget_threads() -> None:
    """A forked child has none of the threads, also not one that held the lock."""
    _idle.clear()
    if _one_pass.locked():
        _one_pass.release()


after_fork(_forget_threads)


def queue_count(chunks: int) -> int:
    """The queues of a call in chunks. Each has a thread."""
    return min(chunks, max(LEAST_QUEUES, min(cores(), MOST_QUEUES)))


class Job(Generic[T]):
    """A function that another thread runs. Its state is in locks, which Ctrl-C cannot miscount."""

    _result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._error: BaseException | None = None
        self._running, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        with self._running:
            try:
                if self._function:
                    self._result = self._function()
            except BaseException as error:
                self._error = error
        self._unfinished.release()

    def result(self) -> T:
        """Waits for the function, and raises its error if it had one."""
        with self._unfinished:
            if self._error:
                raise self._error
            return self._result

    def cancel(self) -> None:
        """Afterwards the function does not run any more. If it is running, this waits."""
        self._function = None
        with self._running:
            pass


class Team:
    """Threads that take jobs in turn. Leaving the `with` cancels the jobs that have not begun."""

    def __init__(self, threads: int) -> None:
        self._inboxes = [_idle_thread() for _ in range(threads)]
        self._jobs: list[Job[Any]] = []

    def start(self, function: Callable[[], T]) -> Job[T]:
        job, inbox = Job(function), self._inboxes[len(self._jobs) % len(self._inboxes)]
        self._jobs.append(job)
        inbox.put(job.run)
        return job

    def start_copy(self, target: NDArray[Any], source: NDArray[Any]) -> list[Job[None]]:
        """Starts a job for each part of the copy."""
        rows = len(target)
        count = min(-(-target.nbytes // COPIED_PART_BYTES), rows)
        parts = (slice(rows * n // count, rows * (n + 1) // count) for n in range(count))
        return [self.start(partial(np.copyto, target[part], source[part])) for part in parts]

    def wait(self) -> None:
        for job in self._jobs:
            job.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # After an error or Ctrl-C, no job may go on to use the caller's memory.
        for job in self._jobs:
            job.cancel()
        _idle.extend(self._inboxes)


def run_together(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Runs them at the same time: the first in this thread, and the others in waiting ones."""
    with Team(len(functions) - 1) as team:
        others = [team.start(function) for function in functions[1:]]
        return [functions[0](), *(job.result() for job in others)]


def copier_count() -> int:
    """The threads that copy while this one enqueues."""
    return min(max(cores() - 1, 1), MOST_COPIERS)


def _idle_thread() -> Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox: Inbox = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(inbox,), name="cltune-host", daemon=True).start()
        return inbox


def _run_jobs(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def in_parts(function: Callable[..., T], *arrays: NDArray[Any]) -> list[T]:
    """Calls `function` on matching slices of arrays of one shape, in no particular order."""
    first = arrays[0]
    rows = len(first) if first.ndim else 1
    threads = min(first.nbytes // LEAST_PART_BYTES, rows, MOST_THREADS)
    if threads < 2:
        return [function(*arrays)]
    threads = min(threads, cores())
    parts = min(threads * -(-first.nbytes // (threads * MOST_PART_BYTES)), rows)
    # All threads take slices from one iterator, so a delayed thread does not hold up the rest.
    slices = iter([slice(rows * n // parts, rows * (n + 1) // parts) for n in range(parts)])

    def work() -> list[T]:
        return [function(*(array[part] for array in arrays)) for part in slices]

    # One pass already fills the memory bus. Taking turns also lets the first chunk finish early.
    with _one_pass:
        return [result for own in run_together([work] * threads) for result in own]


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    in_parts(np.copyto, target, source)


def address(array: NDArray[Any]) -> int:
    try:
        # Several times quicker than `ctypes.data`, but only for writable arrays of plain types.
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):
        return array.ctypes.data


class PitchedRows(NamedTuple):
    """An array as rows of adjacent elements that lie a fixed distance apart, as in a crop."""

    # All memory from its first element to its last, with the gaps.
    span: NDArray[Any]
    height: int
    row_bytes: int
    pitch_bytes: int


def as_rows(array: NDArray[Any]) -> PitchedRows | None:
    """Rows are as long as they can be. Returns None if the array has another layout."""
    axes = [(n, stride) for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]
    row = array.itemsize
    while axes and axes[-1][1] == row:
        row *= axes.pop()[0]
    count, pitch = 1, axes[-1][1] if axes else row
    while axes and axes[-1][1] == count * pitch:
        count *= axes.pop()[0]
    if axes or pitch < row or pitch % array.itemsize or not array.flags.aligned:
        return None
    length = ((count - 1) * pitch + row) // array.itemsize
    span = np.lib.stride_tricks.as_strided(array, (length,), (array.itemsize,))
    return PitchedRows(span, count, row, pitch)


def page_aligned(shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
    """An empty array that starts `offset` bytes into a page."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + 2 * PAGE + offset, np.uint8)
    start = -address(raw) % PAGE + offset
    return raw[start : start + nbytes].view(dtype).reshape(shape)
