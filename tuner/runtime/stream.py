"""Frames in flight, each on a queue of its own.

A `Stream` lends the tuned strategy's own memory for each frame. `Tuned.map` runs ordinary calls on
the caller's arrays.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np

from tuner import host
from tuner.errors import RequestError, suggestion
from tuner.expr.formula import Scalars
from tuner.opencl import discovery
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import QueueCall
from tuner.opencl.runner import Runner, streamed_buffers
from tuner.opencl.strategies import Memory
from tuner.runtime.array_views import Views, as_given
from tuner.runtime.coverage import scalar_classes
from tuner.runtime.routes import Route
from tuner.space.argument_types import ArgumentNameError
from tuner.space.plan import Array, Arrays, Plan
from tuner.space.scalars import describe_scalars, take_scalars
from tuner.system import forks, machine
from tuner.trial import PLAIN_HOST, host_part, kernel_part

# The most frames of one slot that the user may keep before later ones are copied. The user's loop
# holds one frame, and may look back at another.
_MOST_KEPT = 3


class Stream:
    """Lends the tuned strategy's own memory for each frame. `Tuned.stream` returns it.

    Use it from one thread. After its `with` block, a lent array is read-only and keeps its values.

    Attributes:
        found: The `Found` of the config that it runs.
        depth: The most frames that may be written and not yet read.
        pending: The number of such frames now.
    """

    def __init__(self, route: Route, depth: int, fixed: Arrays, scalars: Scalars) -> None:
        self.found, self.depth = route.found, depth
        self._route, self._queue = route, route.executor.queue
        self._declared, self._scalars = route.query.space.scalars, scalars
        self._checks_scalars = not route.query.space.is_generated
        # For frames with scalars of their own, by the classes of those scalars.
        self._programs: dict[Hashable, tuple[Program, Plan]] = {}
        self._plan = self._plan_of(route)
        # Kept frames hold device memory, and must leave room for those in flight.
        needed = depth * sum(buffer.nbytes for buffer in self._plan.buffers)
        most_kept = min(self._queue.device.global_mem_size // needed - 1, _MOST_KEPT)
        self._slots = [_Slot(self._queue, self._plan, fixed, most_kept) for _ in range(depth)]
        self._free, self._written = deque(self._slots), deque[_Slot]()
        self._is_lending = self._is_closed = False

    @property
    def pending(self) -> int:
        return len(self._written)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        self._is_closed = True
        for slot in self._slots:
            slot.release()
        if self._written and kind is None:
            warnings.warn(
                f"The stream was closed with unread frames ({self.pending}), which are lost. "
                "Read while stream.pending is above 0.",
                RuntimeWarning,
                stacklevel=2,
            )

    @contextmanager
    def write(self, **scalars: Any) -> Iterator[Any]:
        """Lends the inputs that are not fixed. Write every element: old contents are lost.

        With a `depth` of 2 or more, the frame starts to run at the end of the `with` block.

        Args:
            scalars: Named scalars, for this frame alone.
        """
        self._require_open()
        values = self._taken(scalars)
        if not self._free:
            raise RequestError(
                f"The stream is full of unread frames, at depth={self.depth}. "
                "Read one first, or raise depth."
            )
        slot = self._free[0]
        with ExitStack() as blocks:
            for lender in slot.inputs:
                lender.next_frame()
            arrays = [blocks.enter_context(lender.writing()) for lender in slot.inputs]
            with self._lending(arrays) as lent:
                yield lent
        self._require_open()
        slot.scalars = values
        if self.depth > 1:
            program, plan = self._given(values)
            slot.runner.start_frame(program, plan, slot.memory_for_launch(plan))
        self._written.append(self._free.popleft())

    @contextmanager
    def read(self, **scalars: Any) -> Iterator[Any]:
        """Lends the outputs of the oldest frame that was written, once its kernels have run.

        Args:
            scalars: Named scalars, for this frame alone. With a `depth`, give them to `write`.
        """
        self._require_open()
        if not self._written:
            raise RequestError("There is no new frame to read. Fill one in `with stream.write()`.")
        slot, values = self._written[0], self._taken(scalars)
        if self.depth == 1:
            program, plan = self._given({**slot.scalars, **values})
            slot.runner.run_frame(program, plan, slot.memory_for_launch(plan))
        elif values:
            raise RequestError(f"The frame is already running. Give {min(values)} to write().")
        arrays = [lender.read() for lender in slot.outputs]
        self._free.append(self._written.popleft())
        with self._lending(arrays) as lent:
            yield lent

    def _taken(self, scalars: dict[str, Any]) -> Scalars:
        values = take_scalars(self._declared, scalars)
        # What is left in `scalars` is unknown.
        if scalars:
            name = next(iter(scalars))
            raise ArgumentNameError(
                f"There is no scalar {name!r}. {suggestion(name, self._declared)}"
            )
        return values

    def _plan_of(self, route: Route) -> Plan:
        # Where whole frames overlap, chunks would only add launches.
        return route.plan if self.depth == 1 else replace(route.plan, overlap=None)

    def _given(self, scalars: Scalars) -> tuple[Program, Plan]:
        """What runs a frame with these scalars."""
        program, plan, values = self._route.program, self._plan, {**self._scalars, **scalars}
        if scalars and self._checks_scalars:
            classes = scalar_classes(values)
            if classes not in self._programs:
                self._programs[classes] = self._checked_with(values)
            program, plan = self._programs[classes]
        return program.given(values), plan

    def _checked_with(self, scalars: Scalars) -> tuple[Program, Plan]:
        """Other scalars may need another config, which must use the stream's present memory."""
        usual, executor = self._route, self._route.executor
        query = replace(usual.query, scalars=scalars)
        right = executor.route(query)
        if kernel_part(right.config) == kernel_part(usual.config):
            return usual.program, self._plan
        route = executor.varied(right, query, {**PLAIN_HOST, **host_part(usual.config)}, None)
        if route is None or bool(self._plan_of(route).overlap) != bool(self._plan.overlap):
            raise RequestError(
                f"This stream's config is wrong with {describe_scalars(scalars)}. "
                "Open another stream, and give it those scalars."
            )
        return route.program, self._plan_of(route)

    @contextmanager
    def _lending(self, arrays: list[Array]) -> Iterator[Any]:
        self._is_lending = True
        try:
            yield arrays[0] if len(arrays) == 1 else tuple(arrays)
        finally:
            self._is_lending = False

    def _require_open(self) -> None:
        if machine.forks():
            discovery.require_working_driver(self._queue.device)
        if self._is_closed:
            raise RequestError("The stream is closed. Use it inside its `with` block.")
        if self._is_lending:
            raise RequestError("Arrays are still lent. Leave the other `with` block first.")


