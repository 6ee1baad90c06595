"""Passes over large host arrays, on several cores where one cannot fill the memory bus."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

PAGE = 4096
_PART_BYTES = 4 * 2**20


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cores(), 12), thread_name_prefix="cltune-host")


def in_parts(function: Callable[..., T], *arrays: NDArray[Any]) -> list[T]:
    """Calls `function` on matching slices of arrays that have one shape."""
    first = arrays[0]
    parts = min(first.nbytes // _PART_BYTES, len(first)) if first.ndim else 1
    if parts < 2:
        return [function(*arrays)]
    return list(_pool().map(function, *(np.array_split(array, parts) for array in arrays)))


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
