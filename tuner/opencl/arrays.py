"""Runs a plan on an application's `pyopencl.array.Array`s, with no trip through the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import pyopencl as cl
import pyopencl.array

from tuner.errors import RequestError
from tuner.opencl import staging
from tuner.opencl.images import Objects
from tuner.opencl.memory import Copy
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import QueueRunner
from tuner.space.formula import Scalars
from tuner.space.layout import Layout
from tuner.space.plan import Plan

DeviceArray = pyopencl.array.Array

_INFO, _FLAGS = cl.mem_info, cl.mem_flags
_FORBIDDEN = {
    "in": _FLAGS.WRITE_ONLY,
    "out": _FLAGS.READ_ONLY,
    "inout": _FLAGS.READ_ONLY | _FLAGS.WRITE_ONLY,
}


class _Place(NamedTuple):
    """Where an array's bytes are, even if it is reached through a sub-buffer or a wrapper."""

    # The buffer that owns the memory, or 0 if `start` and `stop` are host addresses.
    owner: int
    start: int
    stop: int

    def overlaps(self, other: "_Place") -> bool:
        return self.owner == other.owner and self.start < other.stop and other.start < self.stop


@dataclass(slots=True)
class Binding:
    """A plan with the memory objects of one call. It does not keep the call's arrays alive."""

    program: Program
    plan: Plan
    objects: Objects
    # The arrays' own lists of events.
    events: list[list[cl.Event]]
    # For each output that was staged: the array's memory and offset, the copy, and its bytes.
    copies_back: list[tuple[Any, int, Any, int]]
    # While the runner's `releases` equals this, the binding may run again. -1 if it made copies.
    releases: int


def empty(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
    return pyopencl.array.empty(like.queue or queue, shape, dtype, allocator=like.allocator)


class DeviceQueue:
    """Enqueues calls on one in-order queue, and keeps their arrays' events up to date."""

    def __init__(self, runner: QueueRunner) -> None:
        self.runner, self.queue = runner, runner.queue
        self._context, self._gather = runner.queue.context, staging.Gatherer(runner.queue)
        self._latest: cl.Event | None = None

    def bind(
        self, program: Program, plan: Plan, arrays: Mapping[str, Any], layouts: Mapping[str, Layout]
    ) -> Binding:
        """Checks the arrays, uploads NumPy inputs, and copies what a kernel cannot use in place.

        `layouts` tells where each buffer's elements are in its array.
        """
        given = [(b, x) for b in plan.buffers if isinstance(x := arrays.get(b.name), DeviceArray)]
        places = [self._place(b.name, x, layouts[b.name], b.role) for b, x in given]
        written = [
            (b.name, place) for (b, _), place in zip(given, places, strict=True) if b.is_output
        ]
        for (name, place), (other_name, other) in combinations(written, 2):
            if place.overlaps(other):
                raise RequestError(f"{name} and {other_name} share memory, and both are written.")
        objects, copies_back, has_copies = {}, [], False
        for (buffer, array), place in zip(given, places, strict=True):
            name, objects[buffer.name] = buffer.name, array.base_data
            # Using overlapping parts of one buffer in a kernel is undefined.
            aliased = buffer.role == "in" and any(place.overlaps(other) for _, other in written)
            misaligned = not place.owner and place.start % plan.alignment
            if aliased or misaligned or array.offset or not layouts[name].is_contiguous:
                has_copies = True
                if buffer.is_input:
                    self._wait_for(array.events)
                    objects[name] = self._gather(array, layouts[name])
                else:
                    objects[name] = staging.allocate_like(array, self.queue, array.nbytes)
                if buffer.is_output:
                    copies_back.append((array.base_data, array.offset, objects[name], array.nbytes))
        for buffer in (buffer for buffer in plan.buffers if buffer.name not in objects):
            memory = self.runner.memory(buffer, Copy)
            objects[buffer.name] = memory.argument
            if buffer.is_input:
                has_copies = True
                memory.upload(arrays[buffer.name].copy())
        self.runner.trim(plan)
        every, events = self.runner.images.added_to(plan, objects), [x.events for _, x in given]
        releases = -1 if has_copies else self.runner.releases
        return Binding(program, plan, every, events, copies_back, releases)

    def run(self, binding: Binding, scalars: Scalars | None = None) -> None:
        """Returns at once: the arrays' events say when it is done."""
        queue, latest, transfers = self.queue, self._latest, []
        for events in binding.events:
            if events and (events[0] is not latest or len(events) > 1):
                self._wait_for(events)
                transfers += [(events, event) for event in events if _holds_host_memory(event)]
        program = binding.program.given(scalars) if scalars else binding.program
        done = program.enqueue(queue, binding.plan, binding.objects)[-1]
        for target, offset, source, nbytes in binding.copies_back:
            done = staging.copy(queue, target, offset, source, 0, nbytes)
        # This event follows all earlier ones. But dropping a running transfer's event would wait.
        for events in binding.events:
            events[:] = (done,)
        for events, event in transfers:
            events.insert(0, event)
        self._latest = done
        queue.flush()

    def _wait_for(self, events: Sequence[cl.Event]) -> None:
        if foreign := [event for event in events if event.command_queue != self.queue]:
            # OpenCL requires a flush before another queue waits. A user event has no queue.
            for queue in {event.command_queue for event in foreign} - {None}:
                queue.flush()
            cl.enqueue_barrier(self.queue, wait_for=foreign)

    def to_host(self, name: str, array: Any, layout: Layout) -> Any:
        self._place(name, array, layout, "in")
        array.finish()
        own = self._gather(array, layout)
        return DeviceArray(self.queue, layout.shape, array.dtype, data=own).get()

    def _place(self, name: str, array: Any, layout: Layout, role: str) -> _Place:
        if array.context != self._context:
            raise RequestError(f"{name} lives in another OpenCL context. Give load() its queue=.")
        if not array.dtype.isnative:
            raise RequestError(
                f"{name} has another byte order. Convert it before it goes to the device."
            )
        data, start, stop = (
            array.base_data,
            array.offset + layout.extent[0],
            array.offset + layout.extent[1],
        )
        if start < 0 or stop > data.size:
            raise RequestError(f"{name} reaches past the end of its buffer of {data.size:,} bytes.")
        if hasattr(data, "svm_ptr"):
            return _Place(0, data.svm_ptr + start, data.svm_ptr + stop)
        flags = data.get_info(_INFO.FLAGS)
        if flags & _FORBIDDEN[role]:
            use = "write" if flags & _FLAGS.READ_ONLY else "read"
            raise RequestError(
                f"The buffer of {name} does not let a kernel {use} it. Make it READ_WRITE."
            )
        if flags & _FLAGS.USE_HOST_PTR:
            address = data.get_host_array((1,), "u1").ctypes.data
            return _Place(0, address + start, address + stop)
        # Ask for the parent and not the offset, because a sub-buffer can start at 0.
        parent = data.get_info(_INFO.ASSOCIATED_MEMOBJECT)
        first = data.get_info(_INFO.OFFSET) if parent else 0
        return _Place((parent or data).int_ptr, first + start, first + stop)


def _holds_host_memory(event: cl.Event) -> bool:
    complete = cl.command_execution_status.COMPLETE
    return isinstance(event, cl.NannyEvent) and event.command_execution_status > complete
