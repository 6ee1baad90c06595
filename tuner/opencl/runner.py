"""Runs a plan from host to host. The search times this code, and applications call it."""

from collections.abc import Callable
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import pyopencl as cl

from tuner.opencl.lane import Lane
from tuner.opencl.memory import STRATEGIES, HostOnly, Memory, PageLocked
from tuner.opencl.overlap import Lanes
from tuner.opencl.program import Program
from tuner.space.plan import Array, Arrays, Plan
from tuner.trial import Timing

Visitor = Callable[[str, Array], object]


class Runner:
    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.lane = Lane(queue, plans_kept)

    @cached_property
    def _lanes(self) -> Lanes:
        return Lanes(self.lane.queue)

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        keep: bool = True,
        stepwise: bool = False,
    ) -> Callable[[], Timing]:
        """From the caller's inputs to the caller's outputs, which must not overlap the inputs.

        Gives its timing on demand, since an application seldom asks for it.
        """
        if plan.overlap is None:
            return self.lane.call(program, plan, arrays, keep=keep, stepwise=stepwise)
        if keep:
            return self._lanes.call(program, plan, arrays, stepwise=stepwise)
        started = perf_counter()
        lanes = Lanes(self.lane.queue)
        timing = lanes.call(program, plan, arrays, stepwise=stepwise)
        lanes.release()
        return partial(_lasting, timing, _since(started))

    def lend(self, plan: Plan) -> dict[str, Memory]:
        """The memory of a stream: write to it, `launch`, and read from it."""
        lent = {}
        for buffer in plan.buffers:
            strategy = plan.memory(buffer)
            if plan.overlap is None:
                lent[buffer.name] = self.lane.memory(buffer, STRATEGIES[strategy])
                lent[buffer.name].prepare()
            elif buffer.role != "scratch":
                kind = PageLocked if strategy == "pinned" else HostOnly
                lent[buffer.name] = self.lane.memory(buffer, kind)
        self.lane.trim(plan)
        return lent

    def launch(
        self, program: Program, plan: Plan, lent: dict[str, Any], stepwise: bool = False
    ) -> Callable[[], Timing]:
        if plan.overlap:
            arrays = {name: memory.array for name, memory in lent.items()}
            return self._lanes.call(program, plan, arrays, in_place=True, stepwise=stepwise)
        if stepwise:
            return partial(Timing, *self.lane.launch_alone(program, plan, lent.values()), 0.0)
        started = perf_counter()
        events = self.lane.launch(program, plan, lent.values())
        self.lane.queue.finish()
        span_ms = _since(started)

        def timing() -> Timing:
            kernel_ms = self.lane.split(events, span_ms)[1]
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
        self.lane.queue.finish()
        return _lasting(middle, _since(started), writing_ms)

    def spoil_outputs(self, plan: Plan) -> None:
        (self._lanes if plan.overlap else self.lane).spoil_outputs(plan)

    def release(self) -> None:
        self.lane.release()
        self._lanes.release()


def _lasting(inner: Callable[[], Timing], time_ms: float, before_ms: float = 0.0) -> Timing:
    """The timing of work around `inner`. What came before it is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _since(started: float) -> float:
    return (perf_counter() - started) * 1e3
