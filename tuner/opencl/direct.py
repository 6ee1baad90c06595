"""Direct arrays: NumPy arrays in the host memory that a device moves fastest, with no staging.

That is page-locked memory on a discrete GPU, and page-aligned memory on a CPU or an APU. Such an
array's last `base` is a `_Lease`. So its views are recognised, and keep the memory alive.
"""

import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.space.plan import Array
from tuner.system import forks, machine

BYTE = np.dtype("uint8")
# A result with fewer elements is an ordinary array.
LEAST_RESULT_COUNT = 2**16 + 1
# Locking 32 MiB takes 18 ms on an H100. So a program that keeps its results soon gets plain ones.
MOST_RESULTS, MOST_POOLBYTES = 64, 2**30
_MOST_IDLE_BLOCKS = 16


class _Block(NamedTuple):
    # Page-aligned bytes. Page-locked ones stay mapped while this array lives.
    memory: Array
    is_locked: bool


class _Lease:
    """Lends a block to one array and its views. When all are freed, the pool gets it back."""

    __slots__ = ("__array_interface__", "__weakref__", "block", "is_result", "nbytes", "pool")

    def __init__(self, block: _Block, pool: "Pool | None" = None, is_result: bool = False) -> None:
        self.block, self.pool, self.is_result = block, pool, is_result
        data, shape = (host.address(block.memory), False), block.memory.shape
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}

    @property
    def memory(self) -> Array:
        return self.block.memory

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array: Array = np.ndarray(shape, dtype, np.asarray(self))
        self.nbytes = array.nbytes
        return array

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the module's names may be gone already.
        if self.pool and not is_finalizing():
            self.pool.take_back(self.block, self.is_result)


def _lease_of(array: Array) -> _Lease | None:
    owner: Any = array.base
    while owner is not None and type(owner) is not _Lease:
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return owner


def is_locked(array: Array) -> bool:
    lease = None if array.base is None else _lease_of(array)
    return lease is not None and lease.block.is_locked


def padded_bytes(array: Array) -> Array:
    """The bytes of a contiguous array with the padding after it, or else the array itself."""
    lease = _lease_of(array) if array.nbytes % host.PADDING else None
    if lease is None:
        return array
    start = host.address(array) - host.address(lease.block.memory)
    # The bytes after a view in the middle of an array belong to other elements.
    is_last = start + array.nbytes == lease.nbytes
    return lease.block.memory[start : start + padded(array.nbytes)] if is_last else array


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % host.PADDING


def page_locked(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array that belongs to no pool. Raises the driver's error if there is no such memory."""
    return _Lease(_locked_block(queue, math.prod(shape) * dtype.itemsize)).array(shape, dtype)


def _locked_block(queue: cl.CommandQueue, nbytes: int) -> _Block:
    # OpenCL promises less alignment than a page.
    whole = padded(nbytes) + machine.PAGE
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, whole)
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    mapping = cl.enqueue_map_buffer(queue, buffer, access, 0, (whole,), BYTE)[0]
    return _Block(mapping[-host.address(mapping) % machine.PAGE :][: padded(nbytes)], True)


class Pool:
    """Hands out direct arrays for one device, and reuses the memory of those that are gone."""

    def __init__(self, queue: cl.CommandQueue, locks: bool) -> None:
        # The pool has its own queue, so that mapping a block does not wait for a user's kernels.
        self._queue = cl.CommandQueue(queue.context, queue.device)
        # Intel's CPU runtime frees a context even while a queue still uses it.
        self._context = queue.context
        self._locks, self._forks = locks, machine.forks()
        # NVIDIA also takes as much device memory as it locks.
        room = min(queue.device.global_mem_size, machine.physical_memory())
        # Locked memory cannot be paged out. Past these limits, arrays are ordinary ones.
        self._most_locked, self._most_pooled = room // 2, min(MOST_POOLBYTES, room // 8)
        self._lock = threading.Lock()
        # Garbage collection can return a block at any time, even while this thread has the lock.
        self._returned: deque[tuple[_Block, bool]] = deque()
        self._idle: list[_Block] = []
        self._locked_bytes = self._result_bytes = self._results = 0

    def holds(self, array: Array) -> bool:
        """Whether the array is direct for this device."""
        lease = None if array.base is None else _lease_of(array)
        return lease is not None and (lease.block.is_locked or not self._locks)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_result: bool = False) -> Array:
        """Past the limits, the array is an ordinary one."""
        count = math.prod(shape)
        # After a fork, the idle blocks may be shared with the parent.
        if (is_result and count < LEAST_RESULT_COUNT) or machine.forks() != self._forks:
            return np.empty(shape, dtype)
        with self._lock:
            self._sort_returned()
            block = self._block(count * dtype.itemsize, is_result)
            if block and is_result:
                self._result_bytes += block.memory.size
                self._results += 1
        if block is None:
            return host.page_aligned(shape, dtype)
        lease = _Lease(block, self, is_result)
        if block.is_locked:
            forks.keep_private(lease)
        return lease.array(shape, dtype)

    def empty_result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.empty(shape, dtype, is_result=True)

    def _block(self, nbytes: int, is_result: bool) -> _Block | None:
        # Rounded up by at most an eighth, so that a block can serve similar sizes.
        step = max(machine.PAGE, 1 << max(nbytes.bit_length() - 4, 0))
        size = max(nbytes + -nbytes % step, step)
        is_full = self._results >= MOST_RESULTS or self._result_bytes + size > self._most_pooled
        if is_result and is_full:
            return None
        sizes = [block.memory.size for block in self._idle]
        if fitting := [at for at, own in enumerate(sizes) if size <= own <= 2 * size]:
            # Take the smallest. Of equal blocks take the latest, which may still be in a cache.
            return self._idle.pop(min(reversed(fitting), key=sizes.__getitem__))
        if not self._locks:
            return _Block(host.page_aligned((size,), BYTE), False)
        if self._locked_bytes + size > self._most_locked:
            return None
        try:
            block = _locked_block(self._queue, size)
        except cl.Error:
            return None
        self._locked_bytes += size
        return block

    def take_back(self, block: _Block, is_result: bool) -> None:
        self._returned.append((block, is_result))
        # A forked child must not call the driver.
        if machine.forks() == self._forks and self._lock.acquire(blocking=False):
            try:
                self._sort_returned()
            finally:
                self._lock.release()

    def _sort_returned(self) -> None:
        while self._returned:
            block, is_result = self._returned.popleft()
            if is_result:
                self._result_bytes -= block.memory.size
                self._results -= 1
            if block.memory.size > self._most_pooled:
                self._drop(block)
            else:
                self._idle.append(block)
        idle = self._idle
        while len(idle) > _MOST_IDLE_BLOCKS or sum(x.memory.size for x in idle) > self._most_pooled:
            self._drop(idle.pop(0))

    def _drop(self, block: _Block) -> None:
        if block.is_locked:
            self._locked_bytes -= block.memory.size


_pools: "weakref.WeakValueDictionary[object, Pool]" = weakref.WeakValueDictionary()


def pool_of(queue: cl.CommandQueue, locks: bool) -> Pool:
    """All users of a device share one pool, so that its limits hold for the whole process."""
    key = (queue.device.int_ptr, locks, machine.forks())
    return _pools.get(key) or _pools.setdefault(key, Pool(queue, locks))
