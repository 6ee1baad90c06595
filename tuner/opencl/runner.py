"""Runs a plan from host to host. The search times this code, and applications call the same code.

A plan in one piece goes to a `QueueRunner`. A plan in chunks uses several queues, so that its
transfers and kernels overlap:

- Where the host must copy the arrays, each queue has a thread that runs whole chunks.
- Page-locked arrays need no copy. So one thread enqueues all chunks, with a queue each for uploads,
  kernels and downloads, and the bus is busy both ways.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import Objects, Program
from tuner.opencl.queue_runner import Pending, QueueRunner, Timer
from tuner.opencl.strategies import (
    STRATEGIES,
    Copy,
    Memory,
    fetch,
    for_stream,
    is_moved_alone,
    send,
)
from tuner.space.plan import Array, Arrays, BufferPlan, Overlap, Plan
from tuner.trial import Timing

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# The first chunk, the middle ones and the last can have three different sizes.
_CHUNK_PLANS_KEPT = 3
_DIRECT_PLANS_KEPT = 4
# Gets a buffer's name, and the array that is lent for it.
Visitor = Callable[[str, Array], object]


class Runner:
    """Runs one call at a time."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.queue, self.unchunked = queue, QueueRunner(queue, plans_kept)
        # For chunks: a runner for each thread, and the queues for page-locked arrays.
        self._lanes: list[QueueRunner] = []
        self._direct: _DirectQueues | None = None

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
        if not stepwise and _can_run_direct(plan, overlap, arrays):
            self._direct = self._direct or _DirectQueues(self.queue)
            return _DirectCall(self._direct, program, plan, overlap, arrays)
        return _Ended(self._call_in_threads(program, plan, overlap, arrays, stepwise))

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
        if self._direct:
            self._direct.spoil_outputs(plan)

    def release(self) -> None:
        self.unchunked.release()
        self._release_chunks()

    def _release_chunks(self) -> None:
        for lane in self._lanes:
            lane.release()
        if self._direct:
            self._direct.release()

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


class Pieces:
    """A call's arrays, cut along their first axis for `count` smaller calls."""

    def __init__(
        self, buffers: Sequence[BufferPlan], cut: Sequence[str], arrays: Arrays, count: int
    ) -> None:
        self._arrays = arrays
        self._cut = [buffer for buffer in buffers if buffer.name in cut]
        # Each piece has its own value of an output that is not cut, such as a partial sum.
        self.partial_results = {
            buffer.name: np.empty((count, *buffer.shape), buffer.dtype)
            for buffer in buffers
            if buffer.is_output and buffer.name not in cut
        }

    def piece(self, number: int, read: range, written: range) -> Arrays:
        """The arrays of the call that reads and writes these rows."""
        own = dict(self._arrays)
        for name, results in self.partial_results.items():
            own[name] = results[number, ...]
        for buffer in self._cut:
            rows = read if buffer.is_input else written
            own[buffer.name] = own[buffer.name][rows.start : rows.stop]
        return own

    def combine(self, how: str | None) -> None:
        """Merges the partial results into the caller's arrays."""
        for name, results in self.partial_results.items():
            self._arrays[name][...] = _COMBINE[str(how)].reduce(results)


# Chunks of page-locked arrays


def _can_run_direct(plan: Plan, overlap: Overlap, arrays: Arrays) -> bool:
    copies = all(issubclass(STRATEGIES[x], Copy) for x in (plan.memory_in, plan.memory_out))
    return copies and all(is_moved_alone(arrays[name]) for name in overlap.cut)


class _ChunkBuffers(NamedTuple):
    """The device's memory for all chunks of one plan."""

    # For each chunk. Those that cross the bus are its own, so that no transfer waits for another.
    objects: list[Objects]
    # The inputs that are not cut, and the scratch buffers.
    shared: dict[BufferPlan, Memory]


