"""Copies on the device, for arrays that a kernel cannot take as they are."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.opencl.program import build
from tuner.space.layout import Layout
from tuner.space.source import render_own_template

_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2"}
_GROUP = 64


def allocate_like(array: Any, queue: cl.CommandQueue, nbytes: int) -> Any:
    """Allocates SVM or a buffer. Both are freed only after the commands that use them have run."""
    if hasattr(array.base_data, "svm_ptr"):
        return cl.SVMAllocation(queue.context, nbytes, 0, cl.mem_flags.READ_WRITE, queue)
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)


def copy(queue: cl.CommandQueue, target: Any, to: int, source: Any, start: int, count: int) -> Any:
    if hasattr(source, "svm_ptr"):
        # pyopencl takes no offsets for SVM, so slice it.
        parts = cl.SVM(target.buf[to : to + count]), cl.SVM(source.buf[start : start + count])
        return cl.enqueue_copy(queue, *parts, is_blocking=False)
    return cl.enqueue_copy(queue, target, source, src_offset=start, dst_offset=to, byte_count=count)


class Gatherer:
    """Copies views of device arrays into new memory, in C order."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._kernels: dict[tuple[int, int], cl.Kernel] = {}

    def __call__(self, array: Any, layout: Layout) -> Any:
        itemsize = layout.dtype.itemsize
        nbytes = math.prod(layout.shape) * itemsize
        own = allocate_like(array, self._queue, nbytes)
        if layout.is_contiguous:
            copy(self._queue, own, 0, array.base_data, array.offset, nbytes)
            return own
        word = math.gcd(max(_WORDS), itemsize, array.offset, *layout.strides)
        every = zip((*layout.shape, itemsize // word), (*layout.strides, word), strict=True)
        axes = [(length, stride // word) for length, stride in every if length > 1]
        kernel, count = self._kernel(word, len(axes)), nbytes // word
        numbers = [count, array.offset // word, *(number for axis in axes for number in axis)]
        kernel.set_args(own, array.base_data, *map(np.int64, numbers))
        group = min(_GROUP, self._queue.device.max_work_group_size)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (-(-count // group) * group,), (group,))
        return own

    def _kernel(self, word: int, rank: int) -> cl.Kernel:
        if (word, rank) not in self._kernels:
            source = render_own_template("runtime/gather.cl.mako", word=_WORDS[word], rank=rank)
            (self._kernels[word, rank],) = build(self._queue.context, source).values()
        return self._kernels[word, rank]
