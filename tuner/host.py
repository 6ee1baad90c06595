"""Passes over large host arrays, on several cores where one cannot fill the memory bus."""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tuner.crew import together
from tuner.system.machine import PAGE, after_fork, cores

T = TypeVar("T")

# A smaller part is not worth waking a thread for, and a larger one leaves the caches.
_LEAST_PART_BYTES, _MOST_PART_BYTES = 3 * 2**20, 8 * 2**20
_MOST_THREADS = 12
_one_pass = threading.Lock()
# A thread that held it is not there in a forked child.
after_fork(lambda: _one_pass.release() if _one_pass.locked() else None)


def in_parts(function: Callable[..., T], *arrays: NDArray[Any]) -> list[T]:
    """Calls `function` on matching slices of arrays that have one shape. The order is any."""
    first = arrays[0]
    rows = len(first) if first.ndim else 1
    threads = min(first.nbytes // _LEAST_PART_BYTES, rows, _MOST_THREADS)
    if threads < 2:
        return [function(*arrays)]
    threads = min(threads, cores())
    parts = min(threads * -(-first.nbytes // (threads * _MOST_PART_BYTES)), rows)
    # Shared, so that a thread that is held up leaves its parts to the others.
    slices = iter([slice(rows * n // parts, rows * (n + 1) // parts) for n in range(parts)])

    def work() -> list[T]:
        return [function(*(array[part] for array in arrays)) for part in slices]

    # One pass at a time fills the memory bus, and lets the first of several lanes go ahead.
    with _one_pass:
        return [result for own in together([work] * threads) for result in own]


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    in_parts(np.copyto, target, source)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Page-aligned where it is large enough for a copy to cost more than the aligning."""
    return (page_aligned if math.prod(shape) > 16 * PAGE else np.empty)(shape, dtype)


def page_aligned(shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
    """An empty array that starts `offset` bytes into a page."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + 2 * PAGE + offset, np.uint8)
    start = -raw.ctypes.data % PAGE + offset
    return raw[start : start + nbytes].view(dtype).reshape(shape)
