"""The worker process, and the requests that it answers.

A worker compiles, verifies and times plans on one device. It runs in a process of its own because
a kernel or a driver can crash or hang. client.py is the parent's side.
"""

import gc
import pickle
import statistics
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from tuner.errors import CltuneError, MachineError, MismatchError, VariantError
from tuner.expr.formula import Scalars
from tuner.hardware.device import Device
from tuner.measure.data import Dataset
from tuner.measure.host_calls import HostCalls, as_numpy_aligns
from tuner.measure.setup import PLANS_KEPT, SLOW_FACTOR, too_slow_to_repeat
from tuner.objective import Objective, is_resident
from tuner.opencl import pilot, timer
from tuner.opencl.commands import Commands
from tuner.opencl.direct import pool_of
from tuner.opencl.discovery import load_drivers, open_queue
from tuner.opencl.program import Program, build, failing_as, run_once
from tuner.opencl.resident import ResidentData
from tuner.opencl.runner import Runner
from tuner.opencl.transfers import Transfers
from tuner.space.criterion import Verifier
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.swap import COPY_KERNELS
from tuner.trial import Timing

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.05
# One more run of a kernel this short costs nothing compared with compiling it.
_CHEAP_MS = 1
# Runs agree if their range, relative to the shortest, is under this times their number.
_SPREAD_FOR_EACH_RUN = 0.005
# A timing may come from several runs, so the launches of one can add up to a little more.
_MOST_OVER_THE_TIMING = 1.25

# The rows above and below a crop, and the byte that fills all that is around it.
_MARGIN, _FILL = 4, 0x7B


class Worker:
    """What the process keeps between requests. `Open`, `BuildChecks` and `Load` fill it in."""

    queue: Any = None
    is_discrete: bool
    runner: Runner
    check_kernels: dict[str, Any]
    dataset: Dataset
    resident: ResidentData
    # Gives the calls on direct arrays, or on ordinary ones. None under the objective `kernel`.
    host_calls: Callable[[bool], HostCalls] | None
    objective: Objective
    by_wall_clock: bool
    scalable_inputs: Arrays
    # The time of the run that `Verify` last made.
    verified_ms: float
    # The runs of the latest timing, if their plan has several kernels and the timer is good.
    runs: list[Commands]

    def __init__(self, heartbeat: Callable[[], None], verifier: Verifier) -> None:
        # Has the parent call the user's `verify`, because a worker runs none of their Python.
        self.verifier = verifier
        # Called after each run, so that the parent's deadline counts one run and not a request.
        self.heartbeat = heartbeat
        self.programs: dict[str, Program] = {}
        # The kernels of `RunKernel`, by their source.
        self.kernels: dict[str, Any] = {}
        # The programs that were also right when their outputs already held the answer.
        self.repeated: set[str] = set()
        # The name and size of each struct that the compiler lays out as the dtype does.
        self.structs: set[tuple[str, int]] = set()
        self.scalars: Scalars = {}
        self.runs = []


class WorkerRequest(ABC, Generic[T]):
    """The parent pickles a request and sends it. The worker sends back what `run` returns."""

    # The name under which a search's summary counts the request's time.
    activity: ClassVar[str] = "starting"

    @abstractmethod
    def run(self, worker: Worker) -> T: ...


class LoadDrivers(WorkerRequest[None]):
    def run(self, worker: Worker) -> None:
        load_drivers()


@dataclass
class Open(WorkerRequest[None]):
    """A worker keeps its first device, with the programs that it has built."""

    device: Device

    def run(self, worker: Worker) -> None:
        worker.queue = worker.queue or open_queue(self.device)
        worker.is_discrete = not self.device.shares_host
        worker.runner = Runner(worker.queue, PLANS_KEPT)


class Release(WorkerRequest[None]):
    """Frees what belongs to one search."""

    def run(self, worker: Worker) -> None:
        vars(worker).update(resident=None, host_calls=None, runner=None, scalable_inputs={})
        worker.repeated, worker.structs, worker.runs = set(), set(), []
        gc.collect()


