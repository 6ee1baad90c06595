"""Runs a plan from host to host in one piece, on one queue. Keeps its buffers for the next call."""

from collections.abc import Callable, Collection, Iterable, Sequence
from time import perf_counter
from typing import Protocol

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.opencl import timer
from tuner.opencl.program import Images, Program, device_ms, kernel_time, queued_ms
from tuner.opencl.strategies import STRATEGIES, Memory
from tuner.space.plan import Arrays, BufferPlan, Plan
from tuner.trial import Timing

# A call returns a function for its timing, because asking the driver for the times is slow.
Timer = Callable[[], Timing]


class Pending(Protocol):
    """A call that was submitted. The device works on it, and the host is free meanwhile."""

    def wait(self) -> Timer:
        """Completes the outputs. Call it exactly once, before the runner's next call."""


class QueueRunner:
    """Runs one call at a time, and ignores a plan's chunks. Outputs must not overlap inputs."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self.queue, self._plans_kept = queue, plans_kept
        self.images = Images(queue)
        self._profiles = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        # The least recently used comes first.
        self._kept: dict[tuple[BufferPlan, type[Memory]], Memory] = {}
        # A shortcut for a repeated call.
        self._last_plan: Plan | None = None
        self._last_memories: list[Memory] = []
        # Counts the calls of `release`, which make the memory objects that others hold invalid.
        self.releases = 0

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        keep: bool = True,
        stepwise: bool = False,
        copied: Collection[str] = (),
        skip: int = 0,
    ) -> Timer:
        """Runs the plan on the caller's arrays, and waits.

        Args:
            keep: False allocates the buffers for this call alone.
            stepwise: Waits before and after the kernels, so that the wall clock times each phase.
            copied: The arrays that the kernels may not use in place.
            skip: How many of each output buffer's first rows are not downloaded.
        """
        call = QueueCall(self, plan, arrays, keep, skip)
        call.enqueue(program, copied, stepwise, flush=False)
        return call.wait()

    def submit(self, program: Program, plan: Plan, arrays: Arrays) -> "QueueCall":
        """Starts a call, and does not wait."""
        call = QueueCall(self, plan, arrays, keep=True, skip=0)
        call.enqueue(program, copied=(), stepwise=False, flush=True)
        return call

    def launch(self, program: Program, plan: Plan, memories: Iterable[Memory]) -> list[cl.Event]:
        buffers = {memory.buffer.name: memory.argument for memory in memories}
        return program.enqueue(self.queue, plan, self.images.added_to(plan, buffers))

    def launch_stepwise(
        self, program: Program, plan: Plan, memories: Iterable[Memory]
    ) -> tuple[float, float]:
        """Returns the wall time in ms of the wait for earlier commands, and of the kernels."""
        started = perf_counter()
        self.queue.finish()
        idle = perf_counter()
        self.launch(program, plan, memories)
        self.queue.finish()
        return (idle - started) * 1e3, (perf_counter() - idle) * 1e3

    def wait_and_kernel_ms(self, events: Sequence[cl.Event], span_ms: float) -> tuple[float, float]:
        """The same two times by the events of `launch`, of which the first was `span_ms` ago."""
        if not self._profiles or timer.fault(self.queue):
            return 0.0, span_ms
        # With several threads, NVIDIA's events can be incomplete after the queue has finished.
        cl.wait_for_events(events)
        kernel_ms = kernel_time(device_ms(events), span_ms, resident=False)
        return min(max(queued_ms(events[0]), 0), span_ms - kernel_ms), kernel_ms

    def memories(self, plan: Plan, keep: bool) -> Iterable[Memory]:
        """Allocates each one only when it is asked for, so that earlier uploads run meanwhile."""
        if keep and plan is self._last_plan:
            return self._last_memories
        return (self.memory(each, STRATEGIES[plan.memory(each)], keep) for each in plan.buffers)

    def memory(self, buffer: BufferPlan, strategy: type[Memory], keep: bool = True) -> Memory:
        """Without `keep`, the memory is new and belongs to the caller."""
        memory = self._kept.pop((buffer, strategy), None) if keep else None
        if memory is None:
            memory = strategy(self.queue, buffer)
            if buffer.zeroed:
                memory.upload(np.zeros(buffer.shape, buffer.dtype))
        if keep:
            self._kept[buffer, strategy] = memory
            self._last_plan = None
        return memory

    def remember(self, plan: Plan, memories: list[Memory]) -> None:
        if plan is not self._last_plan:
            self.trim(plan)
            self._last_plan, self._last_memories = plan, memories

    def spoil_outputs(self, plan: Plan) -> None:
        """Overwrites the results that earlier calls left in the plan's kept buffers."""
        for (buffer, strategy), memory in self._kept.items():
            if buffer.role == "out" and strategy is STRATEGIES[plan.memory_out] and memory.has_own:
                memory.prepare()
                with memory.writing() as lent:
                    lent.reshape(-1).view(np.uint8)[:] = 0xFF
        self.queue.finish()

    def trim(self, plan: Plan) -> None:
        """Frees the oldest buffers, beyond what `plans_kept` plans like this one need."""
        most = self._plans_kept * len(plan.buffers)
        if len(self._kept) > most:
            self.release(most)

    def release(self, keep: int = 0) -> None:
        self._last_plan, self._last_memories = None, []
        self.releases += 1
        self.queue.finish()
        while len(self._kept) > keep:
            self._kept.pop(next(iter(self._kept))).release()


