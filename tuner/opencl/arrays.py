"""Runs a plan on an application's `pyopencl.array.Array`s, with no trip through the host.

A call may add only a few microseconds. So what is known of an array is kept while it lives.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import pyopencl as cl
import pyopencl.array

from tuner.errors import RequestError
from tuner.opencl import staging
from tuner.opencl.memory import Copy
from tuner.opencl.program import Program
from tuner.opencl.runner import QueueRunner
from tuner.space.layout import Layout
from tuner.space.plan import BufferPlan, Plan

DeviceArray = pyopencl.array.Array

_INFO, _FLAGS = cl.mem_info, cl.mem_flags


@dataclass(slots=True)
class _Place:
    """Where an array's bytes are, even if it is reached through a sub-buffer or a wrapper."""

    # The array's `base_data`, and a weak reference that forgets this place when the array goes.
    data: Any
    watch: object
    context: int
    # The buffer that owns the memory, or 0 if `start` and `stop` are host addresses.
    owner: int
    start: int
    stop: int
    flags: int
    # Whether it is at the start of `data`, and any kernel can read and write it there.
    is_plain: bool

    def overlaps(self, other: "_Place") -> bool:
        return self.owner == other.owner and self.start < other.stop and other.start < self.stop


_places: dict[int, _Place] = {}