class _Slot:
    """The queue and the memory of one frame in flight."""

    def __init__(self, queue: Any, plan: Plan, fixed: Arrays, most_kept: int) -> None:
        self.runner, self._plan = Runner(discovery.sibling_queue(queue), 1), plan
        # The fixed inputs and the scratch buffers, which the user never sees.
        self._hidden: dict[str, Memory] = {}
        self._lenders: dict[str, _Lender] = {}
        for buffer in streamed_buffers(plan):
            if buffer.name in fixed or buffer.role == "scratch":
                self._hidden[buffer.name] = self.runner.lend(plan, buffer)
            else:
                allocate = partial(self.runner.lend, plan, buffer, keep=False)
                self._lenders[buffer.name] = _Lender(allocate, most_kept)
        for name, array in fixed.items():
            with self._hidden[name].writing() as lent:
                host.copy(lent, array)
        self.inputs = [x for x in self._lenders.values() if x.memory.buffer.is_input]
        self.outputs = [x for x in self._lenders.values() if x.memory.buffer.is_output]
        # The scalars that `write` was given for the present frame.
        self.scalars: Scalars = {}

    def memory_for_launch(self, plan: Plan) -> dict[str, Memory]:
        if plan is not self._plan:
            # A frame's scalars have brought another config, which may need other scratch buffers.
            scratch = (buffer for buffer in streamed_buffers(plan) if buffer.role == "scratch")
            self._hidden |= {buffer.name: self.runner.lend(plan, buffer) for buffer in scratch}
            self._plan = plan
        # Choose the results' memory late, when the user may have dropped the previous ones.
        for lender in self.outputs:
            if lender not in self.inputs:
                lender.next_frame()
        return {**self._hidden, **{name: x.memory for name, x in self._lenders.items()}}

    def release(self) -> None:
        self.runner.release()
        # Memory that the user keeps is freed with its last array.
        self._lenders, self.inputs, self.outputs = {}, [], []
        # Page-locked memory is freed once its unmapping has run.
        self.runner.queue.finish()


