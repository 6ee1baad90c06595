"""Runs a plan on an application's `pyopencl.array.Array`s, with no trip through the host."""

from collections.abc import Mapping
from typing import Any

import pyopencl as cl
import pyopencl.array

from tuner.errors import RequestError
from tuner.opencl.lane import Lane
from tuner.opencl.memory import Copy
from tuner.opencl.program import Program
from tuner.space.plan import BufferPlan, Plan

DeviceArray = pyopencl.array.Array


def empty(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
    return pyopencl.array.empty(like.queue or queue, shape, dtype, allocator=like.allocator)


def enqueue(lane: Lane, program: Program, plan: Plan, arrays: Mapping[str, Any]) -> None:
    """Returns at once: the arrays' events say when it is done. NumPy inputs are uploaded."""
    queue = lane.queue
    given: dict[str, Any] = {
        name: array for name, array in arrays.items() if isinstance(array, DeviceArray)
    }
    for name, array in given.items():
        _check(name, array, queue)
    written = [given[buffer.name] for buffer in plan.buffers if buffer.is_output]
    used = {
        b.name: _usable(b, given[b.name], written, queue) for b in plan.buffers if b.name in given
    }
    objects = {name: array.base_data for name, array in used.items()}
    for buffer in (buffer for buffer in plan.buffers if buffer.name not in given):
        memory = lane.memory(buffer, Copy)
        objects[buffer.name] = memory.argument
        if buffer.is_input:
            memory.upload(arrays[buffer.name].copy())
    if pending := [event for array in used.values() for event in array.events]:
        cl.enqueue_barrier(queue, wait_for=pending)
    done = program.enqueue(queue, plan, lane.images.beside(plan, objects))[-1]
    for buffer in (buffer for buffer in plan.buffers if buffer.name in given):
        used[buffer.name].add_event(done)
        if buffer.is_output and used[buffer.name] is not given[buffer.name]:
            target = given[buffer.name].with_queue(queue)
            target.setitem(Ellipsis, used[buffer.name], queue, [done])
            given[buffer.name].add_event(cl.enqueue_marker(queue))
    queue.flush()
    lane.trim(plan)


def _check(name: str, array: Any, queue: cl.CommandQueue) -> None:
    if array.context != queue.context:
        raise RequestError(f"{name} lives in another OpenCL context. Give load() its queue=.")
    if not array.flags.c_contiguous:
        raise RequestError(f"{name} is not C-contiguous. On the device, only that layout is taken.")


def _usable(buffer: BufferPlan, array: Any, written: list[Any], queue: cl.CommandQueue) -> Any:
    """A copy where the array starts inside its buffer, or would be overwritten while it is read."""
    aliased = buffer.role == "in" and any(array.base_data is other.base_data for other in written)
    return array.with_queue(queue).copy() if array.offset or aliased else array
