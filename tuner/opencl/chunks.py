"""Runs a plan in chunks that cross the bus from page-locked memory.

One thread enqueues all chunks, with a queue each for uploads, kernels and downloads. So the bus is
busy both ways. Other threads copy ordinary arrays into and out of page-locked memory meanwhile.
"""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.opencl.direct import page_locked
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import Objects, Program
from tuner.opencl.queue_runner import QueueRunner, Timer
from tuner.opencl.strategies import STRATEGIES, Copy, Memory, Pinned, fetch, is_moved_alone, send
from tuner.space.plan import Array, Arrays, BufferPlan, Overlap, Plan
from tuner.trial import Timing

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_PLANS_KEPT = 4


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


def staged_buffers(plan: Plan, overlap: Overlap, arrays: Arrays) -> list[BufferPlan]:
    """The buffers that are cut, and whose arrays are not page-locked."""
    cut = [buffer for buffer in plan.buffers if buffer.name in overlap.cut]
    return [buffer for buffer in cut if not is_moved_alone(arrays[buffer.name])]


def suits_a_chunked_call(plan: Plan, staged: Sequence[BufferPlan]) -> bool:
    copies = all(issubclass(STRATEGIES[x], Copy) for x in (plan.memory_in, plan.memory_out))
    return copies and all(plan.memory(buffer) == Pinned.name for buffer in staged)


class _ChunkBuffers(NamedTuple):
    """The memory for all chunks of one plan."""

    # For each chunk. Those that cross the bus are its own, so that no transfer waits for another.
    objects: list[Objects]
    # The inputs that are not cut, and the scratch buffers.
    shared: dict[BufferPlan, Memory]
    # The page-locked copies of ordinary arrays, once a call has needed them.
    staging: dict[BufferPlan, Array]


class ChunkQueues:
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
            if len(self._kept) > _PLANS_KEPT:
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
        return _ChunkBuffers(objects, shared, staging={})

    def spoil_outputs(self, plan: Plan) -> None:
        queue, pattern = self.kernels.queue, np.full(1, 0xFF, np.uint8)
        outputs = [buffer.name for buffer in plan.buffers if buffer.role == "out"]
        for buffers in self._kept.values():
            for array in buffers.staging.values():
                array.reshape(-1).view(np.uint8)[:] = 0xFF
            for own in buffers.objects:
                for memory in (own[name] for name in outputs if name in own):
                    cl.enqueue_fill_buffer(queue, memory, pattern, 0, memory.size)
        queue.finish()

    def release(self) -> None:
        self._kept, self._last = {}, None


class ChunkedCall:
    """One call of all chunks. The arrays of the `staged` buffers are not page-locked."""

    def __init__(
        self,
        queues: ChunkQueues,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        staged: Sequence[BufferPlan],
    ) -> None:
        assert plan.overlap
        self._started = perf_counter()
        self._queues, self._program, self._overlap = queues, program, plan.overlap
        self._pieces = Pieces(plan.buffers, plan.overlap.cut, arrays, len(plan.overlap.chunks))
        self._objects, self._shared, staging = queues.buffers(plan, plan.overlap)
        for buffer in staged:
            if buffer not in staging:
                staging[buffer] = page_locked(queues.uploads, buffer.shape, buffer.dtype)
        self._staged, self._given = staged, arrays
        # The arrays that cross the bus.
        self._arrays = {**arrays, **{buffer.name: staging[buffer] for buffer in staged}}
        cut = [buffer for buffer in plan.buffers if buffer.name in plan.overlap.cut]
        self._inputs = [buffer.name for buffer in cut if buffer.is_input]
        self._outputs = [buffer.name for buffer in cut if buffer.is_output]
        self._transfers: list[cl.Event] = []
        # The events of each chunk's kernels.
        self._launches: list[list[cl.Event]] = []

    def start(self) -> None:
        """Enqueues all chunks, and waits for the copies of staged arrays. Then call `wait`."""
        try:
            if self._staged:
                with host.Team(host.copier_count()) as copiers:
                    self._run_staged(copiers)
            else:
                for number in range(len(self._overlap.chunks)):
                    self._enqueue(number)
        except BaseException:
            self._end()
            raise

    def _run_staged(self, copiers: host.Team) -> None:
        """Each chunk is enqueued once it is copied in, and copied out once it is downloaded."""
        chunks, given, locked = self._overlap.chunks, self._given, self._arrays
        inputs = [buffer.name for buffer in self._staged if buffer.is_input]
        outputs = [buffer.name for buffer in self._staged if buffer.is_output]
        copies_in, copied = [], 0
        for chunk in chunks:
            # The chunk before this one has staged a part of its halo.
            rows = slice(copied, chunk.rows.stop)
            jobs = []
            for name in inputs:
                jobs += copiers.start_copy(locked[name][rows], given[name][rows])
            copies_in.append(jobs)
            copied = rows.stop
        last_transfers = []
        for number, jobs in enumerate(copies_in):
            for job in jobs:
                job.result()
            self._enqueue(number)
            last_transfers.append(self._transfers[-1])
        for chunk, download in zip(chunks, last_transfers, strict=True):
            download.wait()
            rows = slice(chunk.kept.start, chunk.kept.stop)
            for name in outputs:
                copiers.start_copy(given[name][rows], locked[name][rows])
        copiers.wait()

    def _enqueue(self, number: int) -> None:
        """Enqueues a chunk's uploads, kernels and downloads, each on their own queue."""
        chunk, own, arrays = self._overlap.chunks[number], self._objects[number], self._arrays
        uploads, downloads = self._queues.uploads, self._queues.downloads
        kernels = self._queues.kernels.queue
        for name in self._inputs:
            rows = arrays[name][chunk.rows.start : chunk.rows.stop]
            self._transfers.append(send(uploads, own[name], rows))
        uploads.flush()
        if number == 0:
            # Only now, so that the bus is already at work.
            for buffer, memory in self._shared.items():
                if buffer.is_input:
                    memory.upload(arrays[buffer.name])

        if self._inputs:
            cl.enqueue_barrier(kernels, wait_for=self._transfers[-1:])
        self._launches.append(self._program.enqueue(kernels, chunk.plan, own))
        kernels.flush()

        skip, after = chunk.kept.start - chunk.rows.start, self._launches[-1][-1:]
        for name in self._outputs:
            rows = arrays[name][chunk.kept.start : chunk.kept.stop]
            self._transfers.append(fetch(downloads, own[name], rows, skip, after))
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
        wall_ms = (perf_counter() - self._started) * 1e3
        return partial(_kernels_only, kernels, self._launches, wall_ms)

    def _end(self) -> None:
        self._queues.kernels.queue.finish()
        # Dropping an event takes time, so most go while the last chunk downloads.
        del self._transfers[:-2]
        for memory in self._shared.values():
            memory.disown()
        self._queues.uploads.finish()
        self._queues.downloads.finish()
        self._transfers.clear()


def _kernels_only(runner: QueueRunner, launches: list[list[cl.Event]], wall_ms: float) -> Timing:
    """The timing of chunks, whose transfers are not profiled."""
    kernel_ms = sum(runner.wait_and_kernel_ms(events, wall_ms)[1] for events in launches)
    return Timing(0.0, kernel_ms, 0.0).scaled_to(wall_ms)