def empty(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
    return pyopencl.array.empty(like.queue or queue, shape, dtype, allocator=like.allocator)


class DeviceQueue:
    """Enqueues calls on one in-order queue, and keeps their arrays' events up to date."""

    def __init__(self, runner: QueueRunner) -> None:
        self._runner, self.queue = runner, runner.queue
        self._context, self._gather = runner.queue.context.int_ptr, staging.Gatherer(runner.queue)
        self._latest: cl.Event | None = None

    def enqueue(
        self, program: Program, plan: Plan, arrays: Mapping[str, Any], views: Mapping[str, Layout]
    ) -> None:
        """Returns at once: the arrays' events say when it is done. NumPy inputs are uploaded.

        `views` has the layout of each input whose elements are not contiguous in memory.
        """
        objects, owners, event_lists = {}, set(), []
        is_plain, is_ours = not views, True
        for name, array in arrays.items():
            place = _places.get(id(array))
            if place is None or place.data is not array.base_data:
                if not isinstance(array, DeviceArray):
                    continue
                place = _place(name, array)
            if place.context != self._context:
                raise RequestError(
                    f"{name} lives in another OpenCL context. Give load() its queue=."
                )
            objects[name] = place.data
            owners.add(place.owner)
            is_plain &= place.is_plain
            events = array.events
            event_lists.append(events)
            is_ours &= not events or (len(events) == 1 and events[0] is self._latest)
        if not is_ours:
            self._wait_for([event for events in event_lists for event in events])
        staged = (
            []
            if is_plain and len(owners) == len(objects)
            else self._stage(plan, arrays, views, objects)
        )
        if len(objects) < len(plan.buffers):
            self._add_own_memory(plan, arrays, objects)
        memory = self._runner.images.added_to(plan, objects) if plan.images else objects
        done = program.enqueue(self.queue, plan, memory)[-1]
        for name in staged:
            array = arrays[name]
            done = staging.copy(
                self.queue, array.base_data, array.offset, objects[name], 0, array.nbytes
            )
        # This event follows all earlier ones. But dropping a running transfer's event would wait.
        for events in event_lists:
            events[:] = (done,) if is_ours else (*filter(_holds_host_memory, events), done)
        self._latest = done
        self.queue.flush()

    def _wait_for(self, events: Sequence[cl.Event]) -> None:
        if foreign := [event for event in events if event.command_queue != self.queue]:
            cl.enqueue_barrier(self.queue, wait_for=foreign)

    def _add_own_memory(
        self, plan: Plan, arrays: Mapping[str, Any], objects: dict[str, Any]
    ) -> None:
        for buffer in plan.buffers:
            if buffer.name not in objects:
                memory = self._runner.memory(buffer, Copy)
                objects[buffer.name] = memory.argument
                if buffer.is_input:
                    memory.upload(arrays[buffer.name].copy())
        self._runner.trim(plan)

    def _stage(
        self,
        plan: Plan,
        arrays: Mapping[str, Any],
        views: Mapping[str, Layout],
        objects: dict[str, Any],
    ) -> list[str]:
        """Replaces the objects that a kernel cannot use. Returns the outputs to be copied back."""
        given = {b: _places[id(arrays[b.name])] for b in plan.buffers if b.name in objects}
        written = {buffer.name: place for buffer, place in given.items() if buffer.is_output}
        for (name, place), (other_name, other) in combinations(written.items(), 2):
            if place.overlaps(other):
                raise RequestError(f"{name} and {other_name} share memory, and both are written.")
        for buffer, place in given.items():
            _require_access(buffer, place)
        staged = []
        for buffer, place in given.items():
            name, array = buffer.name, arrays[buffer.name]
            # Using overlapping parts of one buffer in a kernel is undefined.
            aliased = buffer.role == "in" and any(map(place.overlaps, written.values()))
            misaligned = not place.owner and place.start % plan.alignment
            if aliased or misaligned or array.offset or name in views:
                staged += [name] * buffer.is_output
                objects[name] = (
                    self._gather(array, views.get(name) or _flat(array))
                    if buffer.is_input
                    else staging.allocate_like(array, self.queue, array.nbytes)
                )
        return staged

    def to_host(self, name: str, array: Any, layout: Layout) -> Any:
        if _place(name, array).context != self._context:
            raise RequestError(f"{name} lives in another OpenCL context. Give load() its queue=.")
        array.finish()
        own = self._gather(array, layout)
        return DeviceArray(self.queue, layout.shape, array.dtype, data=own).get()


def _flat(array: Any) -> Layout:
    return Layout(0, (array.size,), (array.dtype.itemsize,), array.dtype)


def _holds_host_memory(event: cl.Event) -> bool:
    complete = cl.command_execution_status.COMPLETE
    return isinstance(event, cl.NannyEvent) and event.command_execution_status > complete


def _require_access(buffer: BufferPlan, place: _Place) -> None:
    if place.flags & (_FLAGS.READ_ONLY * buffer.is_output | _FLAGS.WRITE_ONLY * buffer.is_input):
        use = "write" if place.flags & _FLAGS.READ_ONLY else "read"
        raise RequestError(
            f"The buffer of {buffer.name} does not let a kernel {use} it. Make it READ_WRITE."
        )


def _place(name: str, array: Any) -> _Place:
    data, key = array.base_data, id(array)
    if not array.dtype.isnative:
        raise RequestError(
            f"{name} has another byte order. Convert it before it goes to the device."
        )
    start, stop = array.offset, array.offset + array.dtype.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        start, stop = start + min(stride, 0) * (length - 1), stop + max(stride, 0) * (length - 1)
    if start < 0 or stop > data.size:
        raise RequestError(f"{name} reaches past the end of its buffer of {data.size:,} bytes.")
    owner = flags = 0
    if hasattr(data, "svm_ptr"):
        base = data.svm_ptr
    elif (flags := data.get_info(_INFO.FLAGS)) & _FLAGS.USE_HOST_PTR:
        base = data.get_host_array((1,), "u1").ctypes.data
    else:
        # Ask for the parent and not the offset, because a sub-buffer can start at 0.
        parent = data.get_info(_INFO.ASSOCIATED_MEMOBJECT)
        owner, base = (parent or data).int_ptr, data.get_info(_INFO.OFFSET) if parent else 0
    is_plain = bool(
        owner and not array.offset and not flags & (_FLAGS.READ_ONLY | _FLAGS.WRITE_ONLY)
    )
    watch = weakref.ref(array, partial(_places.pop, key))
    place = _Place(
        data, watch, array.context.int_ptr, owner, base + start, base + stop, flags, is_plain
    )
    _places[key] = place
    return place
