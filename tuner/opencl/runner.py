"""Runs a plan from host to host. The search times this code, and applications call the same code.

`ChunkRunner` runs a plan's chunks on several queues at once, so that transfers and kernels overlap.
`Runner` picks between that and a single `QueueRunner`.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import astuple
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.host import queue_count, run_together
from tuner.opencl.direct_chunks import DirectChunks, can_run
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.memory import HostOnly, Memory, PageLocked, for_stream
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import Halves, QueueRunner, completed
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
        own = {**self._arrays, **{name: self.part(name, number) for name in self._parts}}
        for buffer in self._cut:
            rows = read if buffer.is_input else written
            own[buffer.name] = own[buffer.name][rows.start : rows.stop]
        return own

    def part(self, name: str, number: int) -> Array:
        return self._parts[name][number, ...]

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
        self._direct: DirectChunks | None = None

    def halves(self, program: Program, plan: Plan, arrays: Arrays, stepwise: bool) -> Halves:
        """As `QueueRunner.halves`. Where the host must copy, the first step does all the work."""
        started, overlap = perf_counter(), plan.overlap
        assert overlap
        pieces = Pieces(plan.buffers, overlap.cut, arrays, len(overlap.chunks))
        if stepwise or not can_run(plan, arrays):
            timers = self._drive_with_threads(program, plan, pieces, stepwise)
            yield _nothing
        else:
            direct = self._direct = self._direct or DirectChunks(self._queue)
            with closing(direct.halves(program, plan, arrays, pieces.part)) as steps:
                for launched in steps:
                    yield partial(cl.wait_for_events, launched[-1])
            span_ms = _since(started)
            timers = [partial(direct.kernels_only, events, span_ms) for events in launched]
        pieces.combine(overlap.combine)
        yield partial(summed, timers, _since(started))

    def _drive_with_threads(
        self, program: Program, plan: Plan, pieces: Pieces, stepwise: bool
    ) -> list[Timer]:
        overlap = plan.overlap
        assert overlap
        count = queue_count(len(overlap.chunks))
        while len(self._runners) < count:
            self._runners.append(QueueRunner(sibling_queue(self._queue), _PLANS_KEPT))
        # Memory that several chunks use must be copied, because it cannot be wrapped twice.
        staged = [b.name for b in plan.buffers if overlap.has_halo or b.name not in overlap.cut]

        def drive(first: int) -> list[Timer]:
            return [
                self._runners[first].call(
                    program,
                    chunk.plan,
                    pieces.piece(number, chunk.rows, chunk.kept),
                    staged=staged,
                    skip=chunk.kept.start - chunk.rows.start,
                    stepwise=stepwise,
                )
                for number, chunk in [*enumerate(overlap.chunks)][first::count]
            ]

        driven = run_together([partial(drive, first) for first in range(count)])
        return [timer for own in driven for timer in own]

    def spoil_outputs(self, plan: Plan) -> None:
        for runner in filter(None, [*self._runners, self._direct]):
            runner.spoil_outputs(plan)

    def release(self) -> None:
        for runner in filter(None, [*self._runners, self._direct]):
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
            whole = self.unchunked.halves
            return completed(
                whole(program, plan, arrays, pauses=False, keep=keep, stepwise=stepwise)
            )
        if keep:
            return completed(self._chunked.halves(program, plan, arrays, stepwise))
        started = perf_counter()
        chunked = ChunkRunner(self.unchunked.queue)
        timing = completed(chunked.halves(program, plan, arrays, stepwise))
        chunked.release()
        return partial(_extended, timing, _since(started))

    def halves(self, program: Program, plan: Plan, arrays: Arrays) -> Halves:
        if plan.overlap is None:
            return self.unchunked.halves(program, plan, arrays)
        return self._chunked.halves(program, plan, arrays, stepwise=False)

    def lend(self, plan: Plan, buffer: BufferPlan, keep: bool = True) -> Memory:
        """Returns a stream's memory for a buffer. Write to it, call `launch`, and read from it."""
        strategy = plan.memory(buffer)
        if plan.overlap:
            kind: type[Memory] = PageLocked if strategy == "pinned" else HostOnly
        else:
            kind = for_stream(strategy, buffer, self.unchunked.queue.device)
        memory = self.unchunked.memory(buffer, kind, keep)
        memory.prepare()
        return memory

    def launch(
        self, program: Program, plan: Plan, lent: dict[str, Any], stepwise: bool = False
    ) -> Timer:
        if plan.overlap:
            arrays = {name: memory.array for name, memory in lent.items()}
            return completed(self._chunked.halves(program, plan, arrays, stepwise))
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
        lent = {buffer.name: self.lend(plan, buffer) for buffer in streamed_buffers(plan)}
        self.unchunked.trim(plan)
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


def streamed_buffers(plan: Plan) -> list[BufferPlan]:
    """Chunks have scratch buffers of their own."""
    return [buffer for buffer in plan.buffers if not (plan.overlap and buffer.role == "scratch")]


def _extended(inner: Timer, time_ms: float, before_ms: float = 0.0) -> Timing:
    """Extends the timing `inner` to `time_ms`. `before_ms` is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _nothing() -> None:
    pass


def _since(started: float) -> float:
    return (perf_counter() - started) * 1e3
