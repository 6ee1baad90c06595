"""Copies and scans large host arrays. Uses several threads, as one cannot fill the memory bus."""

import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar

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
# For `Copiers`. Each part takes the interpreter's lock twice, and a thread that finds it taken
# sleeps for 30 µs. So more threads, or smaller parts, were slower on 16 cores.
MOST_COPIERS, COPIED_PART_BYTES = 6, 2**21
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


def run_together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Runs the jobs at the same time: the first in this thread, and the others in waiting ones."""
    results: list[Any] = [None] * len(jobs)
    errors: list[BaseException] = []
    done: SimpleQueue[None] = SimpleQueue()

    def hand_over(number: int, inbox: Inbox) -> None:
        def work() -> None:
            try:
                results[number] = jobs[number]()
            except BaseException as error:
                errors.append(error)
            _idle.append(inbox)
            done.put(None)

        inbox.put(work)

    running = 0
    try:
        for number in range(1, len(jobs)):
            hand_over(number, _idle_thread())
            running += 1
        results[0] = jobs[0]()
        while running:
            done.get()
            running -= 1
    finally:
        # Wait even after an error or Ctrl-C, because the jobs use the caller's memory.
        for _ in range(running):
            done.get()
    if errors:
        raise errors[0]
    return results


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


class Copiers:
    """Threads that copy arrays while the caller goes on. Leaving the `with` waits for them."""

    def __enter__(self) -> Self:
        self._inboxes = [_idle_thread() for _ in range(min(max(cores() - 1, 1), MOST_COPIERS))]
        self._turns = itertools.cycle(self._inboxes)
        self._started: list[PendingCopy] = []
        return self

    def start(self, target: NDArray[Any], source: NDArray[Any]) -> "PendingCopy":
        """Copies start in the order of these calls."""
        pending, rows = PendingCopy(), len(target)
        self._started.append(pending)
        parts = min(-(-target.nbytes // COPIED_PART_BYTES), rows)
        for number in range(parts):
            part = slice(rows * number // parts, rows * (number + 1) // parts)
            pending.add(next(self._turns), target[part], source[part])
        return pending

    def __exit__(self, *error: object) -> None:
        # Wait even after an error or Ctrl-C, because the threads use the caller's memory.
        with ExitStack() as each:
            each.callback(_idle.extend, self._inboxes)
            for pending in self._started:
                each.callback(pending.wait)


class PendingCopy:
    """The parts of one copy, which other threads make."""

    def __init__(self) -> None:
        self._running = 0
        self._ended: SimpleQueue[BaseException | None] = SimpleQueue()

    def add(self, inbox: Inbox, target: NDArray[Any], source: NDArray[Any]) -> None:
        def work() -> None:
            try:
                np.copyto(target, source)
            except BaseException as error:
                self._ended.put(error)
            else:
                self._ended.put(None)

        inbox.put(work)
        self._running += 1

    def wait(self) -> None:
        errors = []
        while self._running:
            errors.append(self._ended.get())
            self._running -= 1
        if error := next(filter(None, errors), None):
            raise error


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
