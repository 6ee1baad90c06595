"""Runs a plan from host to host. The search times this code, and applications call the same code.

`ChunkRunner` runs a plan's chunks on several queues at once, so that transfers and kernels overlap.
`Runner` picks between that and a single `QueueRunner`.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.host import LEAST_QUEUES, queue_count, run_together
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.memory import STRATEGIES, Copy, HostOnly, Memory, PageLocked, is_moved_alone
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import QueueRunner
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.trial import Timing

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# The first chunk, the middle ones and the last can have three different sizes.
_PLANS_KEPT = 3
Visitor = Callable[[str, Array], object]
Timer = Callable[[], Timing]


class Pieces:
    """A call's arrays, cut along their first axis for `count` smaller calls."""

    def __init__(
        self, buffers: Sequence[BufferPlan], cut: Sequence[str], arrays: Arrays, count: int
    ) -> None:
        self._arrays = arrays
        self._cut = [buffer for buffer in buffers if buffer.name in cut]
        # Each piece has its own value of an output that is not cut.
        self._parts = {
            buffer.name: np.empty((count, *buffer.shape), buffer.dtype)
            for buffer in buffers
            if buffer.is_output and buffer.name not in cut
        }

    def piece(self, number: int, read: range, written: range) -> Arrays:
        own = {**self._arrays, **{name: part[number, ...] for name, part in self._parts.items()}}
        for buffer in self._cut:
            rows = read if buffer.is_input else written
            own[buffer.name] = own[buffer.name][rows.start : rows.stop]
        return own

    def combine(self, how: str | None) -> None:
        for name, part in self._parts.items():
            self._arrays[name][...] = _COMBINE[str(how)].reduce(part)


def summed(timers: Sequence[Timer], wall_ms: float) -> Timing:
    """The timing of calls that ran side by side. Their kernels' times add up."""
    phases = zip(*(astuple(timer()) for timer in timers), strict=True)
    return Timing(*map(sum, phases)).scaled_to(wall_ms)


class ChunkRunner:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._runners: list[QueueRunner] = []

    def call(self, program: Program, plan: Plan, arrays: Arrays, stepwise: bool = False) -> Timer:
        """As `QueueRunner.call`."""
        started = perf_counter()
        overlap = plan.overlap
        assert overlap
        pieces = Pieces(plan.buffers, overlap.cut, arrays, len(overlap.chunks))
        copies = all(issubclass(STRATEGIES[x], Copy) for x in (plan.memory_in, plan.memory_out))
        if copies and not stepwise and all(is_moved_alone(arrays[name]) for name in overlap.cut):
            timers = self._enqueue_all(program, plan, pieces)
        else:
            timers = self._drive_with_threads(program, plan, pieces, stepwise)
        pieces.combine(overlap.combine)
        return partial(summed, timers, _since(started))

    def _first_runners(self, count: int) -> list[QueueRunner]:
        while len(self._runners) < count:
            self._runners.append(QueueRunner(sibling_queue(self._queue), _PLANS_KEPT))
        return self._runners[:count]

    def _enqueue_all(self, program: Program, plan: Plan, pieces: Pieces) -> list[Timer]:
        """The host has nothing to copy, so one thread can keep the bus busy both ways."""
        started, overlap = perf_counter(), plan.overlap
        assert overlap
        runners, launched = self._first_runners(min(len(overlap.chunks), LEAST_QUEUES)), []
        whole = [b.name for b in plan.buffers if b.is_input and b.name not in overlap.cut]
        try:
            for number, chunk in enumerate(overlap.chunks):
                own = pieces.piece(number, chunk.rows, chunk.kept)
                # Each queue needs an input that is not cut only once.
                for name in whole if number >= len(runners) else ():
                    del own[name]
                runner, skip = runners[number % len(runners)], chunk.kept.start - chunk.rows.start
                launched.append(runner.enqueue(program, chunk.plan, own, skip))
        finally:
            # In the order in which they end.
            for number in range(len(launched), len(launched) + len(runners)):
                runners[number % len(runners)].finish(plan)
        span_ms = _since(started)
        return [lambda: Timing(0.0, sum(runners[0].split(x, span_ms)[1] for x in launched), 0.0)]

    def _drive_with_threads(
        self, program: Program, plan: Plan, pieces: Pieces, stepwise: bool
    ) -> list[Timer]:
        overlap = plan.overlap
        assert overlap
        runners = self._first_runners(queue_count(len(overlap.chunks)))
        # Memory that several chunks use must be copied, because it cannot be wrapped twice.
        staged = [b.name for b in plan.buffers if overlap.has_halo or b.name not in overlap.cut]

        def drive(first: int) -> list[Timer]:
            return [
                runners[first].call(
                    program,
                    chunk.plan,
                    pieces.piece(number, chunk.rows, chunk.kept),
                    staged=staged,
                    skip=chunk.kept.start - chunk.rows.start,
                    stepwise=stepwise,
                )
                for number, chunk in [*enumerate(overlap.chunks)][first :: len(runners)]
            ]

        driven = run_together([partial(drive, first) for first in range(len(runners))])
        return [timer for own in driven for timer in own]

    def spoil_outputs(self, plan: Plan) -> None:
        for runner in self._runners:
            runner.spoil_outputs(plan)

    def release(self) -> None:
        for runner in self._runners:
            runner.release()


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
    ) -> Timer:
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
    ) -> Timer:
        if plan.overlap:
            arrays = {name: memory.array for name, memory in lent.items()}
            return self._chunked.call(program, plan, arrays, stepwise)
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

    def start(self, program: Program, plan: Plan, lent: dict[str, Memory]) -> None:
        """As `launch` for a plan in one piece. It also starts the downloads, and does not wait."""
        self.unchunked.launch(program, plan, lent.values())
        for memory in lent.values():
            if memory.buffer.is_output:
                memory.prefetch()
        self.unchunked.queue.flush()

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


def _extended(inner: Timer, time_ms: float, before_ms: float = 0.0) -> Timing:
    """Extends the timing `inner` to `time_ms`. `before_ms` is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _since(started: float) -> float:
    return (perf_counter() - started) * 1e3
