"""Runs a plan from host to host on one queue, and keeps its buffers for the next call."""

from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.host import as_rows
from tuner.opencl import timer
from tuner.opencl.images import Images
from tuner.opencl.memory import STRATEGIES, Memory
from tuner.opencl.program import Program, device_ms, kernel_time, queued_ms
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.trial import Timing

# A call in two steps. The first yields a function that waits until the inputs may change, and the
# second the function for the timing.
Halves = Generator[Any, None, None]


def completed(halves: Halves) -> Callable[[], Timing]:
    """Takes the steps that are left."""
    timer: Callable[[], Timing] = [*halves][-1]
    return timer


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
        self, program: Program, plan: Plan, arrays: Arrays, **options: Any
    ) -> Callable[[], Timing]:
        """Runs the plan. Returns a function for the timing, because asking the driver is slow."""
        return completed(self.halves(program, plan, arrays, pauses=False, **options))

    def halves(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        *,
        pauses: bool = True,
        keep: bool = True,
        staged: Collection[str] = (),
        skip: int = 0,
        stepwise: bool = False,
    ) -> Halves:
        """`call` in two steps. If it `pauses` between them, the device works and the host is free.

        Outputs must not overlap inputs. The first `skip` rows of each output are left out. Arrays
        named in `staged` are always copied. `stepwise` waits before and after the kernels, so that
        the wall clock can time each phase.
        """
        # Time spent on outputs and on inputs. Each cost counts for the side that causes it.
        spent, mark = [0.0, 0.0], perf_counter()
        used = self._used if plan is self._last and keep else []
        adopted: list[Memory] = []
        alone: list[Memory] = []
        pitches: dict[str, int] = {}
        try:
            for number, buffer in enumerate(plan.buffers):
                if number == len(used):
                    used.append(self.memory(buffer, STRATEGIES[plan.memory(buffer)], keep))
                if buffer.role != "scratch":
                    memory, array = used[number], arrays[buffer.name]
                    wraps = memory.adopts and buffer.name not in staged
                    if wraps and (
                        memory.adopt(array, plan.alignment)
                        or _adopt_rows(memory, array, plan, pitches)
                    ):
                        adopted.append(memory)
                    else:
                        # A direct array has a base. This is the quickest test for the others.
                        if array.base is not None and memory.moves_alone(array):
                            alone.append(memory)
                        else:
                            memory.prepare()
                        if buffer.is_input:
                            memory.upload(array)
                before, mark = mark, perf_counter()
                spent[buffer.is_input] += mark - before
            if pitches:
                program = program.pitched(pitches)
            if stepwise:
                steps, events = self.launch_alone(program, plan, used), []
            else:
                events = self.launch(program, plan, used)
            if pauses:
                reads = events[-1:] if adopted else [x for each in used for x in each.transfers]
            for memory in alone:
                if memory.buffer.is_output:
                    memory.download(arrays[memory.buffer.name], skip)
            if pauses:
                self.queue.flush()
                yield partial(_release_inputs, reads, adopted)
            for memory in used:
                if memory.buffer.is_output and memory not in alone:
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

        yield timing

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
            used = STRATEGIES[plan.memory_out] is kind and memory.has_own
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


def _release_inputs(reads: Sequence[cl.Event], adopted: Sequence[Memory]) -> None:
    for event in reads:
        event.wait()
    # The caller may now refill these arrays, or give them to the next call.
    for memory in adopted:
        if not memory.buffer.is_output:
            memory.disown()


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
