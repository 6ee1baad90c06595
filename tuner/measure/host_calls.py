"""Calls a plan as an application would, for the objectives that include the host."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import MismatchError
from tuner.objective import Objective
from tuner.opencl.memory import STRATEGIES
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.criterion import Criterion
from tuner.space.fields import has_floats, scale_floats
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.trial import Timing

_PLAIN_RUNS = 5


def as_numpy_aligns(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return host.page_aligned(shape, dtype, NUMPY_ALIGNMENT)


class HostCalls:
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
        self._halved, self._keeps = False, objective != "first-call"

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
                parts = (
                    array.reshape(-1).view(np.uint8) for array in (original, self._arrays[name])
                )
                host.in_parts(np.invert, *parts)
            self._runner.call(program, _without_launches(plan), self._arrays, self._keeps)
        if plan.overlap or not can_vary:
            # Here, a value that the plan never writes could still be right from an earlier plan.
            self._runner.spoil_outputs(plan)
        outputs = {buffer.name: self._arrays[buffer.name] for buffer in self._outputs}
        for name in (buffer.name for buffer in self._outputs if buffer.role == "out"):
            self._criterion.poison(name, outputs[name])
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
        if self._objective != "stream":
            return self._runner.call(program, plan, self._arrays, self._keeps, stepwise)()
        # The host's time that does not count, while it reads and while it writes.
        own_ms, plain_ms = [0.0, 0.0], self._plain_work_ms
        strategies = {buffer.name: plan.memory(buffer) for buffer in plan.buffers}

        def visit(writes: bool, name: str, lent: Array) -> None:
            ms = self._work_ms(name, lent, writes, keep_outputs)
            is_plain = plan.overlap or STRATEGIES[strategies[name]].lends_plain
            own_ms[writes] += ms if is_plain else min(ms, plain_ms[name, writes])

        write, read = partial(visit, True), partial(visit, False)
        timing = self._runner.stream(program, plan, write, read, stepwise)
        upload_ms, download_ms = timing.upload_ms - own_ms[True], timing.download_ms - own_ms[False]
        return Timing(max(upload_ms, 0.0), timing.kernel_ms, max(download_ms, 0.0))

    def _work_ms(self, name: str, lent: Array, writes: bool, keeps: bool = False) -> float:
        """Writes or reads every byte, as the host of a stream does."""
        started = perf_counter()
        if writes:
            host.copy(lent, self._arrays[name])
        elif keeps:
            host.copy(self._arrays[name], lent)
        else:
            host.in_parts(np.max, lent.reshape(-1).view(np.uint8))
        return (perf_counter() - started) * 1e3

    @cached_property
    def _plain_work_ms(self) -> dict[tuple[str, bool], float]:
        """Only what a driver's memory costs the host beyond this counts against a strategy."""
        times = {}
        for name, array in self._arrays.items():
            plain = host.page_aligned(array.shape, array.dtype)
            for writes in (True, False):
                runs = [self._work_ms(name, plain, writes) for _ in range(_PLAIN_RUNS)]
                times[name, writes] = statistics.median(runs)
        return times


def _without_launches(plan: Plan) -> Plan:
    if overlap := plan.overlap:
        chunks = tuple(replace(c, plan=_without_launches(c.plan)) for c in overlap.chunks)
        overlap = replace(overlap, chunks=chunks)
    return replace(plan, launches=(), overlap=overlap)
