"""Times one buffer's way to a kernel and back, while the kernel's other buffers stay resident."""

import time
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Transfers:
    queue: cl.CommandQueue
    buffer: BufferPlan
    data: Array
    # Runs the kernel on the memory that it is given, and returns its time in ms.
    launch: Callable[[Any], float]
    is_discrete: bool

    def timed(self, strategy: str, is_new: bool) -> Timing:
        """With `is_new`, making the buffer and its first use count too."""
        array = host.page_aligned(self.buffer.shape, self.buffer.dtype)
        host.copy(array, self.data)
        started = time.perf_counter()
        memory = _STRATEGIES[strategy](self.queue, self.buffer)
        try:
            timing = self._one_call(memory, array, started)
            if not is_new:
                host.copy(array, self.data)
                timing = self._one_call(memory, array, time.perf_counter())
        finally:
            self.queue.finish()
            memory.release()
        return timing

    def _one_call(self, memory: Memory, array: Array, started: float) -> Timing:
        is_adopted = memory.adopt(array, array.itemsize)
        if not is_adopted:
            memory.prepare()
            memory.upload(array)
        self.queue.finish()
        upload_ms = (time.perf_counter() - started) * 1e3
        first_ms = kernel_ms = self.launch(memory.argument)
        if self.is_discrete and isinstance(memory.argument, cl.Buffer):
            # A driver may move the data at its first use. Later launches do not pay for that.
            if self.buffer.is_output:
                cl.enqueue_copy(self.queue, memory.argument, self.data)
            kernel_ms = min(self.launch(memory.argument), first_ms)
        started = time.perf_counter()
        if is_adopted:
            memory.settle()
        else:
            memory.download(array)
        self.queue.finish()
        memory.disown()
        download_ms = (time.perf_counter() - started) * 1e3
        return Timing(upload_ms + first_ms - kernel_ms, kernel_ms, download_ms)