class _DirectQueues:
    """The three queues, and the buffers of the latest plans."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        # Profiling would triple the time that it takes NVIDIA to enqueue a transfer.
        self.uploads = cl.CommandQueue(queue.context, queue.device)
        self.downloads = cl.CommandQueue(queue.context, queue.device)
        self.kernels = QueueRunner(sibling_queue(queue), 1)
        # The least recently used comes first.
        self._kept: dict[object, _ChunkBuffers] = {}
        self._last: tuple[Plan, _ChunkBuffers] | None = None

    def buffers(self, plan: Plan, overlap: Overlap) -> _ChunkBuffers:
        if self._last is None or self._last[0] is not plan:
            key = (plan.memory_in, *((x.plan.buffers, *x.plan.images) for x in overlap.chunks))
            kept = self._kept.pop(key, None)
            self._kept[key] = kept or self._allocate(plan, overlap)
            if len(self._kept) > _DIRECT_PLANS_KEPT:
                del self._kept[next(iter(self._kept))]
            self._last = plan, self._kept[key]
        return self._last[1]

    def _allocate(self, plan: Plan, overlap: Overlap) -> _ChunkBuffers:
        objects: list[Objects] = []
        shared: dict[BufferPlan, Memory] = {}
        for chunk in overlap.chunks:
            own = {}
            for buffer in chunk.plan.buffers:
                strategy = STRATEGIES[plan.memory(buffer)]
                memory = shared.get(buffer) or self.kernels.memory(buffer, strategy, keep=False)
                if not (buffer.is_output or buffer.name in overlap.cut):
                    shared[buffer] = memory
                own[buffer.name] = memory.argument
            objects.append(self.kernels.images.added_to(chunk.plan, own))
        return _ChunkBuffers(objects, shared)

    def spoil_outputs(self, plan: Plan) -> None:
        queue, pattern = self.kernels.queue, np.full(1, 0xFF, np.uint8)
        outputs = [buffer.name for buffer in plan.buffers if buffer.role == "out"]
        for buffers in self._kept.values():
            for own in buffers.objects:
                for memory in (own[name] for name in outputs if name in own):
                    cl.enqueue_fill_buffer(queue, memory, pattern, 0, memory.size)
        queue.finish()

    def release(self) -> None:
        self._kept, self._last = {}, None


class _DirectCall:
    """Enqueues all chunks, and is then `Pending`."""

    def __init__(
        self, queues: _DirectQueues, program: Program, plan: Plan, overlap: Overlap, arrays: Arrays
    ) -> None:
        self._started = perf_counter()
        self._queues, self._overlap, self._arrays = queues, overlap, arrays
        self._pieces = Pieces(plan.buffers, overlap.cut, arrays, len(overlap.chunks))
        self._objects, self._shared = queues.buffers(plan, overlap)
        self._transfers: list[cl.Event] = []
        # For each chunk.
        self._launches: list[list[cl.Event]] = []
        inputs = [b.name for b in plan.buffers if b.is_input and b.name in overlap.cut]
        outputs = [b.name for b in plan.buffers if b.is_output and b.name in overlap.cut]
        try:
            for number, chunk in enumerate(overlap.chunks):
                self._upload(number, inputs)
                own, queue = self._objects[number], queues.kernels.queue
                self._launches.append(program.enqueue(queue, chunk.plan, own))
                queue.flush()
                self._download(number, outputs)
        except BaseException:
            self._end()
            raise

    def _upload(self, number: int, inputs: Sequence[str]) -> None:
        """Sends a chunk's rows, and makes the kernels' queue wait for them."""
        uploads, kernels = self._queues.uploads, self._queues.kernels.queue
        chunks, own, arrays = self._overlap.chunks, self._objects[number], self._arrays
        rows = chunks[number].rows
        # The rows of the halo that the previous chunk has on the device need not cross the bus.
        known = chunks[number - 1].rows.stop - rows.start if number else 0
        if known >= len(rows):
            known = 0
        for name in inputs:
            new_rows = arrays[name][rows.start + known : rows.stop]
            self._transfers.append(send(uploads, own[name], new_rows, known))
        uploads.flush()
        if number == 0:
            # Only now, so that the bus is already at work.
            for buffer, memory in self._shared.items():
                if buffer.is_input:
                    memory.upload(arrays[buffer.name])
        if inputs:
            cl.enqueue_barrier(kernels, wait_for=self._transfers[-1:])
        if known:
            for name in inputs:
                previous, nbytes = self._objects[number - 1][name], known * arrays[name][0].nbytes
                start = previous.size - nbytes
                cl.enqueue_copy(kernels, own[name], previous, byte_count=nbytes, src_offset=start)

    def _download(self, number: int, outputs: Sequence[str]) -> None:
        downloads, chunk = self._queues.downloads, self._overlap.chunks[number]
        skip, after = chunk.kept.start - chunk.rows.start, self._launches[number][-1:]
        for name in outputs:
            rows = self._arrays[name][chunk.kept.start : chunk.kept.stop]
            self._transfers.append(fetch(downloads, self._objects[number][name], rows, skip, after))
        downloads.flush()

    def wait(self) -> Timer:
        kernels = self._queues.kernels
        try:
            for name, results in self._pieces.partial_results.items():
                for number, own in enumerate(self._objects):
                    self._transfers.append(fetch(kernels.queue, own[name], results[number, ...]))
        finally:
            self._end()
        self._pieces.combine(self._overlap.combine)
        return partial(_kernels_only, kernels, self._launches, _ms_since(self._started))

    def _end(self) -> None:
        self._queues.kernels.queue.finish()
        # Dropping an event takes time, so most go while the last chunk downloads.
        del self._transfers[:-2]
        for memory in self._shared.values():
            memory.disown()
        self._queues.uploads.finish()
        self._queues.downloads.finish()
        self._transfers.clear()


# Timings


def summed(timers: Sequence[Timer], wall_ms: float) -> Timing:
    """The timing of calls that ran side by side. Their kernels' times add up."""
    timings = [timer() for timer in timers]
    return Timing(
        upload_ms=sum(timing.upload_ms for timing in timings),
        kernel_ms=sum(timing.kernel_ms for timing in timings),
        download_ms=sum(timing.download_ms for timing in timings),
    ).scaled_to(wall_ms)


def _kernels_only(runner: QueueRunner, launches: list[list[cl.Event]], wall_ms: float) -> Timing:
    """The timing of direct chunks, whose transfers are not profiled."""
    kernel_ms = sum(runner.wait_and_kernel_ms(events, wall_ms)[1] for events in launches)
    return Timing(0.0, kernel_ms, 0.0).scaled_to(wall_ms)


def _extended(inner: Timer, time_ms: float, before_ms: float = 0.0) -> Timing:
    """Extends the timing `inner` to `time_ms`. `before_ms` is upload, and the rest download."""
    timing = inner()
    upload_ms = before_ms + timing.upload_ms
    return Timing(upload_ms, timing.kernel_ms, time_ms - upload_ms - timing.kernel_ms)


def _ms_since(started: float) -> float:
    return (perf_counter() - started) * 1e3
