"""One queue with its buffers, which takes a plan from host to host in one piece."""

from collections.abc import Collection, Sequence
from time import perf_counter

import numpy as np
import pyopencl as cl

from tuner.opencl.images import Images
from tuner.opencl.memory import STRATEGIES, Memory
from tuner.opencl.program import Program, device_ms, kernel_time, queued_ms
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.trial import Timing


class Lane:
    """Keeps the buffers of the plans that it ran last, for the calls that follow."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.queue, self._plans_kept = queue, plans_kept
        self.images = Images(queue)
        self._profiles = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self._memory: dict[tuple[BufferPlan, type[Memory]], Memory] = {}

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        *,
        keep: bool = True,
        staged: Collection[str] = (),
        skip: int = 0,
    ) -> Timing:
        """The outputs must not overlap the inputs.

        The arrays named in `staged` are never wrapped. Outputs lack their first `skip` rows.
        """
        # Each cost goes to the side whose strategy causes it, whenever it falls.
        clock = _Phases()
        used: list[Memory] = []
        adopted: dict[str, Array] = {}
        try:
            for buffer in plan.buffers:
                memory = self.memory(buffer, STRATEGIES[plan.memory(buffer)], keep)
                used.append(memory)
                if buffer.role != "scratch":
                    array = arrays[buffer.name]
                    if (
                        memory.adopts
                        and buffer.name not in staged
                        # Two buffers over the same host memory are undefined.
                        and not any(np.may_share_memory(array, other) for other in adopted.values())
                        and memory.adopt(array, plan.alignment)
                    ):
                        adopted[buffer.name] = array
                    else:
                        memory.prepare()
                        if buffer.is_input:
                            memory.upload(array)
                clock.book(upload=buffer.is_input)
            events = self.launch(program, plan, used)
            for memory in used:
                if memory.buffer.is_output:
                    if memory.buffer.name in adopted:
                        memory.settle()
                    else:
                        memory.download(arrays[memory.buffer.name], skip)
        finally:
            self.queue.finish()
            span_ms = clock.book(upload=False)
            for memory in used:
                if memory.adopts or not keep:
                    memory.disown()
                    if not keep:
                        memory.release()
                    clock.book(upload=memory.buffer.is_input)
        self.trim(plan)
        wait_ms, kernel_ms = self.split(events, span_ms)
        return Timing(clock.upload_ms + wait_ms, kernel_ms, clock.download_ms - wait_ms - kernel_ms)

    def split(self, events: Sequence[cl.Event], span_ms: float) -> tuple[float, float]:
        """How much of a span that began with a launch went by before the kernels, and in them.

        Drivers defer transfers until the launch, so the first counts as upload.
        """
        if not self._profiles:
            return 0.0, span_ms
        kernel_ms = kernel_time(device_ms(events), span_ms, resident=False)
        return min(max(queued_ms(events[0]), 0), span_ms - kernel_ms), kernel_ms

    def launch(self, program: Program, plan: Plan, used: Collection[Memory]) -> list[cl.Event]:
        buffers = {memory.buffer.name: memory.argument for memory in used}
        return program.enqueue(self.queue, plan, self.images.beside(plan, buffers))

    def memory(self, buffer: BufferPlan, kind: type[Memory], keep: bool = True) -> Memory:
        if not keep:
            return self._create(buffer, kind)
        key = (buffer, kind)
        kept = self._memory.pop(key, None)
        memory = self._memory[key] = kept or self._create(buffer, kind)
        return memory

    def _create(self, buffer: BufferPlan, kind: type[Memory]) -> Memory:
        memory = kind(self.queue, buffer)
        if buffer.zeroed:
            memory.upload(np.zeros(buffer.shape, buffer.dtype))
        return memory

    def trim(self, plan: Plan) -> None:
        if len(self._memory) > self._plans_kept * len(plan.buffers):
            self.release(self._plans_kept * len(plan.buffers))

    def release(self, keep: int = 0) -> None:
        self.queue.finish()
        while len(self._memory) > keep:
            self._memory.pop(next(iter(self._memory))).release()


class _Phases:
    def __init__(self) -> None:
        self.upload_ms = self.download_ms = 0.0
        self._mark = perf_counter()

    def book(self, upload: bool) -> float:
        """Adds the time since the last booking to one side, and gives it."""
        before, self._mark = self._mark, perf_counter()
        ms = (self._mark - before) * 1e3
        if upload:
            self.upload_ms += ms
        else:
            self.download_ms += ms
        return ms
