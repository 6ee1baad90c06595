"""Runs a plan on an application's `pyopencl.array.Array`s, with no trip through the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array

from tuner.errors import RequestError
from tuner.expr.formula import Scalars
from tuner.opencl.program import Objects, Program, build
from tuner.opencl.queue_runner import QueueRunner
from tuner.opencl.strategies import Copy
from tuner.space.layout import Layout
from tuner.space.plan import BufferPlan, Plan
from tuner.space.source import render_own_template

DeviceArray = pyopencl.array.Array

_INFO, _FLAGS = cl.mem_info, cl.mem_flags
# The flags that a buffer may not have, by its role.
_FORBIDDEN = {
    "in": _FLAGS.WRITE_ONLY,
    "out": _FLAGS.READ_ONLY,
    "inout": _FLAGS.READ_ONLY | _FLAGS.WRITE_ONLY,
}
# The types that the gathering kernel can move, by their bytes.
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2"}
_GATHER_GROUP = 64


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
    # The copies from staged outputs to the caller's arrays.
    copies_back: Sequence[Callable[[], cl.Event]]
    # While the runner's `releases` equals this, the binding may run again. None if it made copies.
    releases: int | None


def empty_beside(like: Any, queue: cl.CommandQueue, shape: tuple[int, ...], dtype: Any) -> Any:
    """A new device array with the allocator of `like`, and with its queue if it has one."""
    return pyopencl.array.empty(like.queue or queue, shape, dtype, allocator=like.allocator)


class DeviceQueue:
    """Enqueues calls on one in-order queue, and keeps their arrays' events up to date."""

    def __init__(self, runner: QueueRunner) -> None:
        self.runner, self.queue = runner, runner.queue
        self._context = runner.queue.context
        # By the bytes of a word and the number of axes.
        self._gather_kernels: dict[tuple[int, int], cl.Kernel] = {}
        self._latest: cl.Event | None = None

    def bind(
        self, program: Program, plan: Plan, arrays: Mapping[str, Any], layouts: Mapping[str, Layout]
    ) -> Binding:
        """Checks the arrays, uploads NumPy inputs, and copies what a kernel cannot use in place.

        `layouts` tells where each buffer's elements are in its array.
        """
        given = [b for b in plan.buffers if isinstance(arrays.get(b.name), DeviceArray)]
        staged = self._must_be_staged(plan, given, arrays, layouts)
        objects, copies_back, has_copies = {}, [], bool(staged)
        for buffer in given:
            name, array = buffer.name, arrays[buffer.name]
            if name not in staged:
                objects[name] = array.base_data
            elif buffer.is_input:
                self._wait_for(array.events)
                objects[name] = self._gather(array, layouts[name])
            else:
                objects[name] = self._allocate_like(array, array.nbytes)
            if name in staged and buffer.is_output:
                copy = partial(_copy, self.queue, array.base_data, objects[name], array.nbytes)
                copies_back.append(partial(copy, target_offset=array.offset))
        for buffer in plan.buffers:
            if buffer.name not in objects:
                memory = self.runner.memory(buffer, Copy)
                objects[buffer.name] = memory.argument
                if buffer.is_input:
                    has_copies = True
                    memory.upload(arrays[buffer.name].copy())
        self.runner.trim(plan)
        return Binding(
            program=program,
            plan=plan,
            objects=self.runner.images.added_to(plan, objects),
            events=[arrays[buffer.name].events for buffer in given],
            copies_back=copies_back,
            releases=None if has_copies else self.runner.releases,
        )

    def _must_be_staged(
        self,
        plan: Plan,
        given: Sequence[BufferPlan],
        arrays: Mapping[str, Any],
        layouts: Mapping[str, Layout],
    ) -> set[str]:
        """Names the device arrays that a kernel cannot use in place. Raises for unusable ones."""
        places = {
            b.name: self._place(b.name, arrays[b.name], layouts[b.name], b.role) for b in given
        }
        outputs = [buffer.name for buffer in given if buffer.is_output]
        for name, other in combinations(outputs, 2):
            if places[name].overlaps(places[other]):
                raise RequestError(f"{name} and {other} share memory, and both are written.")
        staged = set()
        for name, place in places.items():
            # Using overlapping parts of one buffer in a kernel is undefined.
            aliased = name not in outputs and any(place.overlaps(places[x]) for x in outputs)
            misaligned = not place.owner and place.start % plan.alignment
            if aliased or misaligned or arrays[name].offset or not layouts[name].is_contiguous:
                staged.add(name)
        return staged

    def run(self, binding: Binding, scalars: Scalars | None = None) -> None:
        """Returns at once: the arrays' events say when it is done."""
        queue, latest, transfers = self.queue, self._latest, []
        for events in binding.events:
            if events and (events[0] is not latest or len(events) > 1):
                self._wait_for(events)
                transfers += [(events, event) for event in events if _holds_host_memory(event)]
        program = binding.program.given(scalars) if scalars else binding.program
        done = program.enqueue(queue, binding.plan, binding.objects)[-1]
        for copy_back in binding.copies_back:
            done = copy_back()
        # `done` replaces the earlier events. Those of running transfers stay: dropping one waits.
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
        data = array.base_data
        start, stop = array.offset + layout.extent[0], array.offset + layout.extent[1]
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

    def _gather(self, array: Any, layout: Layout) -> Any:
        """Copies a view of a device array into new memory, in C order."""
        itemsize = layout.dtype.itemsize
        nbytes = math.prod(layout.shape) * itemsize
        own = self._allocate_like(array, nbytes)
        if layout.is_contiguous:
            _copy(self.queue, own, array.base_data, nbytes, source_offset=array.offset)
            return own
        word = math.gcd(max(_WORDS), itemsize, array.offset, *layout.strides)
        # The words of one element are one more axis.
        every = zip((*layout.shape, itemsize // word), (*layout.strides, word), strict=True)
        axes = [(length, stride // word) for length, stride in every if length > 1]
        kernel, count = self._gather_kernel(word, len(axes)), nbytes // word
        numbers = [count, array.offset // word, *(number for axis in axes for number in axis)]
        kernel.set_args(own, array.base_data, *map(np.int64, numbers))
        group = min(_GATHER_GROUP, self.queue.device.max_work_group_size)
        cl.enqueue_nd_range_kernel(self.queue, kernel, (-(-count // group) * group,), (group,))
        return own

    def _gather_kernel(self, word: int, rank: int) -> cl.Kernel:
        if (word, rank) not in self._gather_kernels:
            source = render_own_template("runtime/gather.cl.mako", word=_WORDS[word], rank=rank)
            (self._gather_kernels[word, rank],) = build(self._context, source).values()
        return self._gather_kernels[word, rank]

    def _allocate_like(self, array: Any, nbytes: int) -> Any:
        """Allocates SVM or a buffer. Either is freed only after its commands have run."""
        if hasattr(array.base_data, "svm_ptr"):
            return cl.SVMAllocation(self._context, nbytes, 0, _FLAGS.READ_WRITE, self.queue)
        return cl.Buffer(self._context, _FLAGS.READ_WRITE, nbytes)


def _copy(
    queue: cl.CommandQueue,
    target: Any,
    source: Any,
    nbytes: int,
    target_offset: int = 0,
    source_offset: int = 0,
) -> cl.Event:
    if hasattr(source, "svm_ptr"):
        # pyopencl takes no offsets for SVM, so slice it.
        target = cl.SVM(target.buf[target_offset : target_offset + nbytes])
        source = cl.SVM(source.buf[source_offset : source_offset + nbytes])
        return cl.enqueue_copy(queue, target, source, is_blocking=False)
    return cl.enqueue_copy(
        queue, target, source, src_offset=source_offset, dst_offset=target_offset, byte_count=nbytes
    )


def _holds_host_memory(event: cl.Event) -> bool:
    complete = cl.command_execution_status.COMPLETE
    return isinstance(event, cl.NannyEvent) and event.command_execution_status > complete