class BuildTrivialKernel(WorkerRequest[None]):
    def run(self, worker: Worker) -> None:
        build(worker.queue.context, "__kernel void one(__global int *x) { *x = 1; }")


@dataclass
class RunKernel(WorkerRequest[Array]):
    """Runs a source's one kernel on the arrays, and returns the last of them."""

    source: str
    arrays: Sequence[Array]
    items: int

    def run(self, worker: Worker) -> Array:
        if self.source not in worker.kernels:
            (worker.kernels[self.source],) = build(worker.queue.context, self.source).values()
        return run_once(worker.queue, worker.kernels[self.source], self.arrays, self.items)


@dataclass
class RunPlan(WorkerRequest[Arrays]):
    """Runs a plan once on the inputs among the arrays, and returns its outputs."""

    plan: Plan
    arrays: Arrays

    def run(self, worker: Worker) -> Arrays:
        outputs = {b.name: np.zeros(b.shape, b.dtype) for b in self.plan.buffers if b.role == "out"}
        program = Program(worker.queue, self.plan)
        with failing_as("launch_error"):
            program.check(self.plan)
            Runner(worker.queue, 1).call(program, self.plan, {**self.arrays, **outputs}, keep=False)
        return outputs


class CheckTimer(WorkerRequest[str]):
    def run(self, worker: Worker) -> str:
        return timer.check(worker.queue)


@dataclass
class BuildChecks(WorkerRequest[None]):
    source: str

    def run(self, worker: Worker) -> None:
        worker.check_kernels = build(worker.queue.context, self.source)


@dataclass
class Load(WorkerRequest[None]):
    """Puts the test data and its bounds on the device."""

    dataset: Dataset
    objective: Objective
    timer_fault: str
    # The dataset comes without its verifier.
    has_verifier: bool

    def run(self, worker: Worker) -> None:
        timer.assume(worker.queue, self.timer_fault)
        worker.by_wall_clock, worker.objective = bool(self.timer_fault), self.objective
        # Free the old data first, or the device would need room for both sets.
        vars(worker).update(resident=None, host_calls=None)
        dataset = replace(self.dataset, verifier=worker.verifier if self.has_verifier else None)
        inputs, worker.dataset, worker.scalars = dataset.open_inputs(), dataset, dataset.scalars
        queue, buffers, criterion = worker.queue, dataset.buffers, dataset.criterion()
        worker.scalable_inputs = {name: inputs[name] for name in self.dataset.scalable}
        worker.resident = ResidentData(queue, worker.check_kernels, buffers, inputs, criterion)

        @cache
        def host_calls(direct: bool) -> HostCalls:
            empty = pool_of(queue, worker.is_discrete).empty if direct else as_numpy_aligns
            return HostCalls(
                worker.runner, self.objective, buffers, inputs, criterion, worker.heartbeat, empty
            )

        if not is_resident(self.objective):
            worker.host_calls = host_calls
            # A lack of memory must show here, where no config is blamed for it.
            host_calls(False)


