"""The parent's side of the workers.

A `WorkerClient` sends requests to one process, and enforces their deadlines. A `WorkerThread` takes
plans through one such process, and replaces it. A `WorkerPool` has the threads of one device.
"""

import math
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from tuner.errors import CltuneError, MachineError, ResetError, VariantError
from tuner.hardware.device import Device
from tuner.measure import worker
from tuner.measure.data import Dataset
from tuner.measure.setup import PROGRAMS_PER_WORKER, Clock, Setup, room_for_workers
from tuner.measure.turns import Resets, TimingLocks, host_lock
from tuner.measure.worker import PlanRequest, WorkerRequest
from tuner.objective import Objective, is_resident, timed
from tuner.space.criterion import Verifier
from tuner.space.plan import Arrays, Plan
from tuner.system import machine
from tuner.system.processes import POLL_SECONDS, Child, result_of
from tuner.system.shared_memory import SharedMemory
from tuner.trial import BY_WALL_CLOCK, Config, Status, Timing, Trial

T = TypeVar("T")

_SETUP_TIMEOUT = 180.0
_ENVIRONMENT = {
    # A worker that is killed while it holds pyopencl's cache lock would stall later builds.
    "PYOPENCL_NO_CACHE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# NVIDIA's driver sets up eight hardware queues for each context, and one process at a time.
_ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
# A compile needs a few MiB. A failing driver deletes its files, so the disk is not quite full.
_LEAST_FREE_BYTES = 16 * 2**20
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|File (size limit|too large)")
_SHORTAGE = re.compile(
    r"Cannot allocate memory|[Oo]ut of memory|bad_alloc|OUT_OF_HOST_MEMORY|Too many open files"
    r"|Resource temporarily unavailable|Input/output error|IO failure on output"
    # Killed from outside, for example by a system that is short of memory.
    r"|The worker died: (Killed|Terminated|Hangup)"
)

_timer_faults: dict[tuple[str, str], str] = {}


class WorkerClient(Child):
    """Starts a worker process and talks to it.

    The worker is a new interpreter, because a fork would hang once OpenCL has started. It imports
    none of the user's code, so scripts need no `__main__` guard.
    """

    def __init__(self, descriptors: Sequence[int] = (), one_queue: bool = False) -> None:
        """With `one_queue`, the worker starts and ends sooner, but transfers might not overlap."""
        environment = _ENVIRONMENT | (_ONE_QUEUE if one_queue else {})
        super().__init__(worker.__name__, environment, descriptors)
        # Answers the worker's questions about the data that it has loaded.
        self.verifier: Verifier | None = None
        # How long the worker was silent before its last answer. That is about one run.
        self.silent_seconds = 0.0

    def ask(
        self, request: WorkerRequest[T], timeout: float, sharers: Callable[[], int] = lambda: 1
    ) -> T:
        """Returns the worker's answer. Raises `VariantError` if it fails, dies or takes too long.

        While `sharers()` workers share the cores, each is allowed that many times as long.
        """
        self.forget_output()
        try:
            self.channel.send(request)
            kind = "heartbeat"
            while kind in ("heartbeat", "outputs"):
                self._wait(request, timeout, sharers)
                kind, value = self.channel.recv()
                if kind == "outputs" and self.verifier:
                    self.channel.send(self.verifier(value))
        except (EOFError, OSError):
            message = f"The worker died: {self.cause_of_death()}"
            kind, value = "error", VariantError("crash", message, tainted=True)
        if kind == "error":
            raise _with_true_cause(value) if isinstance(value, VariantError) else value
        answer: T = value
        return answer

    def _wait(
        self, request: WorkerRequest[Any], timeout: float, sharers: Callable[[], int]
    ) -> None:
        used, started = 0.0, time.monotonic()
        last = started
        while True:
            has_answered = self.channel.poll(min(POLL_SECONDS, timeout))
            now = time.monotonic()
            self.silent_seconds = now - started
            if has_answered:
                return
            # If this process was suspended, the pause does not count against the worker.
            used += min(now - last, 1.0) / sharers()
            last = now
            if used >= timeout:
                step = "Compiling" if isinstance(request, worker.Compile) else "A run"
                message = f"{step} took over {timeout:g} s. If that is expected, raise the timeout."
                raise VariantError("timeout", message, tainted=True)


def timer_fault(device: Device, ask: Callable[[WorkerRequest[str]], str]) -> str:
    """What is wrong with the device's event timer, or "". A worker is asked once for each model."""
    if device.model not in _timer_faults:
        _timer_faults[device.model] = ask(worker.CheckTimer())
    return _timer_faults[device.model]


def _with_true_cause(error: VariantError) -> VariantError:
    """Tells a fault of the machine from a fault of the config. A full disk ends the search."""
    if error.status not in ("crash", "compile_error", "launch_error"):
        return error
    # Only the first line is the driver's. The rest quotes the user's source.
    headline = error.message.partition("\n")[0]
    # An error in the user's source is a compile error, even if the disk is full.
    in_source = error.status == "compile_error" and ", line " in headline
    full = None if in_source else _full_folder()
    if full or _NO_ROOM.search(headline):
        cause = f"the disk of {full} is full or nearly so" if full else "it cannot write a file"
        raise CltuneError(
            f"The driver failed, and {cause}. {headline}\nTrials stored so far are kept. "
            "Free some space, and run the same command again."
        ) from None
    if not (in_source or isinstance(error, MachineError)) and _SHORTAGE.search(headline):
        return MachineError("crash", f"{headline} Check the free memory.", tainted=True)
    return error


def _full_folder() -> Path | None:
    # Only PoCL needs its cache folder. Other drivers can build without theirs.
    for folder in (machine.pocl_cache(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
                return folder
    return None


@dataclass
class SharedState:
    """What all worker threads of one evaluator share."""

    setup: Setup
    locks: TimingLocks
    clock: Clock
    resets: Resets
    check_source: str = ""
    dataset: Dataset | None = None
    best_ms: float = float("inf")
    timer_fault: str = ""

    def timed(
        self, config: Config, status: Status, samples: list[Timing], compile_s: float | None = None
    ) -> Trial:
        message = BY_WALL_CLOCK if self.timer_fault else ""
        return Trial.timed(config, status, samples, compile_s, message)


class WorkerThread:
    """Takes plans through one worker, and replaces the worker when it may be damaged.

    Other threads call only `assign`, `submit`, `stop` and `join`. The rest runs in this thread.
    """

    _shared: SharedState

    def __init__(self, new_client: Callable[[], WorkerClient]) -> None:
        self._new_client = new_client
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cltune-worker")
        self._client: WorkerClient | None = None
        self._loaded: Dataset | None = None
        # When the latest worker was started, by the clock that `Resets` uses.
        self._started_at = math.inf
        self._is_open = self._has_checks = False
        self._stopping = threading.Event()
        self._last_work: Future[Any] | None = None
        # The keys of the programs that the present worker has built.
        self.programs: set[str] = set()
        self.last_trial: Future[Trial] | None = None

    @property
    def stopped(self) -> bool:
        return self._stopping.is_set()

    @property
    def is_idle(self) -> bool:
        return not self._last_work or self._last_work.done()

    def assign(self, shared: SharedState) -> None:
        """Opens the device for a search. A GPU's context is slow to create, so that starts now."""
        self._shared = shared
        self.submit(self._open)

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        self._last_work = future = self._thread.submit(work, *arguments)
        return future

    def stop(self) -> None:
        if not self.stopped:
            self._stopping.set()
            if client := self._client:
                client.kill()
            self._thread.submit(self._discard)
            self._thread.shutdown(wait=False)

    def join(self) -> None:
        self._thread.shutdown()

    def measure(self, config: Config, plan: Plan) -> Trial:
        """One trial: compile, verify, and time while nothing else uses the device."""

        def attempt() -> Trial:
            is_new = plan.program_key not in self.programs
            with ExitStack() as turn:
                build_s = turn.enter_context(self._ready_to_run(plan))
                launch_s = self.ask(worker.Verify(plan))
                # A CPU or an APU was shared until now. A discrete GPU is locked already.
                if self._shared.setup.device.shares_host:
                    turn.close()
                    turn.enter_context(self._shared.locks.for_timing())
                samples, slow = self.ask(worker.Time(plan, self._shared.best_ms))
            self._shared.clock.move(launch_s, "verifying", "compiling")
            compile_s = build_s + launch_s if is_new else None
            return self._shared.timed(config, "slow" if slow else "ok", samples, compile_s)

        return self.retrying_crashes(attempt)

    def verify(self, plan: Plan, direct: bool = False) -> None:
        self.compile_and_ask(worker.Verify(plan))
        with self._shared.locks.for_untimed_run():
            self.ask(worker.VerifyTransfers(plan, direct=direct))

    def verify_reuse(self, plan: Plan) -> None:
        self.compile_and_ask(worker.VerifyReuse(plan))

    def capture(self, plan: Plan, dataset: Dataset) -> Arrays:
        return self.retrying_crashes(lambda: self.compile_and_ask(worker.Capture(plan), dataset))

    def retrying_crashes(self, attempt: Callable[[], T]) -> T:
        """An earlier kernel may have caused a crash. So only a crash in a new worker counts."""
        if len(self.programs) >= PROGRAMS_PER_WORKER:
            self._discard()
        while True:
            is_new = not self.programs
            try:
                return attempt()
            except ResetError:
                raise
            except CltuneError as error:
                is_crash = isinstance(error, VariantError) and error.status == "crash"
                if not self._was_hit_by_a_reset() and (is_new or not is_crash):
                    raise

    def _was_hit_by_a_reset(self) -> bool:
        # The worker that causes a reset records it before its turn ends.
        with self._shared.locks.for_untimed_run():
            return self._shared.resets.happened_since(self._started_at)

    def compile_and_ask(self, request: PlanRequest[T], dataset: Dataset | None = None) -> T:
        with self._ready_to_run(request.plan, dataset):
            return self.ask(request)

    @contextmanager
    def _ready_to_run(self, plan: Plan, dataset: Dataset | None = None) -> Iterator[float]:
        """Compiles, loads the data, and takes the locks of an untimed run. Yields compile time."""
        resets = self._shared.resets
        resets.wait(self._stopping)
        if resets.happened_since(self._started_at):
            self._discard()
        # The host's lock is held to the end, because PoCL compiles again at the first launch.
        with self._shared.locks.for_host_work():
            seconds = self.compile(plan)
            self.load(dataset)
            with self._shared.locks.for_untimed_run():
                if resets.can_happen:
                    self._protect_the_gpu(plan)
                yield seconds
            resets.harmless.add(plan.key)

    def _protect_the_gpu(self, plan: Plan) -> None:
        """Raises if the plan must not run, or if a failure would not be its fault."""
        resets = self._shared.resets
        if earlier := resets.error_of(plan):
            raise earlier
        resets.wait(self._stopping, plan.key)
        if resets.happened_since(self._started_at):
            self._discard()
            raise VariantError("crash", "Another config got the GPU reset.", tainted=True)
        # Another program may have got it reset.
        self._set_up(worker.Ping())
        self.ask(worker.Pilot(plan, resets.limit_seconds))

    def compile(self, plan: Plan) -> float:
        with self._shared.locks.for_host_work():
            self.start()
            self.programs.add(plan.program_key)
            started = time.perf_counter()
            self.ask(worker.Compile(plan))
            return time.perf_counter() - started

    def load(self, other: Dataset | None = None) -> None:
        dataset, shared = other or self._shared.dataset, self._shared
        if dataset and self._loaded is not dataset:
            plain, has_verifier = replace(dataset, verifier=None), bool(dataset.verifier)
            objective, timer_fault = timed(shared.setup.objective), shared.timer_fault
            self.start()
            self._on_device(worker.Load(plain, objective, timer_fault, has_verifier))
            self._loaded = dataset

    def check_timer(self) -> None:
        self._shared.timer_fault = timer_fault(self._shared.setup.device, self._on_device)

    def _on_device(self, request: WorkerRequest[T]) -> T:
        self._open()
        with self._shared.locks.for_device_setup():
            return self._set_up(request)

    def _open(self) -> None:
        if not (self._is_open or self.stopped):
            with self._shared.locks.for_host_work():
                self._client = self._client or self._started_client()
                self._set_up(worker.Open(self._shared.setup.device))
                self._is_open = True

    def _started_client(self) -> WorkerClient:
        self._started_at = time.time()
        return self._new_client()

    def start(self) -> None:
        self._open()
        if not (self._has_checks or self.stopped):
            with self._shared.locks.for_host_work():
                self._set_up(worker.BuildChecks(self._shared.check_source))
                self._has_checks = True

    def start_early(self) -> None:
        with host_lock(self._stopping).shared():
            self._client = self._started_client()
            self._between_searches(worker.LoadDrivers())

    def open_early(self, device: Device) -> None:
        with host_lock(self._stopping).shared():
            self._between_searches(worker.Open(device))

    def can_build(self) -> bool:
        self._between_searches(worker.BuildTrivialKernel())
        return self._client is not None

    def release(self) -> None:
        self._is_open, self._has_checks, self._loaded = False, False, None
        self._between_searches(worker.Release())

    def _between_searches(self, request: WorkerRequest[None]) -> None:
        """After a failure, the next search starts a new worker, and reports what goes wrong."""
        try:
            if self._client and not self.stopped:
                self._client.ask(request, _SETUP_TIMEOUT)
        except CltuneError:
            self._discard()

    def _set_up(self, request: WorkerRequest[T]) -> T:
        """For requests that run no variant. In a new worker, their failure ends the search."""
        has_run_variants = self._loaded is not None
        try:
            return self.ask(request, _SETUP_TIMEOUT)
        except VariantError as error:
            self._discard()
            if has_run_variants:
                kind = MachineError if isinstance(error, MachineError) else VariantError
                raise kind("crash", error.message, tainted=True) from None
            raise CltuneError(
                f"A worker could not set up {self._shared.setup.device}: {error}\n"
                "Run `cltune devices` to check the device, or try a smaller size."
            ) from None

    def ask(self, request: WorkerRequest[T], timeout: float | None = None) -> T:
        shared, client = self._shared, self._client
        if self.stopped or client is None:
            raise CancelledError
        try:
            client.verifier = self._loaded.verifier if self._loaded else None
            with shared.clock.spend(request.activity):
                return client.ask(request, timeout or shared.setup.timeout, shared.locks.sharers)
        except VariantError as error:
            if self.stopped:
                raise CancelledError from None
            cause, seconds = error, client.silent_seconds
            if isinstance(request, PlanRequest) and self._ended_gpu_context(request, error):
                cause = shared.resets.blame(request.plan, error, seconds)
            if cause.tainted:
                self._discard()
            raise cause from None

    def _ended_gpu_context(self, request: PlanRequest[Any], error: VariantError) -> bool:
        is_a_run = not isinstance(request, worker.Compile)
        if not (self._shared.resets.can_happen and is_a_run) or isinstance(error, MachineError):
            return False
        # On an APU, another worker can have a turn between this one's check and its timing.
        if self._shared.resets.happened_since(self._started_at):
            return False
        if error.tainted:
            return error.status in ("crash", "timeout")
        # After a reset, some drivers only refuse the launch, or leave the outputs unwritten.
        try:
            self.ask(worker.Ping())
        except VariantError:
            return True
        return False

    def _discard(self) -> None:
        if self._client:
            self._client.close()
        self._client, self._loaded, self.programs = None, None, set()
        self._is_open = self._has_checks = False


class WorkerPool:
    """The workers of one device, and the memory that they share. One evaluator borrows them."""

    def __init__(self, objective: Objective, started: int = 0) -> None:
        """Starts `started` processes at once. They load Python and the drivers, and then wait."""
        self.memory = SharedMemory()
        self._new_client = partial(WorkerClient, self.memory.descriptors, is_resident(objective))
        self._workers: list[WorkerThread] = []
        self._device: Device | None = None
        for _ in range(started):
            thread = self._new()
            thread.submit(thread.start_early)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _new(self) -> WorkerThread:
        self._workers.append(WorkerThread(self._new_client))
        return self._workers[-1]

    def open(self, device: Device) -> None:
        """Has the workers create their contexts, without waiting. A worker serves one device."""
        if self._device is None:
            for thread in self._workers[: room_for_workers(device)]:
                thread.submit(thread.open_early, device)
        elif self._device.position != device.position:
            self._end(self._workers)
        self._device = device

    def builds_on(self, device: Device) -> bool:
        """Asks a worker that has started already. False if there is none."""
        self.open(device)
        first = next(iter(self._workers), None)
        return bool(first and result_of(first.submit(first.can_build)))

    def lend(self, shared: SharedState, count: int) -> list[WorkerThread]:
        """Stops any further workers, because the memory may have no room for them."""
        self.open(shared.setup.device)
        running = [thread for thread in self._workers if not thread.stopped]
        self._end(running[count:])
        lent = running[:count] + [self._new() for _ in range(count - len(running))]
        for thread in lent:
            thread.assign(shared)
        return lent

    def take_back(self, keep: bool) -> None:
        """With `keep`, the idle workers stay, without their data. A busy one could be hanging."""
        for thread in self._workers:
            if not (keep and thread.is_idle):
                thread.stop()
        self._end([thread for thread in self._workers if thread.stopped])
        for thread in self._workers:
            thread.submit(thread.release)
        self.memory.clear()

    def close(self) -> None:
        self._end(self._workers)
        self.memory.close()

    def _end(self, workers: Sequence[WorkerThread]) -> None:
        self._workers = [thread for thread in self._workers if thread not in workers]
        for thread in workers:
            thread.stop()
        for thread in workers:
            thread.join()
