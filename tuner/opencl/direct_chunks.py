"""Runs a plan's chunks on page-locked arrays, with a queue each for uploads, kernels and downloads.

The host has nothing to copy. So one thread enqueues all chunks, and the bus is busy both ways.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner.opencl.discovery import sibling_queue
from tuner.opencl.images import Objects
from tuner.opencl.memory import STRATEGIES, Copy, Memory
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import QueueRunner
from tuner.opencl.transfers import fetch, is_moved_alone, send
from tuner.space.plan import Arrays, BufferPlan, Plan
from tuner.trial import Timing

_SETS_KEPT = 4


class _Buffers(NamedTuple):
    """The device's memory for one plan."""

    # For each chunk. Those that cross the bus are its own, so that no transfer waits for another.
    objects: list[Objects]
    # The inputs that are not cut, and the scratch buffers.
    shared: dict[BufferPlan, Memory]


def can_run(plan: Plan, arrays: Arrays) -> bool:
    assert plan.overlap
    copies = all(issubclass(STRATEGIES[x], Copy) for x in (plan.memory_in, plan.memory_out))
    return copies and all(is_moved_alone(arrays[name]) for name in plan.overlap.cut)


class DirectChunks:
    def __init__(self, queue: cl.CommandQueue) -> None:
        # Profiling would triple the time that it takes NVIDIA to enqueue a transfer.
        self._up, self._down = (cl.CommandQueue(queue.context, queue.device) for _ in range(2))
        self._kernels = QueueRunner(sibling_queue(queue), 1)
        self._kept: dict[object, _Buffers] = {}
        self._last: tuple[Plan, _Buffers] | None = None

    def halves(
        self, program: Program, plan: Plan, arrays: Arrays, part_of: Callable[[str, int], Any]
    ) -> Generator[list[list[cl.Event]], None, None]:
        """Enqueues all, and yields each chunk's launches. The second step waits for the results.

        `part_of` gives a chunk's own array for an output that is not cut.
        """
        overlap, up, queue, down = plan.overlap, self._up, self._kernels.queue, self._down
        assert overlap
        objects, shared = self._buffers(plan)
        inputs = [b.name for b in plan.buffers if b.is_input and b.name in overlap.cut]
        outputs = [buffer.name for buffer in plan.buffers if buffer.is_output]
        transfers, launched = [], []
        try:
            for number, (chunk, own) in enumerate(zip(overlap.chunks, objects, strict=True)):
                # Rows that the previous chunk has on the device need not cross the bus again.
                known = overlap.chunks[number - 1].rows.stop - chunk.rows.start if number else 0
                known = known if known < len(chunk.rows) else 0
                for name in inputs:
                    rows = arrays[name][chunk.rows.start + known : chunk.rows.stop]
                    transfers.append(send(up, own[name], rows, known))
                up.flush()
                if not number:
                    # Only now, so that the bus is already at work.
                    for buffer in (buffer for buffer in shared if buffer.is_input):
                        shared[buffer].upload(arrays[buffer.name])
                if inputs:
                    cl.enqueue_barrier(queue, wait_for=transfers[-1:])
                for name in inputs if known else ():
                    source, nbytes = objects[number - 1][name], known * arrays[name][0].nbytes
                    place = {"byte_count": nbytes, "src_offset": source.size - nbytes}
                    cl.enqueue_copy(queue, own[name], source, **place)
                launched.append(program.enqueue(queue, chunk.plan, own))
                queue.flush()
                for name in (name for name in outputs if name in overlap.cut):
                    rows = arrays[name][chunk.kept.start : chunk.kept.stop]
                    skip = chunk.kept.start - chunk.rows.start
                    transfers.append(fetch(down, own[name], rows, skip, launched[-1][-1:]))
                down.flush()
            yield launched
            for name in (name for name in outputs if name not in overlap.cut):
                for number, own in enumerate(objects):
                    transfers.append(fetch(queue, own[name], part_of(name, number)))
        finally:
            queue.finish()
            # Dropping an event takes time, so most go while the last chunk downloads.
            del transfers[:-2]
            for memory in shared.values():
                memory.disown()
            up.finish()
            down.finish()

    def kernels_only(self, events: list[cl.Event], span_ms: float) -> Timing:
        return Timing(0.0, self._kernels.split(events, span_ms)[1], 0.0)

    def _buffers(self, plan: Plan) -> _Buffers:
        if self._last and self._last[0] is plan:
            return self._last[1]
        assert plan.overlap
        key = (plan.memory_in, *((x.plan.buffers, *x.plan.images) for x in plan.overlap.chunks))
        buffers = self._kept.pop(key, None) or self._allocate(plan)
        self._kept = dict([*self._kept.items(), (key, buffers)][-_SETS_KEPT:])
        self._last = plan, buffers
        return buffers

    def _allocate(self, plan: Plan) -> _Buffers:
        assert plan.overlap
        buffers = _Buffers([], {})
        for chunk in plan.overlap.chunks:
            own = {}
            for buffer in chunk.plan.buffers:
                kind = STRATEGIES[plan.memory(buffer)]
                memory = buffers.shared.get(buffer) or self._kernels.memory(
                    buffer, kind, keep=False
                )
                if not (buffer.is_output or buffer.name in plan.overlap.cut):
                    buffers.shared[buffer] = memory
                own[buffer.name] = memory.argument
            buffers.objects.append(self._kernels.images.added_to(chunk.plan, own))
        return buffers

    def spoil_outputs(self, plan: Plan) -> None:
        for objects in (own for buffers in self._kept.values() for own in buffers.objects):
            for name in (b.name for b in plan.buffers if b.role == "out" and b.name in objects):
                pattern = np.full(1, 0xFF, np.uint8)
                cl.enqueue_fill_buffer(
                    self._kernels.queue, objects[name], pattern, 0, objects[name].size
                )
        self._kernels.queue.finish()

    def release(self) -> None:
        self._kept, self._last = {}, None
