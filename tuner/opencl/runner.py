"""Runs a plan from host to host. The search times this code, and applications call it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from tuner.opencl.memory import STRATEGIES, Memory
from tuner.opencl.program import Program
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.trial import Timing

Visitor = Callable[[str, Array], object]


class Runner:
    """Keeps the buffers of the plans that it ran last, for the calls that follow."""

    def __init__(self, queue: cl.CommandQueue, plans_kept: int) -> None:
        self._queue, self._plans_kept = queue, plans_kept
        self._memory: dict[tuple[BufferPlan, str], Memory] = {}

    def call(self, program: Program, plan: Plan, arrays: Arrays, keep: bool = True) -> Timing:
        """From the caller's inputs to the caller's outputs, which must not overlap the inputs."""
        adopted: dict[str, Array] = {}

        def begin(buffer: BufferPlan, memory: Memory) -> None:
            array = arrays[buffer.name]
            # Two buffers over the same host memory are undefined.
            alone = not any(np.may_share_memory(array, other) for other in adopted.values())
            if alone and memory.adopt(array, plan.alignment):
                adopted[buffer.name] = array
                return
            memory.prepare()
            if buffer.is_input:
                memory.upload(array)

        def end(buffer: BufferPlan, memory: Memory) -> None:
            if buffer.name in adopted:
                memory.settle()
            else:
                memory.download(arrays[buffer.name])

        return self._run(program, plan, begin, end, keep)

    def stream(self, program: Program, plan: Plan, write: Visitor, read: Visitor) -> Timing:
        """Lends each input to `write`, and then each output to `read`."""

        def begin(buffer: BufferPlan, memory: Memory) -> None:
            memory.prepare()
            if buffer.is_input:
                with memory.writing() as lent:
                    write(buffer.name, lent)

        def end(buffer: BufferPlan, memory: Memory) -> None:
            with memory.reading() as lent:
                read(buffer.name, lent)

        return self._run(program, plan, begin, end, keep=True)

    def release(self, keep: int = 0) -> None:
        self._queue.finish()
        while len(self._memory) > keep:
            self._memory.pop(next(iter(self._memory))).release()

    def _run(
        self,
        program: Program,
        plan: Plan,
        begin: Callable[[BufferPlan, Memory], None],
        end: Callable[[BufferPlan, Memory], None],
        keep: bool,
    ) -> Timing:
        # Each cost goes to the side whose strategy causes it, whenever it falls.
        spent = {"upload": 0.0, "download": 0.0}

        @contextmanager
        def phase(upload: bool) -> Iterator[None]:
            started = time.perf_counter()
            yield
            spent["upload" if upload else "download"] += (time.perf_counter() - started) * 1e3

        used: dict[BufferPlan, Memory] = {}
        try:
            for buffer in plan.buffers:
                with phase(upload=buffer.is_input):
                    used[buffer] = self._get(buffer, plan.memory(buffer), keep)
                    if buffer.role != "scratch":
                        begin(buffer, used[buffer])
            # Drivers defer transfers until the launch, so the wait around it counts as upload.
            with phase(upload=True):
                kernel_ms = program.run(plan, {b.name: m.argument for b, m in used.items()})
            with phase(upload=False):
                for buffer, memory in used.items():
                    if buffer.is_output:
                        end(buffer, memory)
        finally:
            with phase(upload=False):
                self._queue.finish()
            for buffer, memory in used.items():
                with phase(upload=buffer.is_input):
                    memory.disown()
                    if not keep:
                        memory.release()
        if len(self._memory) > self._plans_kept * len(used):
            self.release(self._plans_kept * len(used))
        return Timing(spent["upload"] - kernel_ms, kernel_ms, spent["download"])

    def _get(self, buffer: BufferPlan, strategy: str, keep: bool) -> Memory:
        if not keep:
            return STRATEGIES[strategy](self._queue, buffer)
        key = (buffer, strategy)
        kept = self._memory.pop(key, None)
        self._memory[key] = kept or STRATEGIES[strategy](self._queue, buffer)
        return self._memory[key]
