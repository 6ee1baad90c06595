"""The worker process: compiles, verifies and times plans on one device."""

import pickle
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import CltuneError, MachineError, MismatchError
from tuner.hardware.device import Device
from tuner.measure.data import Dataset
from tuner.measure.setup import PLANS_KEPT, SLOW_FACTOR, too_slow_to_repeat
from tuner.opencl import timer
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program, build
from tuner.opencl.resident import ResidentData, check_kernels
from tuner.opencl.runner import Runner
from tuner.space.bounds import Bounds
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.system.processes import connect_to_parent
from tuner.trial import Objective, Timing

_TRIVIAL_KERNEL = "__kernel void one(__global int *x) { *x = 1; }"
# One more run of this length is nothing beside compiling.
_CHEAP_MS = 1


class Worker:
    """Each public method is a request. `heartbeat` tells the parent that a run has ended in time."""

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._programs: dict[str, Program] = {}
        # The programs that were right on outputs that held the answer already.
        self._repeated: set[str] = set()
        self._resident: ResidentData | None = None
        self._host_calls: HostCalls | None = None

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
        self._resident = self._host_calls = None
        inputs = {name: shared.open() for name, shared in dataset.inputs.items()}
        bounds = dataset.open_bounds()
        self._free = {name: inputs[name] for name in dataset.free}
        self._resident = ResidentData(self._queue, self._checks, dataset.buffers, inputs, bounds)
        self._objective = objective
        if objective != "kernel":
            self._host_calls = HostCalls(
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
        return (
            self._host_calls.verify(self._programs[plan.program_key], plan)
            if self._host_calls
            else None
        )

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
        if self._host_calls:
            return self._host_calls.run(program, plan)
        return Timing(0.0, self._resident.run(program, plan), 0.0)

    def _run_by_wall_clock(self, program: Program, plan: Plan) -> Timing:
        assert self._resident
        if not self._host_calls:
            return Timing(0.0, self._resident.burst_ms(program, plan), 0.0)
        steps = self._host_calls.run(program, plan, stepwise=True)
        if steps.kernel_ms >= timer.BURST_MS and plan.overlap is None:
            return steps
        # Here the waits between the steps would show, so they only say how the phases divide.
        kernel_ms = min(steps.kernel_ms, self._resident.burst_ms(program, plan))
        whole = self._host_calls.run(program, plan)
        return replace(steps, kernel_ms=kernel_ms).scaled_to(whole.time_ms)

    def time(self, plan: Plan, best_ms: float) -> tuple[list[Timing], bool]:
        """The samples, and whether the plan was cut short as hopeless."""
        assert self._resident
        if self._by_wall_clock and too_slow_to_repeat(self._verified_ms, best_ms):
            self._verified_ms = self._resident.burst_ms(self._programs[plan.program_key], plan)
        if too_slow_to_repeat(self._verified_ms, best_ms):
            return [Timing(0.0, self._verified_ms, 0.0)], True
        checked = self.verify_transfers(plan)
        # Under `stream`, keeping the outputs is other work than reading them.
        counts = self._objective != "stream" and not self._by_wall_clock
        samples = [checked if checked and counts else self.run(plan)]
        while not _enough(times := [sample.time_ms for sample in samples], best_ms):
            samples.append(self.run(plan))
        if not self._host_calls:
            # A race, or state kept between runs, may show only on a later run.
            self._resident.check()
        # The run-off does this and more for any config that gets there.
        if plan.program_key not in self._repeated and self._verified_ms < _CHEAP_MS:
            self._resident.verify_repeat(self._programs[plan.program_key], plan)
            self._repeated.add(plan.program_key)
        return samples, min(times) > SLOW_FACTOR * best_ms


def _enough(times: list[float], best_ms: float) -> bool:
    if min(times) > SLOW_FACTOR * best_ms:
        # One more run rules out a hiccup, where that is cheap.
        return len(times) >= 2 or min(times) > max(50, 10 * best_ms)
    if statistics.median(times) < 1.2 * best_ms:
        return len(times) >= 15 or (len(times) >= 5 and sum(times) > 60) or sum(times) > 2000
    return len(times) >= 5 or (len(times) >= 3 and sum(times) > 30) or sum(times) > 1000


class HostCalls:
    def __init__(
        self,
        runner: Runner,
        objective: Objective,
        buffers: Sequence[BufferPlan],
        inputs: Arrays,
        bounds: Mapping[str, Bounds],
        heartbeat: Callable[[], None],
    ) -> None:
        self._heartbeat = heartbeat
        self._runner, self._objective = runner, objective
        self._inputs, self._bounds = inputs, bounds
        self._in_place = {buffer.name for buffer in buffers if buffer.role == "inout"}
        # Aligned as NumPy aligns a large array, and no better.
        self._arrays = {
            b.name: host.page_aligned(b.shape, b.dtype, NUMPY_ALIGNMENT) for b in buffers
        }
        self._halved, self._keeps = False, objective != "first-call"

    def run(self, program: Program, plan: Plan, stepwise: bool = False) -> Timing:
        """One call, on other contents than the call before."""
        self._write_inputs(halved=not self._halved)
        return self._call(program, plan, keep_outputs=False, stepwise=stepwise)

    def verify(self, program: Program, plan: Plan) -> Timing:
        """A call on other data comes first, so that a stale buffer cannot hold the right answer."""
        has_floats = any(array.dtype.kind in "fc" for array in self._inputs.values())
        if has_floats:
            self._write_inputs(halved=True)
            self._call(program, plan, keep_outputs=False)
        else:
            # Integers may be indices, so the other data makes its way and no kernel runs on it.
            for name, original in self._inputs.items():
                parts = (
                    array.reshape(-1).view(np.uint8) for array in (original, self._arrays[name])
                )
                host.in_parts(np.invert, *parts)
            self._runner.call(program, _without_launches(plan), self._arrays, self._keeps)
        if plan.overlap or not has_floats:
            # Here a value that the plan never writes may still be right from an earlier plan.
            self._runner.spoil_outputs(plan)
        for name, bounds in self._bounds.items():
            if name not in self._in_place:
                bounds.poison(self._arrays[name])
        self._write_inputs(halved=False)
        timing = self._call(program, plan, keep_outputs=True)
        for name, bounds in self._bounds.items():
            if mismatch := bounds.describe_mismatch(name, self._arrays[name]):
                raise MismatchError("wrong", f"From host to host: {mismatch}")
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

    def _call(
        self, program: Program, plan: Plan, keep_outputs: bool, stepwise: bool = False
    ) -> Timing:
        self._heartbeat()
        if self._objective != "stream":
            return self._runner.call(program, plan, self._arrays, self._keeps, stepwise)()

        def write(name: str, lent: Array) -> None:
            host.copy(lent, self._arrays[name])

        def read(name: str, lent: Array) -> None:
            if keep_outputs:
                host.copy(self._arrays[name], lent)
            else:
                host.in_parts(np.max, lent.reshape(-1).view(np.uint8))

        return self._runner.stream(program, plan, write, read, stepwise)


def _without_launches(plan: Plan) -> Plan:
    if overlap := plan.overlap:
        chunks = tuple(replace(c, plan=_without_launches(c.plan)) for c in overlap.chunks)
        overlap = replace(overlap, chunks=chunks)
    return replace(plan, launches=(), overlap=overlap)


_HEARTBEAT_SECONDS = 0.05


def main() -> None:
    channel = connect_to_parent()
    last_word = time.monotonic()

    def say(kind: str, value: Any = None) -> None:
        nonlocal last_word
        channel.send((kind, value))
        last_word = time.monotonic()

    def heartbeat() -> None:
        if time.monotonic() - last_word > _HEARTBEAT_SECONDS:
            say("heartbeat")

    # Loading a driver can crash, so that comes second.
    from tuner.opencl.program import failing_as

    worker = Worker(heartbeat)
    while True:
        request = channel.recv_bytes()
        last_word = time.monotonic()
        try:
            with failing_as("crash"):
                method, arguments = pickle.loads(request)
                say("value", getattr(worker, method)(*arguments))
        except CltuneError as error:
            say("error", error)
        except Exception as error:
            say("error", _no_verdict(error))


def _no_verdict(error: Exception) -> MachineError:
    """No kernel raises a Python exception."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    message = f"A worker raised {type(error).__name__}: {error} (in {place})."
    return MachineError("crash", message, tainted=True)


if __name__ == "__main__":
    # The channel ends with the parent.
    with suppress(EOFError):
        main()
