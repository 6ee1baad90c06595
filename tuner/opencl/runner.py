"""Runs a plan from host to host. The search times this code, and applications call the same code.

`QueueRunner` runs a plan on one queue. `ChunkRunner` runs a plan's chunks on several queues at
once, so that transfers and kernels overlap. `Runner` picks between the two.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.host import as_rows, queue_count, run_together
from tuner.opencl import timer
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.images import Images
from tuner.opencl.memory import STRATEGIES, HostOnly, Memory, PageLocked
from tuner.opencl.program import Program, device_ms, kernel_time, queued_ms
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.trial import Timing

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# The first chunk, the middle ones and the last can have three different sizes.
_PLANS_KEPT = 3
Visitor = Callable[[str, Array], object]


class QueueRunner:
    """Runs plans on one queue. Keeps the buffers of the latest plans for later calls."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.queue, self._plans_kept = queue, plans_kept
        self.images = Images(queue)
        self._profiles = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self._memory: dict[tuple[BufferPlan, type[Memory]], Memory] = {}
        # How often buffers were freed. Whoever keeps their objects can tell by it.
        self.releases = 0
        # A shortcut for a repeated call: the last plan and its memory.
        self._last: Plan | None = None
        self._used: list[Memory] = []

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        *,
        keep: bool = True,
        staged: Collection[str] = (),
        skip: int = 0,
        stepwise: bool = False,
    ) -> Callable[[], Timing]:
        """Runs the plan. Returns a function for the timing, because asking the driver takes time.

        Outputs must not overlap inputs. The first `skip` rows of each output are left out. Arrays
        named in `staged` are always copied. `stepwise` waits before and after the kernels, so that
        the wall clock can time each phase.
        """
        # Time spent on outputs and on inputs. Each cost counts for the side that causes it.
        spent, mark = [0.0, 0.0], perf_counter()
        used = self._used if plan is self._last and keep else []
        adopted: dict[Memory, Array] = {}
        pitches: dict[str, int] = {}
        try:
            for number, buffer in enumerate(plan.buffers):
                if number == len(used):
                    used.append(self.memory(buffer, STRATEGIES[plan.memory(buffer)], keep))
                if buffer.role != "scratch":
                    memory, array = used[number], arrays[buffer.name]
                    wraps = memory.adopts and buffer.name not in staged
                    # Two buffers that wrap the same host memory are undefined behaviour.
                    may_overlap = buffer.is_input or not array.flags.c_contiguous
                    for other in adopted.values() if wraps and may_overlap else ():
                        wraps &= not np.may_share_memory(array, other)
                    if wraps and (
                        memory.adopt(array, plan.alignment)
                        or _adopt_rows(memory, array, plan, pitches)
                    ):
                        adopted[memory] = array
                    else:
                        memory.prepare()
                        if buffer.is_input:
                            memory.upload(array)
                before, mark = mark, perf_counter()
                spent[buffer.is_input] += mark - before
            if pitches:
                program = program.pitched(pitches)
            if stepwise:
                steps = self.launch_alone(program, plan, used)
            else:
                events = self.launch(program, plan, used)
            for memory in used:
                if memory.buffer.is_output:
                    if memory in adopted:
                        memory.settle()
                    else:
                        memory.download(arrays[memory.buffer.name], skip)
        finally:
            self.queue.finish()
            span = perf_counter() - mark
            mark += span
            for memory in used:
                memory.disown()
                if not keep:
                    memory.release()
                before, mark = mark, perf_counter()
                spent[memory.buffer.is_input] += mark - before
        if keep and plan is not self._last:
            self.trim(plan)
            self._last, self._used = plan, used

        def timing() -> Timing:
            wait_ms, kernel_ms = steps if stepwise else self.split(events, span * 1e3)
            download_ms = (spent[0] + span) * 1e3 - wait_ms - kernel_ms
            return Timing(spent[1] * 1e3 + wait_ms, kernel_ms, max(download_ms, 0.0))

        return timing

    def split(self, events: Sequence[cl.Event], span_ms: float) -> tuple[float, float]:
        """Splits the time since a launch into the wait before the kernels and the kernels' own.

        The wait counts as upload, because drivers delay transfers until the launch.
        """
        if not self._profiles or timer.fault(self.queue):
            return 0.0, span_ms
        # With several threads, NVIDIA's events can be incomplete after the queue has finished.
        cl.wait_for_events(events)
        kernel_ms = kernel_time(device_ms(events), span_ms, resident=False)
        return min(max(queued_ms(events[0]), 0), span_ms - kernel_ms), kernel_ms

    def launch(self, program: Program, plan: Plan, used: Collection[Memory]) -> list[cl.Event]:
        buffers = {memory.buffer.name: memory.argument for memory in used}
        return program.enqueue(self.queue, plan, self.images.added_to(plan, buffers))

    def launch_alone(
        self, program: Program, plan: Plan, used: Collection[Memory]
    ) -> tuple[float, float]:
        """Returns the wall time in ms of the wait for earlier commands, and of the kernels."""
        started = perf_counter()
        self.queue.finish()
        idle = perf_counter()
        self.launch(program, plan, used)
        self.queue.finish()
        return (idle - started) * 1e3, (perf_counter() - idle) * 1e3

    def memory(self, buffer: BufferPlan, kind: type[Memory], keep: bool = True) -> Memory:
        if not keep:
            return self._create(buffer, kind)
        key, self._last = (buffer, kind), None
        kept = self._memory.pop(key, None)
        memory = self._memory[key] = kept or self._create(buffer, kind)
        return memory

    def _create(self, buffer: BufferPlan, kind: type[Memory]) -> Memory:
        memory = kind(self.queue, buffer)
        if buffer.zeroed:
            memory.upload(np.zeros(buffer.shape, buffer.dtype))
        return memory

    def spoil_outputs(self, plan: Plan) -> None:
        """Overwrites the results that earlier calls left in the plan's kept buffers."""
        for (buffer, kind), memory in self._memory.items():
            # In a stream, the chunks of `pinned` use its base class `Copy`.
            used = issubclass(STRATEGIES[plan.memory_out], kind) and memory.has_own
            if buffer.role == "out" and used:
                memory.prepare()
                with memory.writing() as lent:
                    lent.reshape(-1).view(np.uint8)[:] = 0xFF
        self.queue.finish()

    def trim(self, plan: Plan) -> None:
        if len(self._memory) > self._plans_kept * len(plan.buffers):
            self.release(self._plans_kept * len(plan.buffers))

    def release(self, keep: int = 0) -> None:
        self._last, self._used = None, []
        self.releases += 1
        self.queue.finish()
        while len(self._memory) > keep:
            self._memory.pop(next(iter(self._memory))).release()


