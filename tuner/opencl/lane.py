"""One queue with its buffers, which takes a plan from host to host in one piece."""

from collections.abc import Callable, Collection, Sequence
from time import perf_counter

import numpy as np
import pyopencl as cl

from tuner.opencl import timer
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
        # A repeated call finds its memory here, which is quicker.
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
        """Gives its timing on demand, since asking the driver for it would slow a small call.

        The outputs must not overlap the inputs, and lack their first `skip` rows. The arrays
        named in `staged` are never wrapped. `stepwise` waits before and after the kernels, so that
        the wall clock alone can tell the phases apart.
        """
        # Each cost goes to the side whose strategy causes it, whenever it falls.
        spent, mark = [0.0, 0.0], perf_counter()
        used = self._used if plan is self._last and keep else []
        adopted: dict[Memory, Array] = {}
        try:
            for number, buffer in enumerate(plan.buffers):
                if number == len(used):
                    used.append(self.memory(buffer, STRATEGIES[plan.memory(buffer)], keep))
                if buffer.role != "scratch":
                    memory, array = used[number], arrays[buffer.name]
                    wraps = memory.adopts and buffer.name not in staged
                    # Two buffers over the same host memory are undefined.
                    for other in adopted.values() if wraps and buffer.is_input else ():
                        wraps &= not np.may_share_memory(array, other)
                    if wraps and memory.adopt(array, plan.alignment):
                        adopted[memory] = array
                    else:
                        memory.prepare()
                        if buffer.is_input:
                            memory.upload(array)
                before, mark = mark, perf_counter()
                spent[buffer.is_input] += mark - before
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
        """How much of a span that began with a launch went by before the kernels, and in them.

        Drivers defer transfers until the launch, so the first counts as upload.
        """
        if not self._profiles or timer.fault(self.queue):
            return 0.0, span_ms
        # With several threads, NVIDIA's events can lag behind the end of their queue.
        cl.wait_for_events(events)
        kernel_ms = kernel_time(device_ms(events), span_ms, resident=False)
        return min(max(queued_ms(events[0]), 0), span_ms - kernel_ms), kernel_ms

    def launch(self, program: Program, plan: Plan, used: Collection[Memory]) -> list[cl.Event]:
        buffers = {memory.buffer.name: memory.argument for memory in used}
        return program.enqueue(self.queue, plan, self.images.beside(plan, buffers))

    def launch_alone(
        self, program: Program, plan: Plan, used: Collection[Memory]
    ) -> tuple[float, float]:
        """The wall time, in ms, of the wait for earlier commands and of the kernels."""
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
            # In a stream, the chunks of `pinned` use its base class.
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
        self.queue.finish()
        while len(self._memory) > keep:
            self._memory.pop(next(iter(self._memory))).release()
