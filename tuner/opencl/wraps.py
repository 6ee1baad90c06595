"""Buffers that use the host's memory in place, with `USE_HOST_PTR`.

OpenCL does not define what commands do while two such buffers overlap. Frames in flight, threads,
two devices and a stream's arrays could all cause that, so the process keeps one list of them.
"""

import weakref
from typing import Any

import pyopencl as cl

from tuner import host
from tuner.space.plan import Array

_USE_HOST_PTR = cl.mem_flags.USE_HOST_PTR
# The addresses from which and up to which each wrap reaches.
_spans: dict["weakref.ref[Wrap]", tuple[int, int]] = {}


class Wrap:
    """While it lives, nothing else wraps the same memory."""

    __slots__ = ("__weakref__", "buffer")
    buffer: cl.Buffer


def wrap(context: cl.Context, access: Any, array: Array) -> Wrap | None:
    """None if the memory is wrapped already, or if the driver refuses it. Then copy the array."""
    made, start = Wrap(), host.address(array)
    own, stop = weakref.ref(made, _spans.pop), start + array.nbytes
    # Enter it before looking. Of two threads, at least one then sees the other, with no lock.
    _spans[own] = (start, stop)
    for other, (other_start, other_stop) in _spans.copy().items():
        if other is not own and other_start < stop and start < other_stop:
            return None
    try:
        made.buffer = cl.Buffer(context, access | _USE_HOST_PTR, array.nbytes, array)
    except cl.Error:
        # Intel's GPUs refuse memory that their driver allocated.
        return None
    return made