def _adopt_rows(memory: Memory, array: Array, plan: Plan, pitches: dict[str, int]) -> bool:
    """Lets kernels that take a pitch work on a crop in place. Adds its pitch to `pitches`."""
    row_bytes = plan.pitched_rows.get(memory.buffer.name)
    rows = as_rows(array) if row_bytes else None
    if not (rows and rows.row_bytes in (row_bytes, array.nbytes)):
        return False
    if not memory.adopt(rows.span, array.itemsize):
        return False
    pitches[memory.buffer.name] = rows.pitch_bytes // array.itemsize if rows.height > 1 else 0
    return True


class ChunkRunner:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._runners: list[QueueRunner] = []

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        *,
        in_place: bool = False,
        stepwise: bool = False,
    ) -> Callable[[], Timing]:
        """As `QueueRunner.call`. `in_place` says that `pinned` arrays are already page-locked."""
        started = perf_counter()
        overlap = plan.overlap
        assert overlap
        chunks, count = overlap.chunks, queue_count(len(overlap.chunks))
        while len(self._runners) < count:
            self._runners.append(QueueRunner(sibling_queue(self._queue), _PLANS_KEPT))
        parts = {
            buffer.name: np.empty((len(chunks), *buffer.shape), buffer.dtype)
            for buffer in plan.buffers
            if buffer.is_output and buffer.name not in overlap.cut
        }
        # Memory that several chunks use must be copied, because it cannot be wrapped twice.
        staged = [name for name in arrays if overlap.has_halo or name not in overlap.cut]

        def run(number: int) -> Callable[[], Timing]:
            chunk = chunks[number]
            own = {**arrays, **{name: part[number, ...] for name, part in parts.items()}}
            for buffer in (buffer for buffer in plan.buffers if buffer.name in overlap.cut):
                rows = chunk.rows if buffer.is_input else chunk.kept
                own[buffer.name] = arrays[buffer.name][rows.start : rows.stop]
            return self._runners[number % count].call(
                program,
                _unstaged(chunk.plan) if in_place else chunk.plan,
                own,
                staged=staged,
                skip=chunk.kept.start - chunk.rows.start,
                stepwise=stepwise,
            )

        def drive(first: int) -> list[Callable[[], Timing]]:
            return [run(number) for number in range(first, len(chunks), count)]

        driven = run_together([partial(drive, first) for first in range(count)])
        for name, part in parts.items():
            arrays[name][...] = _COMBINE[str(overlap.combine)].reduce(part)
        wall_ms = (perf_counter() - started) * 1e3

        def timing() -> Timing:
            phases = zip(*(astuple(each()) for own in driven for each in own), strict=True)
            return Timing(*map(sum, phases)).scaled_to(wall_ms)

        return timing

    def spoil_outputs(self, plan: Plan) -> None:
        for runner in self._runners:
            runner.spoil_outputs(plan)

    def release(self) -> None:
        for runner in self._runners:
            runner.release()