class _Lender:
    """Lends one buffer, frame after frame.

    The usual loop alternates between two allocations, because its `as` variable still holds the
    previous frame. A user who keeps `most_kept` frames gets ordinary arrays, which are copied.
    """

    def __init__(self, allocate: Callable[[], Memory], most_kept: int) -> None:
        self._allocate, self._most_kept = allocate, most_kept
        self._current = _Allocation(allocate())
        self._allocations = [self._current]
        self._copies = False

    @property
    def memory(self) -> Memory:
        """The present frame's memory."""
        return self._current.memory

    def next_frame(self) -> None:
        """Moves to an allocation in which the user holds no array."""
        free = [each for each in self._allocations if not each.is_kept]
        self._copies = len(self._allocations) - len(free) >= self._most_kept
        if not free:
            free.append(_Allocation(self._allocate()))
            self._allocations += free
        self._current = free[0]
        self._current.take_back()

    @contextmanager
    def writing(self) -> Iterator[Array]:
        with self.memory.writing() as lent:
            array = np.empty_like(lent) if self._copies else self._current.lend(lent)
            try:
                yield array
            finally:
                array.flags.writeable = False
            if self._copies:
                host.copy(lent, array)

    def read(self) -> Array:
        lent = self._current.mapping.enter_context(self.memory.reading())
        array = lent.copy() if self._copies else self._current.lend(lent)
        array.flags.writeable = False
        return array


class _Allocation:
    """One allocation, and the arrays that were lent from it."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        # A result stays mapped for as long as the user may look at it.
        self.mapping = ExitStack()
        self.loans: list[weakref.ref[_Loan]] = []

    @property
    def is_kept(self) -> bool:
        return any(loan() for loan in self.loans)

    def lend(self, lent: Array) -> Array:
        loan = _Loan(lent, self)
        forks.keep_private(loan)
        self.loans.append(weakref.ref(loan))
        array: Array = np.ndarray(lent.shape, lent.dtype, np.asarray(loan))
        return array

    def take_back(self) -> None:
        self.loans.clear()
        self.mapping.close()


class _Loan:
    """The last `base` of a lent array and of all its views. It keeps their memory valid."""

    def __init__(self, lent: Array, allocation: _Allocation) -> None:
        # Through `base`, a call recognises page-locked memory.
        self.memory = self.base = lent
        self._allocation = allocation
        data, shape = (host.address(lent), False), (lent.nbytes,)
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}


# `Tuned.map`


class MappedFrame:
    """One frame of `map`. `result` returns what is yielded, once its call has been waited for."""

    def __init__(self, complete: Callable[[], Any]) -> None:
        self._complete = complete
        self.views: Views = []
        # None unless the call is in flight.
        self._call: QueueCall | None = None

    def submit(self, route: Route, arrays: Arrays, scalars: Scalars | None) -> None:
        """Whole frames overlap here, so the plan's chunks are not used."""
        self._in_place = [arrays[b.name] for b in route.plan.buffers if b.role == "inout"]
        self._executor, self._runner = route.executor, route.executor.take_runner()
        self._call = self._runner.submit(route.given(scalars), route.plan, arrays)

    def result(self) -> Any:
        return as_given(self._complete(), self.views)

    def release_inputs(self) -> None:
        if self._call:
            self._call.release_inputs()

    def wait(self) -> None:
        call, self._call = self._call, None
        if call:
            call.wait()
            self._executor.return_runner(self._runner)

    def still_writes(self, array: Array) -> bool:
        return bool(self._call) and any(np.may_share_memory(array, x) for x in self._in_place)


def in_order(
    frames: Iterator[Any], start: Callable[[Any, Iterable[MappedFrame]], MappedFrame], depth: int
) -> Iterator[Any]:
    """Yields each frame's result. `start` gets a frame, and those that are still in flight."""
    flying: deque[MappedFrame] = deque()
    try:
        failure = None
        while True:
            try:
                flying.append(start(next(frames), flying))
            except StopIteration:
                break
            except Exception as error:
                # The frames before a bad one are not lost.
                failure = error
                break
            is_full = len(flying) >= depth
            if is_full:
                flying[0].wait()
            # From here on the caller's code runs, which may refill the frame's memory.
            flying[-1].release_inputs()
            if is_full:
                yield flying.popleft().result()
        while flying:
            flying[0].wait()
            yield flying.popleft().result()
        if failure:
            raise failure
    finally:
        for frame in flying:
            frame.wait()
