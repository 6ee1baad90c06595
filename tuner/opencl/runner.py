"""Runs a plan from host to host. The search times this code, and applications call the same code.

A plan in one piece goes to a `QueueRunner`. A plan in chunks uses several queues, so that its
transfers and kernels overlap:

- Page-locked arrays, and ordinary ones under `pinned`, go to a `ChunkedCall`.
- With other strategies, each queue has a thread that runs whole chunks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import pyopencl as cl

from tuner import host
from tuner.opencl.chunks import (
    ChunkedCall,
    ChunkQueues,
    Pieces,
    staged_buffers,
    suits_a_chunked_call,
)
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import Pending, QueueRunner, Timer
from tuner.opencl.strategies import Memory, for_stream
from tuner.space.plan import Array, Arrays, BufferPlan, Overlap, Plan
from tuner.trial import Timing

# The first chunk, the middle ones and the last can have three different sizes.
_CHUNK_PLANS_KEPT = 3
# Gets a buffer's name, and the array that is lent for it.
Visitor = Callable[[str, Array], object]


class Runner:
    """Runs one call at a time."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.queue, self.unchunked = queue, QueueRunner(queue, plans_kept)
        # For chunks: a runner for each thread, and the queues of a `ChunkedCall`.
        self._lanes: list[QueueRunner] = []
        self._chunk_queues: ChunkQueues | None = None

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        keep: bool = True,
        stepwise: bool = False,
    ) -> Timer:
        """Runs the plan on the caller's arrays, and waits. See `QueueRunner.call`."""
        if plan.overlap is None:
            return self.unchunked.call(program, plan, arrays, keep, stepwise)
        if keep:
            return self.submit(program, plan, arrays, stepwise).wait()
        started, new = perf_counter(), Runner(self.queue, 1)
        timer = new.submit(program, plan, arrays, stepwise).wait()
        new._release_chunks()
        return partial(_extended, timer, _ms_since(started))

    def submit(
        self, program: Program, plan: Plan, arrays: Arrays, stepwise: bool = False
    ) -> Pending:
        """Starts a call. Chunks that the host must copy have ended when this returns."""
        overlap = plan.overlap
        if overlap is None:
            return self.unchunked.submit(program, plan, arrays)
        staged = staged_buffers(plan, overlap, arrays)
        if stepwise or not suits_a_chunked_call(plan, staged):
            return _Ended(self._call_in_threads(program, plan, overlap, arrays, stepwise))
        self._chunk_queues = self._chunk_queues or ChunkQueues(self.queue)
        call = ChunkedCall(self._chunk_queues, program, plan, arrays, staged)
        call.start()
        return call

    def _call_in_threads(
        self, program: Program, plan: Plan, overlap: Overlap, arrays: Arrays, stepwise: bool
    ) -> Timer:
        started, chunks = perf_counter(), overlap.chunks
        pieces = Pieces(plan.buffers, overlap.cut, arrays, len(chunks))
        lanes = host.queue_count(len(chunks))
        while len(self._lanes) < lanes:
            self._lanes.append(QueueRunner(sibling_queue(self.queue), _CHUNK_PLANS_KEPT))
        # Memory that several chunks use must be copied, because it cannot be wrapped twice.
        copied = [b.name for b in plan.buffers if overlap.has_halo or b.name not in overlap.cut]
        timers: list[Timer] = []

        def run_lane(lane: int) -> None:
            call = partial(self._lanes[lane].call, stepwise=stepwise, copied=copied)
            for number in range(lane, len(chunks), lanes):
                chunk = chunks[number]
                own = pieces.piece(number, chunk.rows, chunk.kept)
                skip = chunk.kept.start - chunk.rows.start
                timers.append(call(program, chunk.plan, own, skip=skip))

        host.run_together([partial(run_lane, lane) for lane in range(lanes)])
        pieces.combine(overlap.combine)
        return partial(summed, timers, _ms_since(started))

    def spoil_outputs(self, plan: Plan) -> None:
        """Overwrites the results that earlier calls left in the plan's kept buffers."""
        if plan.overlap is None:
            self.unchunked.spoil_outputs(plan)
            return
        for lane in self._lanes:
            lane.spoil_outputs(plan)
        if self._chunk_queues:
            self._chunk_queues.spoil_outputs(plan)

    def release(self) -> None:
        self.unchunked.release()
        self._release_chunks()

    def _release_chunks(self) -> None:
        for lane in self._lanes:
            lane.release()
        if self._chunk_queues:
            self._chunk_queues.release()

    # A stream's frames. They are in memory that the runner lends, and not in the caller's arrays.

    def lend(self, plan: Plan, buffer: BufferPlan, keep: bool = True) -> Memory:
        """Returns the memory for a buffer. Write to it, run the frame, and read from it."""
        memory = self.unchunked.memory(buffer, for_stream(plan, buffer, self.queue), keep)
        memory.prepare()
        return memory

    def run_frame(
        self, program: Program, plan: Plan, lent: dict[str, Any], stepwise: bool = False
    ) -> Timer:
        """Runs the kernels, and waits."""
        if plan.overlap:
            arrays = {name: memory.array for name, memory in lent.items()}
            return self.submit(program, plan, arrays, stepwise).wait()
        if stepwise:
            wait_ms, kernel_ms = self.unchunked.launch_stepwise(program, plan, lent.values())
            return partial(Timing, wait_ms, kernel_ms, 0.0)
        started = perf_counter()
        events = self.unchunked.launch(program, plan, lent.values())
        self.queue.finish()
        span_ms = _ms_since(started)

        def timing() -> Timing:
            _, kernel_ms = self.unchunked.wait_and_kernel_ms(events, span_ms)
            return Timing(span_ms - kernel_ms, kernel_ms, 0.0)

        return timing

    def start_frame(self, program: Program, plan: Plan, lent: dict[str, Memory]) -> None:
        """Starts the kernels in one piece, and the downloads. Reading an output waits for them."""
        self.unchunked.launch(program, plan, lent.values())
        for memory in lent.values():
            if memory.buffer.is_output:
                memory.prefetch()
        self.queue.flush()

    def stream(
        self, program: Program, plan: Plan, write: Visitor, read: Visitor, stepwise: bool = False
    ) -> Timing:
        """Times a whole frame: lends each input to `write`, runs, and each output to `read`."""
        started = perf_counter()
        lent = {buffer.name: self.lend(plan, buffer) for buffer in streamed_buffers(plan)}
        self.unchunked.trim(plan)
        for name, memory in lent.items():
            if memory.buffer.is_input:
                with memory.writing() as array:
                    write(name, array)
        writing_ms = _ms_since(started)
        timer = self.run_frame(program, plan, lent, stepwise)
        for name, memory in lent.items():
            if memory.buffer.is_output:
                with memory.reading() as array:
                    read(name, array)
        self.queue.finish()
        return _extended(timer, _ms_since(started), writing_ms)


def streamed_buffers(plan: Plan) -> list[BufferPlan]:
    """Chunks have scratch buffers of their own."""
    return [buffer for buffer in plan.buffers if not (plan.overlap and buffer.role == "scratch")]


class _Ended(NamedTuple):
    """A `Pending` with nothing left to wait for."""

    timer: Timer

    def wait(self) -> Timer:
        return self.timer


# Timings


def summed(timers: Sequence[Timer], wall_ms: float) -> Timing:
    """The timing of calls that ran side by side. Their kernels' times add up."""
    timings = [timer() for timer in timers]
    return Timing(
        upload_ms=sum(timing.upload_ms for timing in timings),
        kernel_ms=sum(timing.kernel_ms for timing in timings),
        download_ms=sum(timing.download_ms for timing in timings),
    ).scaled_to(wall_ms)


def _extended(inner: Timer, time_ms: float, before_ms: float = 0.0) -> Timing:
    """Extends the timing `inner` to `time_ms`. `before_ms` is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _ms_since(started: float) -> float:
    return (perf_counter() - started) * 1e3
