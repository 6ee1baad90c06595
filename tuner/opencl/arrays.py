"""Runs a plan on an application's `pyopencl.array.Array`s, with no trip through the host."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import pyopencl as cl
import pyopencl.array

from tuner.errors import RequestError
from tuner.opencl.memory import Copy
from tuner.opencl.program import Program
from tuner.opencl.runner import QueueRunner
from tuner.space.plan import BufferPlan, Plan

DeviceArray = pyopencl.array.Array

_INFO, _FLAGS = cl.mem_info, cl.mem_flags


class _Place(NamedTuple):
    """Where an array's bytes are, even if it is reached through a sub-buffer or a wrapper."""

    # The buffer that owns the memory, or 0 if `start` and `stop` are host addresses.
    owner: int
    start: int
    stop: int
    # Whether a kernel can take `base_data` for the array.
    is_direct: bool

    def overlaps(self, other: "_Place") -> bool:
        return self.owner == other.owner and self.start < other.stop and other.start < self.stop


def empty(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
    return pyopencl.array.empty(like.queue or queue, shape, dtype, allocator=like.allocator)


def enqueue(runner: QueueRunner, program: Program, plan: Plan, arrays: Mapping[str, Any]) -> None:
    """Returns at once: the arrays' events say when it is done. NumPy inputs are uploaded."""
    queue = runner.queue
    given = [buffer for buffer in plan.buffers if isinstance(arrays.get(buffer.name), DeviceArray)]
    places = [_place(buffer, arrays[buffer.name], plan, queue) for buffer in given]
    written = [(b.name, place) for b, place in zip(given, places, strict=True) if b.is_output]
    for (name, place), (other_name, other) in combinations(written, 2):
        if place.overlaps(other):
            raise RequestError(f"{name} and {other_name} share memory, and both are written.")
    if pending := [event for buffer in given for event in arrays[buffer.name].events]:
        cl.enqueue_barrier(queue, wait_for=pending)
    objects, staged = {}, []
    for buffer, place in zip(given, places, strict=True):
        array = arrays[buffer.name]
        objects[buffer.name] = array.base_data
        # Using overlapping parts of one buffer in a kernel is undefined.
        aliased = buffer.role == "in" and any(place.overlaps(other) for _, other in written)
        if aliased or not place.is_direct:
            objects[buffer.name] = own = _allocate_like(array, queue)
            staged.append(buffer)
            if buffer.is_input:
                _copy(queue, own, 0, array.base_data, array.offset, array.nbytes)
    for buffer in (buffer for buffer in plan.buffers if buffer.name not in objects):
        memory = runner.memory(buffer, Copy)
        objects[buffer.name] = memory.argument
        if buffer.is_input:
            memory.upload(arrays[buffer.name].copy())
    done = program.enqueue(queue, plan, runner.images.added_to(plan, objects))[-1]
    for buffer in (buffer for buffer in staged if buffer.is_output):
        array = arrays[buffer.name]
        done = _copy(queue, array.base_data, array.offset, objects[buffer.name], 0, array.nbytes)
    for buffer in given:
        arrays[buffer.name].add_event(done)
    queue.flush()
    runner.trim(plan)


def _require_usable(name: str, array: Any, queue: cl.CommandQueue) -> None:
    if array.context != queue.context:
        raise RequestError(f"{name} lives in another OpenCL context. Give load() its queue=.")
    if not array.flags.c_contiguous:
        raise RequestError(f"{name} is not C-contiguous. On the device, only that layout is taken.")
    if not array.dtype.isnative:
        raise RequestError(
            f"{name} has another byte order. Convert it before it goes to the device."
        )
    if array.offset + array.nbytes > (room := array.base_data.size):
        raise RequestError(f"{name} reaches past the end of its buffer of {room:,} bytes.")


def _place(buffer: BufferPlan, array: Any, plan: Plan, queue: cl.CommandQueue) -> _Place:
    name, data, start = buffer.name, array.base_data, array.offset
    _require_usable(name, array, queue)
    if hasattr(data, "svm_ptr"):
        address = data.svm_ptr + start
        return _Place(0, address, address + array.nbytes, not (start or address % plan.alignment))
    flags = data.get_info(_INFO.FLAGS)
    if flags & (_FLAGS.READ_ONLY * buffer.is_output | _FLAGS.WRITE_ONLY * buffer.is_input):
        use = "write" if flags & _FLAGS.READ_ONLY else "read"
        raise RequestError(
            f"The buffer of {name} does not let a kernel {use} it. Make it READ_WRITE."
        )
    if flags & _FLAGS.USE_HOST_PTR:
        address = data.get_host_array((1,), "u1").ctypes.data + start
        return _Place(0, address, address + array.nbytes, not (start or address % plan.alignment))
    # Ask for the parent and not the offset, because a sub-buffer can start at 0.
    parent = data.get_info(_INFO.ASSOCIATED_MEMOBJECT)
    first = start + (data.get_info(_INFO.OFFSET) if parent else 0)
    return _Place((parent or data).int_ptr, first, first + array.nbytes, not start)


def _allocate_like(array: Any, queue: cl.CommandQueue) -> Any:
    """Allocates SVM or a buffer. Both are freed only after the commands that use them have run."""
    if hasattr(array.base_data, "svm_ptr"):
        return cl.SVMAllocation(queue.context, array.nbytes, 0, _FLAGS.READ_WRITE, queue)
    return cl.Buffer(queue.context, _FLAGS.READ_WRITE, array.nbytes)


def _copy(queue: cl.CommandQueue, target: Any, to: int, source: Any, start: int, count: int) -> Any:
    if hasattr(source, "svm_ptr"):
        # pyopencl takes no offsets for SVM, so slice it.
        parts = cl.SVM(target.buf[to : to + count]), cl.SVM(source.buf[start : start + count])
        return cl.enqueue_copy(queue, *parts, is_blocking=False)
    return cl.enqueue_copy(queue, target, source, src_offset=start, dst_offset=to, byte_count=count)


def to_host(name: str, array: Any, queue: cl.CommandQueue) -> Any:
    _require_usable(name, array, queue)
    own = _allocate_like(array, queue)
    array.finish()
    _copy(queue, own, 0, array.base_data, array.offset, array.nbytes)
    return DeviceArray(queue, array.shape, array.dtype, data=own).get()