@dataclass
class PlanRequest(WorkerRequest[T]):
    plan: Plan
    # Whether calls from host to host get direct arrays.
    direct: bool = field(default=False, kw_only=True)
    activity = "verifying"

    def program(self, worker: Worker) -> Program:
        return worker.programs[self.plan.program_key].given(worker.scalars)

    def logged_program(self, worker: Worker) -> Program:
        """The program for a new timing, whose runs `with_launch_times` then reads."""
        worker.runs = []
        kernels = {launch.kernel for launch in self.plan.launches}.difference(COPY_KERNELS)
        if worker.by_wall_clock or len(kernels) < 2:
            return self.program(worker)
        return self.program(worker).logged(worker.runs)

    def with_launch_times(self, worker: Worker, timing: Timing) -> Timing:
        """Adds each kernel's time in the median run, unless that contradicts the timing."""
        runs = [times for run in worker.runs if (times := run.ms_by_kernel())]
        worker.runs = []
        runs.sort(key=lambda times: sum(times.values()))
        if not runs:
            return timing
        middle = runs[(len(runs) - 1) // 2]
        if sum(middle.values()) > _MOST_OVER_THE_TIMING * timing.kernel_ms:
            return timing
        return replace(timing, _launch_ms=middle)

    def calls(self, worker: Worker) -> HostCalls | None:
        return worker.host_calls(self.direct) if worker.host_calls else None

    def with_kernel_alone(self, worker: Worker, call: Timing) -> Timing:
        """Times the kernel in one piece on resident data, where a call's events would mislead.

        Chunks' kernels run side by side, and a GPU starts a kernel slowly after a transfer.
        """
        is_hidden = worker.is_discrete and 2 * call.kernel_ms < call.time_ms
        if not (self.plan.overlap or is_hidden):
            return call
        sample = partial(worker.resident.sample_ms, self.logged_program(worker), self.plan)
        kernel_ms = sample()
        if kernel_ms < _CHEAP_MS:
            # The first run after a call is up to a fifth slower.
            kernel_ms = statistics.median(sample() for _ in range(3))
        return replace(call, kernel_ms=kernel_ms).scaled_to(call.time_ms)


class Compile(PlanRequest[None]):
    activity = "compiling"

    def run(self, worker: Worker) -> None:
        if self.plan.program_key not in worker.programs:
            worker.programs[self.plan.program_key] = Program(worker.queue, self.plan)
        program = self.program(worker)
        program.check(self.plan)
        program.check_structs(self.plan, worker.structs)


class Ping(WorkerRequest[None]):
    """Raises if the context is lost."""

    activity = "verifying"

    def run(self, worker: Worker) -> None:
        worker.resident.ping()


@dataclass
class Pilot(PlanRequest[None]):
    """Raises if the plan would run until the system resets the GPU."""

    # What earlier resets have shown of the limit.
    limit_seconds: float

    def run(self, worker: Worker) -> None:
        limit = min(self.limit_seconds, pilot.limit_seconds(worker.queue.device))
        worker.resident.require_in_time(self.program(worker), self.plan, limit)


class Capture(PlanRequest[Arrays]):
    """Returns the plan's outputs, for use as the reference."""

    def run(self, worker: Worker) -> Arrays:
        return worker.resident.capture(self.program(worker), self.plan, worker.heartbeat)


class Verify(PlanRequest[float]):
    """Runs the plan between guard bands, before it can reach any other memory.

    Returns the seconds that the driver took before the launch. PoCL compiles again at that point.
    """

    def run(self, worker: Worker) -> float:
        program = self.logged_program(worker)
        worker.resident.verify(program, self.plan, worker.heartbeat)
        worker.verified_ms = program.wall_ms if worker.by_wall_clock else program.event_ms
        return max(program.wall_ms - worker.verified_ms, 0) / 1e3


class VerifyTransfers(PlanRequest[Timing | None]):
    """Checks a whole call from host to host, and returns its time."""

    def run(self, worker: Worker) -> Timing | None:
        calls = self.calls(worker)
        return calls.verify(self.logged_program(worker), self.plan) if calls else None


class VerifyCrops(PlanRequest[None]):
    """Checks a call on crops of larger arrays, which the kernels get with their pitches."""

    def run(self, worker: Worker) -> None:
        plan, dataset = self.plan, worker.dataset
        inputs, criterion = dataset.open_inputs(), dataset.criterion()
        arrays, frames = {}, {}
        for number, buffer in enumerate(dataset.buffers):
            values = np.empty(buffer.shape, buffer.dtype)
            if buffer.is_input:
                values[...] = inputs[buffer.name]
            else:
                criterion.poison(buffer.name, values)
            arrays[buffer.name] = values
            if row_bytes := plan.pitched_rows.get(buffer.name):
                # Each buffer has another pitch, because a kernel may mix them up.
                frame, rows = _framed(buffer, row_bytes, gap=3 + 2 * number)
                frames[buffer.name] = frame, rows
                crop = rows.view(buffer.dtype).reshape(buffer.shape)
                crop[...] = values
                arrays[buffer.name] = crop
        in_place = replace(plan, memory_in="use_host", memory_out="use_host", overlap=None)
        worker.runner.call(self.program(worker), in_place, arrays, keep=False)

        compared = (b.name for b in dataset.buffers if b.is_output and criterion.covers(b.name))
        if error := criterion.error({name: arrays[name].copy() for name in compared}):
            raise MismatchError("wrong", error)
        for name, (frame, rows) in frames.items():
            rows[...] = _FILL
            if (frame != _FILL).any():
                raise VariantError("wrong", f"The kernel wrote beside the rows of {name}.")


def _framed(buffer: BufferPlan, row_bytes: int, gap: int) -> tuple[Array, Array]:
    """The bytes of a larger array, and those of the buffer's rows in it, from element 1 on."""
    item = buffer.dtype.itemsize
    shape = buffer.nbytes // row_bytes + 2 * _MARGIN, row_bytes + gap * item
    frame = np.full(shape, _FILL, np.uint8)
    return frame, frame[_MARGIN:-_MARGIN, item : item + row_bytes]


class VerifyReuse(PlanRequest[None]):
    """Checks that the result does not depend on what earlier calls left in the buffers."""

    def run(self, worker: Worker) -> None:
        program, inputs = self.program(worker), worker.scalable_inputs
        worker.resident.verify_reuse(program, self.plan, inputs, worker.heartbeat)


@dataclass
class Sample(PlanRequest[Timing]):
    """Times one run."""

    warm_up: bool = False
    activity = "timing"

    def run(self, worker: Worker) -> Timing:
        if self.warm_up:
            self._timed(worker)
        return self.with_launch_times(worker, self._timed(worker))

    def _timed(self, worker: Worker) -> Timing:
        plan, program, calls = self.plan, self.logged_program(worker), self.calls(worker)
        worker.heartbeat()
        if calls is None:
            run = worker.resident.burst_ms if worker.by_wall_clock else worker.resident.sample_ms
            return Timing(0.0, run(program, plan), 0.0)
        if not worker.by_wall_clock:
            return self.with_kernel_alone(worker, calls.run(program, plan))
        steps = calls.run(program, plan, stepwise=True)
        if steps.kernel_ms >= timer.BURST_MS and plan.overlap is None:
            return steps
        # Waiting after each step slows a short call. So the steps give only the phases' shares.
        kernel_ms = min(steps.kernel_ms, worker.resident.burst_ms(program, plan))
        return replace(steps, kernel_ms=kernel_ms).scaled_to(calls.run(program, plan).time_ms)


@dataclass
class TimeTransfers(PlanRequest[Timing]):
    """Times one run for which only one input moves, by this strategy."""

    name: str
    strategy: str
    # Whether the time includes making the buffer.
    is_new: bool
    activity = "timing"

    def run(self, worker: Worker) -> Timing:
        buffer = next(each for each in self.plan.buffers if each.name == self.name)
        launch = partial(worker.resident.wall_ms_on, self.program(worker), self.plan, self.name)
        data = worker.dataset.inputs[self.name].open()
        transfers = Transfers(worker.queue, buffer, data, launch, worker.is_discrete)
        return transfers.timed(self.strategy, self.is_new)


@dataclass
class Sustain(PlanRequest[float]):
    """Repeats the call without a pause, while its energy is read. Returns the mean ms of one."""

    seconds: float
    activity = "timing"

    def run(self, worker: Worker) -> float:
        plan, program, calls = self.plan, self.program(worker), self.calls(worker)
        step = partial((calls or worker.resident).steady_ms, program, plan)
        times, deadline = [step()], time.monotonic() + self.seconds
        while time.monotonic() < deadline:
            worker.heartbeat()
            times.append(step())
        # The first may have allocated buffers.
        return statistics.fmean(times[1:] or times)


@dataclass
class Time(PlanRequest[tuple[list[Timing], bool]]):
    """Times a plan that has just passed `Verify`. Returns the samples, and whether it is slow."""

    best_ms: float
    activity = "timing"

    def run(self, worker: Worker) -> tuple[list[Timing], bool]:
        plan, program, best_ms = self.plan, self.program(worker), self.best_ms
        first_ms = worker.verified_ms
        if worker.by_wall_clock and too_slow_to_repeat(first_ms, best_ms):
            # The wall time of a first launch can include compiling.
            first_ms = worker.resident.burst_ms(program, plan)
        if too_slow_to_repeat(first_ms, best_ms):
            return [self.with_launch_times(worker, Timing(0.0, first_ms, 0.0))], True
        checked = VerifyTransfers(plan).run(worker)
        # Under `stream` the check copies the outputs, but a timed run only reads them.
        is_a_sample = worker.objective != "stream" and not worker.by_wall_clock
        if checked and is_a_sample:
            samples = [self.with_launch_times(worker, self.with_kernel_alone(worker, checked))]
        else:
            samples = [Sample(plan).run(worker)]
        while not _enough(times := [sample.time_ms for sample in samples], best_ms):
            samples.append(Sample(plan).run(worker))
        if not worker.host_calls:
            # A race, or state that is kept between runs, may show only on a later run.
            worker.resident.check()
        # A longer kernel gets this check only in the run-off.
        if plan.program_key not in worker.repeated and first_ms < _CHEAP_MS:
            worker.resident.verify_repeat(program, plan)
            worker.repeated.add(plan.program_key)
        return samples, min(times) > SLOW_FACTOR * best_ms


def _enough(times: list[float], best_ms: float) -> bool:
    if min(times) > SLOW_FACTOR * best_ms:
        # A second run shows that the first was not just disturbed. Skip it if it is costly.
        return len(times) >= 2 or min(times) > max(50, 10 * best_ms)
    # A GPU's runs often agree so well that more would show nothing. The run-off times again.
    if len(times) >= 3 and max(times) < (1 + _SPREAD_FOR_EACH_RUN * len(times)) * min(times):
        return True
    if statistics.median(times) < 1.2 * best_ms:
        return len(times) >= 15 or (len(times) >= 5 and sum(times) > 60) or sum(times) > 2000
    return len(times) >= 5 or (len(times) >= 3 and sum(times) > 30) or sum(times) > 1000


def serve(channel: Any) -> None:
    """Answers requests until the parent closes the channel."""
    last_sent = time.monotonic()

    def send(kind: str, value: Any = None) -> None:
        nonlocal last_sent
        channel.send((kind, value))
        last_sent = time.monotonic()

    def heartbeat() -> None:
        if time.monotonic() - last_sent > _HEARTBEAT_SECONDS:
            send("heartbeat")

    def verifier(outputs: Arrays) -> str:
        send("outputs", outputs)
        return str(channel.recv())

    worker = Worker(heartbeat, verifier)
    with suppress(EOFError):
        while pickled := channel.recv_bytes():
            last_sent = time.monotonic()
            try:
                with failing_as("crash"):
                    send("value", pickle.loads(pickled).run(worker))
            except CltuneError as error:
                send("error", error)
            except Exception as error:
                # A kernel cannot raise a Python exception, so the config is not at fault.
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(frame.filename).name}, line {frame.lineno}"
                message = f"A worker raised {type(error).__name__}: {error} (in {place})."
                send("error", MachineError("crash", message, tainted=True))
