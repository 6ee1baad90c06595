"""Times one buffer's way to a kernel and back, while the kernel's other buffers stay resident."""

import time
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from tuner import host
from tuner.opencl.strategies import STRATEGIES, Copy, Memory
from tuner.space.plan import Array, BufferPlan
from tuner.trial import Timing


class CopyToHostMemory(Copy):
    """The calls of `copy`, on a buffer with CL_MEM_ALLOC_HOST_PTR. No space offers it."""

    name = "copy_alloc_host"

    def allocate(self) -> Any:
        flags = self.access | cl.mem_flags.ALLOC_HOST_PTR
        return cl.Buffer(self.context, flags, self.buffer.nbytes)


_STRATEGIES: dict[str, type[Memory]] = {**STRATEGIES, CopyToHostMemory.name: CopyToHostMemory}


def time_transfers(
    queue: cl.CommandQueue,
    buffer: BufferPlan,
    data: Array,
    strategy: str,
    launch: Callable[[Any], float],
    is_new: bool,
) -> Timing:
    """`launch` runs the kernel on the memory that it is given, and returns its time in ms.

    With `is_new`, making the buffer and its first use count too.
    """
    array = host.page_aligned(buffer.shape, buffer.dtype)
    host.copy(array, data)
    started = time.perf_counter()
    memory = _STRATEGIES[strategy](queue, buffer)
    try:
        timing = _one_call(memory, array, launch, started)
        if not is_new:
            host.copy(array, data)
            timing = _one_call(memory, array, launch, time.perf_counter())
    finally:
        queue.finish()
        memory.release()
    return timing


def _one_call(
    memory: Memory, array: Array, launch: Callable[[Any], float], started: float
) -> Timing:
    is_adopted = memory.adopt(array, array.itemsize)
    if not is_adopted:
        memory.prepare()
        memory.upload(array)
    memory.queue.finish()
    upload_ms = (time.perf_counter() - started) * 1e3
    kernel_ms = launch(memory.argument)
    started = time.perf_counter()
    if is_adopted:
        memory.settle()
    else:
        memory.download(array)
    memory.queue.finish()
    memory.disown()
    return Timing(upload_ms, kernel_ms, (time.perf_counter() - started) * 1e3)
