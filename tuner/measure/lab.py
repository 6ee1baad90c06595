"""What a worker process does: compile, verify and time plans on one device."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tuner.hardware.device import Device
from tuner.measure.caller import Caller
from tuner.measure.dataset import Dataset
from tuner.measure.limits import HOPELESS, PLANS_KEPT, tedious
from tuner.opencl import timer
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program, build
from tuner.opencl.resident import ResidentData, check_kernels
from tuner.opencl.runner import Runner
from tuner.space.plan import Arrays, BufferPlan, Plan
from tuner.trial import Objective, Timing

_TRIVIAL_KERNEL = "__kernel void one(__global int *x) { *x = 1; }"
# One more run of this length is nothing beside compiling.
_CHEAP_MS = 1


class Lab:
    """Each public method is a request. `heartbeat` tells the parent that a run has ended in time."""

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._programs: dict[str, Program] = {}
        # The programs that were right on outputs that held the answer already.
        self._repeated: set[str] = set()
        self._resident: ResidentData | None = None
        self._caller: Caller | None = None

    def open(self, device: Device) -> None:
        self._queue = open_queue(device)
        self._runner = Runner(self._queue, PLANS_KEPT)

    def build_trivial_kernel(self) -> None:
        build(self._queue.context, _TRIVIAL_KERNEL)

    def check_timer(self) -> str:
        return timer.fault(self._queue)

    def experiment(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs one of cltune's own functions with this worker's queue."""
        return function(self._queue, self._heartbeat, *arguments)

    def build_checks(self, buffers: Sequence[BufferPlan]) -> None:
        self._checks = check_kernels(self._queue.context, buffers)

    def load(self, dataset: Dataset, objective: Objective, timer_fault: str) -> None:
        timer.assume(self._queue, timer_fault)
        self._by_wall_clock = bool(timer_fault)
        # The old data goes first, or both would have to fit.
        self._resident = self._caller = None
        inputs = {name: shared.open() for name, shared in dataset.inputs.items()}
        bounds = dataset.open_bounds()
        self._free = {name: inputs[name] for name in dataset.free}
        self._resident = ResidentData(self._queue, self._checks, dataset.buffers, inputs, bounds)
        self._objective = objective
        if objective != "kernel":
            self._caller = Caller(
                self._runner, objective, dataset.buffers, inputs, bounds, self._heartbeat
            )

    def compile(self, plan: Plan) -> None:
        if plan.program_key not in self._programs:
            self._programs[plan.program_key] = Program(self._queue, plan)
        self._programs[plan.program_key].check(plan)

    def capture(self, plan: Plan) -> Arrays:
        assert self._resident
        return self._resident.capture(self._programs[plan.program_key], plan, self._heartbeat)

    def verify(self, plan: Plan) -> float:
        """Between guard bands, before the plan gets near any other memory.

        Gives the seconds that the driver took before the launch, where PoCL compiles again.
        """
        assert self._resident
        program = self._programs[plan.program_key]
        self._resident.verify(program, plan)
        # The wall time of a first launch can include compiling.
        self._verified_ms = program.wall_ms if self._by_wall_clock else program.event_ms
        return max(program.wall_ms - self._verified_ms, 0) / 1e3

    def verify_transfers(self, plan: Plan) -> Timing | None:
        return self._caller.verify(self._programs[plan.program_key], plan) if self._caller else None

    def verify_reuse(self, plan: Plan) -> None:
        """What earlier calls left in the buffers must not matter."""
        assert self._resident
        program = self._programs[plan.program_key]
        self._resident.verify_reuse(program, plan, self._free, self._heartbeat)

    def run(self, plan: Plan, warm_up: bool = False) -> Timing:
        assert self._resident
        program = self._programs[plan.program_key]
        if warm_up:
            self.run(plan)
        self._heartbeat()
        if self._by_wall_clock:
            return self._run_by_wall_clock(program, plan)
        if self._caller:
            return self._caller.run(program, plan)
        return Timing(0.0, self._resident.run(program, plan), 0.0)

    def _run_by_wall_clock(self, program: Program, plan: Plan) -> Timing:
        assert self._resident
        if not self._caller:
            return Timing(0.0, self._resident.burst_ms(program, plan), 0.0)
        steps = self._caller.run(program, plan, stepwise=True)
        if steps.kernel_ms >= timer.BURST_MS and plan.overlap is None:
            return steps
        # Here the waits between the steps would show, so they only say how the phases divide.
        kernel_ms = min(steps.kernel_ms, self._resident.burst_ms(program, plan))
        whole = self._caller.run(program, plan)
        return replace(steps, kernel_ms=kernel_ms).scaled_to(whole.time_ms)

    def time(self, plan: Plan, best_ms: float) -> tuple[list[Timing], bool]:
        """The samples, and whether the plan was cut short as hopeless."""
        assert self._resident
        if self._by_wall_clock and tedious(self._verified_ms, best_ms):
            self._verified_ms = self._resident.burst_ms(self._programs[plan.program_key], plan)
        if tedious(self._verified_ms, best_ms):
            return [Timing(0.0, self._verified_ms, 0.0)], True
        checked = self.verify_transfers(plan)
        # Under `stream`, keeping the outputs is other work than reading them.
        counts = self._objective != "stream" and not self._by_wall_clock
        samples = [checked if checked and counts else self.run(plan)]
        while not _enough(times := [sample.time_ms for sample in samples], best_ms):
            samples.append(self.run(plan))
        if not self._caller:
            # A race, or state kept between runs, may show only on a later run.
            self._resident.check()
        # The run-off does this and more for any config that gets there.
        if plan.program_key not in self._repeated and self._verified_ms < _CHEAP_MS:
            self._resident.verify_repeat(self._programs[plan.program_key], plan)
            self._repeated.add(plan.program_key)
        return samples, min(times) > HOPELESS * best_ms


def _enough(times: list[float], best_ms: float) -> bool:
    if min(times) > HOPELESS * best_ms:
        # One more run rules out a hiccup, where that is cheap.
        return len(times) >= 2 or min(times) > max(50, 10 * best_ms)
    if statistics.median(times) < 1.2 * best_ms:
        return len(times) >= 15 or (len(times) >= 5 and sum(times) > 60) or sum(times) > 2000
    return len(times) >= 5 or (len(times) >= 3 and sum(times) > 30) or sum(times) > 1000