class QueueCall:
    """One call of a `QueueRunner`, which is `Pending` after `enqueue`."""

    def __init__(
        self, runner: QueueRunner, plan: Plan, arrays: Arrays, keep: bool, skip: int
    ) -> None:
        self._runner, self._plan, self._arrays = runner, plan, arrays
        self._keep, self._skip = keep, skip
        self._memories: list[Memory] = []
        # The memories that give the kernels the caller's own array.
        self._adopted: list[Memory] = []
        # The memories whose arrays the driver moves while the host goes on.
        self._moved_alone: list[Memory] = []
        self._launches: list[cl.Event] = []
        self._stepwise_ms: tuple[float, float] | None = None
        # The host's time for the inputs and for the outputs, and the time from launch to finish.
        self._input_seconds = self._output_seconds = self._span_seconds = 0.0
        self._mark = perf_counter()

    def enqueue(
        self, program: Program, copied: Collection[str], stepwise: bool, flush: bool
    ) -> None:
        """Enqueues the uploads, the kernels, and the downloads that do not make the host wait."""
        runner, plan = self._runner, self._plan
        pitches: dict[str, int] = {}
        try:
            for memory in runner.memories(plan, self._keep):
                self._memories.append(memory)
                if memory.buffer.role != "scratch":
                    self._hand_over(memory, copied, pitches)
                self._charge(memory)
            if pitches:
                program = program.pitched(pitches)
            if stepwise:
                self._stepwise_ms = runner.launch_stepwise(program, plan, self._memories)
            else:
                self._launches = runner.launch(program, plan, self._memories)
            for memory in self._moved_alone:
                if memory.buffer.is_output:
                    memory.download(self._arrays[memory.buffer.name], self._skip)
            if flush:
                runner.queue.flush()
        except BaseException:
            self._end()
            raise

    def _hand_over(self, memory: Memory, copied: Collection[str], pitches: dict[str, int]) -> None:
        """Lets the kernels use the caller's array in place, or else uploads it."""
        buffer = memory.buffer
        array = self._arrays[buffer.name]
        may_adopt = memory.adopts and buffer.name not in copied
        if may_adopt and (
            memory.adopt(array, self._plan.alignment) or self._adopt_crop(memory, pitches)
        ):
            self._adopted.append(memory)
            return
        # A direct array has a base. This is the quickest test for the others.
        if array.base is not None and memory.moves_alone(array):
            self._moved_alone.append(memory)
        else:
            memory.prepare()
        if buffer.is_input:
            memory.upload(array)

    def _adopt_crop(self, memory: Memory, pitches: dict[str, int]) -> bool:
        """Lets kernels that take a pitch work on a crop in place. Adds its pitch to `pitches`."""
        name = memory.buffer.name
        array, row_bytes = self._arrays[name], self._plan.pitched_rows.get(name)
        rows = host.as_rows(array) if row_bytes else None
        if rows is None or rows.row_bytes not in (row_bytes, array.nbytes):
            return False
        if not memory.adopt(rows.span, array.itemsize):
            return False
        pitches[name] = rows.pitch_bytes // array.itemsize if rows.height > 1 else 0
        return True

    def release_inputs(self) -> None:
        """Waits until the caller may refill the inputs, or give them to another call."""
        if self._adopted:
            for last in self._launches[-1:]:
                last.wait()
            for memory in self._adopted:
                if not memory.buffer.is_output:
                    memory.disown()
        else:
            for memory in self._memories:
                if memory.sent:
                    memory.sent.wait()

    def wait(self) -> Timer:
        try:
            for memory in self._memories:
                if memory.buffer.is_output and memory not in self._moved_alone:
                    if memory in self._adopted:
                        memory.settle()
                    else:
                        memory.download(self._arrays[memory.buffer.name], self._skip)
        finally:
            self._end()
        if self._keep:
            self._runner.remember(self._plan, self._memories)
        return self._timing

    def _end(self) -> None:
        """Waits for the queue, and lets go of the caller's arrays."""
        self._runner.queue.finish()
        now = perf_counter()
        self._span_seconds, self._mark = now - self._mark, now
        for memory in self._memories:
            memory.disown()
            if not self._keep:
                memory.release()
            self._charge(memory)
        # The timer keeps this object alive, and must not keep the arrays too.
        del self._arrays

    def _charge(self, memory: Memory) -> None:
        """Counts the time since the last mark for the inputs or for the outputs."""
        now = perf_counter()
        if memory.buffer.is_input:
            self._input_seconds += now - self._mark
        else:
            self._output_seconds += now - self._mark
        self._mark = now

    def _timing(self) -> Timing:
        span_ms = self._span_seconds * 1e3
        times = self._stepwise_ms or self._runner.wait_and_kernel_ms(self._launches, span_ms)
        wait_ms, kernel_ms = times
        # The wait before the kernels is upload, because drivers delay transfers until the launch.
        upload_ms = self._input_seconds * 1e3 + wait_ms
        download_ms = self._output_seconds * 1e3 + span_ms - wait_ms - kernel_ms
        return Timing(upload_ms, kernel_ms, max(download_ms, 0.0))
