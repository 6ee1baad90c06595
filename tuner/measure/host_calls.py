"""Calls a plan as an application would, for the objectives that include the host."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import MismatchError
from tuner.objective import Objective
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.opencl.strategies import STRATEGIES
from tuner.opencl.timer import wall_ms
from tuner.space.criterion import Criterion
from tuner.space.dtypes import has_floats, scale_floats
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.trial import Timing

_PLAIN_RUNS = 5


def as_numpy_aligns(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return host.page_aligned(shape, dtype, NUMPY_ALIGNMENT)


class HostCalls:
    """Times and checks whole calls, on arrays that `empty` allocates."""

    def __init__(
        self,
        runner: Runner,
        objective: Objective,
        buffers: Sequence[BufferPlan],
        inputs: Arrays,
        criterion: Criterion,
        heartbeat: Callable[[], None],
        empty: Callable[[tuple[int, ...], np.dtype[Any]], Array],
    ) -> None:
        self._heartbeat = heartbeat
        self._runner, self._objective = runner, objective
        self._inputs, self._criterion = inputs, criterion
        self._outputs = [b for b in buffers if b.is_output and criterion.covers(b.name)]
        self._arrays = {b.name: empty(b.shape, b.dtype) for b in buffers}
        self._keeps_buffers = objective != "first-call"
        self._halved = False

    def run(self, program: Program, plan: Plan, stepwise: bool = False) -> Timing:
        """Times one call. The inputs differ from the previous call's, so no cache can be reused."""
        self._write_inputs(halved=not self._halved)
        return self._call(program, plan, keep_outputs=False, stepwise=stepwise)

    def steady_ms(self, program: Program, plan: Plan) -> float:
        """Times one call. Where it can, it leaves the inputs, so that the device hardly rests."""
        if any(buffer.role == "inout" for buffer in plan.buffers):
            return self.run(program, plan).time_ms
        return self._call(program, plan, keep_outputs=False).time_ms

    def verify(self, program: Program, plan: Plan) -> Timing:
        """Checks one call. A call on other data goes first, so a stale buffer cannot be right."""
        can_vary = any(map(has_floats, self._inputs.values()))
        if can_vary:
            self._write_inputs(halved=True)
            self._call(program, plan, keep_outputs=False)
        else:
            # Integers may be indices. So the other data is transferred, but no kernel runs on it.
            for name, original in self._inputs.items():
                host.in_parts(np.invert, _bytes_of(original), _bytes_of(self._arrays[name]))
            self._runner.call(program, _without_launches(plan), self._arrays, self._keeps_buffers)
        if plan.overlap or not can_vary:
            # Here, a value that the plan never writes could still be right from an earlier plan.
            self._runner.spoil_outputs(plan)
        outputs = {buffer.name: self._arrays[buffer.name] for buffer in self._outputs}
        for buffer in self._outputs:
            if buffer.role == "out":
                self._criterion.poison(buffer.name, outputs[buffer.name])
        self._write_inputs(halved=False)
        timing = self._call(program, plan, keep_outputs=True)
        if error := self._criterion.error(outputs):
            raise MismatchError("wrong", f"From host to host: {error}")
        return timing

    def _write_inputs(self, halved: bool) -> None:
        self._halved = halved
        for name, original in self._inputs.items():
            if halved and original.dtype.kind in "fc":
                host.in_parts(
                    lambda x, out: np.multiply(x, 0.5, out=out), original, self._arrays[name]
                )
            else:
                host.copy(self._arrays[name], original)
                if halved:
                    scale_floats(self._arrays[name], 0.5)

    def _call(
        self, program: Program, plan: Plan, keep_outputs: bool, stepwise: bool = False
    ) -> Timing:
        self._heartbeat()
        if self._objective == "stream":
            return self._frame(program, plan, keep_outputs, stepwise)
        timer = self._runner.call(program, plan, self._arrays, self._keeps_buffers, stepwise)
        return timer()

    def _frame(self, program: Program, plan: Plan, keep_outputs: bool, stepwise: bool) -> Timing:
        """Times a stream's frame, in which the host writes and reads every byte.

        That work counts against a strategy only where it takes longer than in ordinary memory.
        """
        plain_write_ms, plain_read_ms = self._plain_work_ms
        write_ms: dict[str, float] = {}
        read_ms: dict[str, float] = {}

        def write(name: str, lent: Array) -> None:
            write_ms[name] = wall_ms(host.copy, lent, self._arrays[name])

        def read(name: str, lent: Array) -> None:
            if keep_outputs:
                read_ms[name] = wall_ms(host.copy, self._arrays[name], lent)
            else:
                read_ms[name] = wall_ms(_read_all, lent)

        timing = self._runner.stream(program, plan, write, read, stepwise)
        upload_ms = timing.upload_ms - _not_counted_ms(plan, write_ms, plain_write_ms)
        download_ms = timing.download_ms - _not_counted_ms(plan, read_ms, plain_read_ms)
        return Timing(max(upload_ms, 0.0), timing.kernel_ms, max(download_ms, 0.0))

    @cached_property
    def _plain_work_ms(self) -> tuple[dict[str, float], dict[str, float]]:
        """How long the host takes to write each buffer in ordinary memory, and to read it."""
        write_ms, read_ms, runs = {}, {}, range(_PLAIN_RUNS)
        for name, array in self._arrays.items():
            plain = host.page_aligned(array.shape, array.dtype)
            write_ms[name] = statistics.median(wall_ms(host.copy, plain, array) for _ in runs)
            read_ms[name] = statistics.median(wall_ms(_read_all, plain) for _ in runs)
        return write_ms, read_ms


def _not_counted_ms(plan: Plan, work_ms: dict[str, float], plain_ms: dict[str, float]) -> float:
    """The part of the host's work that ordinary memory would cost too."""
    total = 0.0
    for buffer in plan.buffers:
        if (ms := work_ms.get(buffer.name)) is not None:
            is_plain = plan.overlap or STRATEGIES[plan.memory(buffer)].lends_plain
            total += ms if is_plain else min(ms, plain_ms[buffer.name])
    return total


def _read_all(array: Array) -> None:
    host.in_parts(np.max, _bytes_of(array))


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _without_launches(plan: Plan) -> Plan:
    if overlap := plan.overlap:
        chunks = tuple(replace(c, plan=_without_launches(c.plan)) for c in overlap.chunks)
        overlap = replace(overlap, chunks=chunks)
    return replace(plan, launches=(), overlap=overlap)