def _unstaged(plan: Plan) -> Plan:
    sides = ("copy" if name == "pinned" else name for name in (plan.memory_in, plan.memory_out))
    return replace(plan, memory_in=next(sides), memory_out=next(sides))


class Runner:
    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.unchunked = QueueRunner(queue, plans_kept)

    @cached_property
    def _chunked(self) -> ChunkRunner:
        return ChunkRunner(self.unchunked.queue)

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        keep: bool = True,
        stepwise: bool = False,
    ) -> Callable[[], Timing]:
        """Runs the plan on the caller's arrays. Returns a function for the timing."""
        if plan.overlap is None:
            return self.unchunked.call(program, plan, arrays, keep=keep, stepwise=stepwise)
        if keep:
            return self._chunked.call(program, plan, arrays, stepwise=stepwise)
        started = perf_counter()
        chunked = ChunkRunner(self.unchunked.queue)
        timing = chunked.call(program, plan, arrays, stepwise=stepwise)
        chunked.release()
        return partial(_extended, timing, _since(started))

    def lend(self, plan: Plan) -> dict[str, Memory]:
        """Returns the memory of a stream. Write to it, call `launch`, and read from it."""
        lent = {}
        for buffer in plan.buffers:
            strategy = plan.memory(buffer)
            if plan.overlap is None:
                lent[buffer.name] = self.unchunked.memory(buffer, STRATEGIES[strategy])
                lent[buffer.name].prepare()
            elif buffer.role != "scratch":
                kind = PageLocked if strategy == "pinned" else HostOnly
                lent[buffer.name] = self.unchunked.memory(buffer, kind)
        self.unchunked.trim(plan)
        return lent

    def launch(
        self, program: Program, plan: Plan, lent: dict[str, Any], stepwise: bool = False
    ) -> Callable[[], Timing]:
        if plan.overlap:
            arrays = {name: memory.array for name, memory in lent.items()}
            return self._chunked.call(program, plan, arrays, in_place=True, stepwise=stepwise)
        if stepwise:
            return partial(Timing, *self.unchunked.launch_alone(program, plan, lent.values()), 0.0)
        started = perf_counter()
        events = self.unchunked.launch(program, plan, lent.values())
        self.unchunked.queue.finish()
        span_ms = _since(started)

        def timing() -> Timing:
            kernel_ms = self.unchunked.split(events, span_ms)[1]
            return Timing(span_ms - kernel_ms, kernel_ms, 0.0)

        return timing

    def stream(
        self, program: Program, plan: Plan, write: Visitor, read: Visitor, stepwise: bool = False
    ) -> Timing:
        """One frame: lends each input to `write`, and then each output to `read`."""
        started = perf_counter()
        lent = self.lend(plan)
        for name, memory in lent.items():
            if memory.buffer.is_input:
                with memory.writing() as array:
                    write(name, array)
        writing_ms = _since(started)
        middle = self.launch(program, plan, lent, stepwise)
        for name, memory in lent.items():
            if memory.buffer.is_output:
                with memory.reading() as array:
                    read(name, array)
        self.unchunked.queue.finish()
        return _extended(middle, _since(started), writing_ms)

    def spoil_outputs(self, plan: Plan) -> None:
        (self._chunked if plan.overlap else self.unchunked).spoil_outputs(plan)

    def release(self) -> None:
        self.unchunked.release()
        self._chunked.release()


def _extended(inner: Callable[[], Timing], time_ms: float, before_ms: float = 0.0) -> Timing:
    """Extends the timing `inner` to `time_ms`. `before_ms` is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _since(started: float) -> float:
    return (perf_counter() - started) * 1e3
