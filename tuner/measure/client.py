"""The parent's side of a worker: sends requests, enforces deadlines, and replaces the process."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tuner.errors import CltuneError, MachineError, VariantError
from tuner.hardware.device import Device
from tuner.measure.data import Dataset
from tuner.measure.locks import TimingLocks
from tuner.measure.setup import PROGRAMS_PER_WORKER, Clock, Setup
from tuner.space.plan import Arrays, Plan
from tuner.system import machine
from tuner.system.processes import POLL_SECONDS, Child
from tuner.trial import BY_WALL_CLOCK, Config, Status, Timing, Trial

_ENVIRONMENT = {
    # A worker killed while it held pyopencl's cache lock would stall later builds.
    "PYOPENCL_NO_CACHE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class WorkerClient(Child):
    """A new interpreter and no fork, which would hang once OpenCL has started.

    It imports nothing of the user's, so scripts need no `__main__` guard.
    """

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        super().__init__("tuner.measure.worker", _ENVIRONMENT, descriptors)

    def ask(
        self, method: str, *arguments: Any, timeout: float, rivals: Callable[[], int] = lambda: 1
    ) -> Any:
        """Calls a method of the worker's `Lab`. After `kill` from another thread, it raises.

        While `rivals()` workers share the cores, the deadline's clock runs that much slower.
        """
        try:
            return self._ask(method, arguments, timeout, rivals)
        except VariantError as error:
            raise _with_true_cause(error) from None

    def _ask(
        self, method: str, arguments: Sequence[Any], timeout: float, rivals: Callable[[], int]
    ) -> Any:
        self.forget_output()
        try:
            self.channel.send((method, arguments))
            kind = "heartbeat"
            while kind == "heartbeat":
                self._wait(method, timeout, rivals)
                kind, value = self.channel.recv()
        except (EOFError, OSError):
            message = f"The worker died: {self.cause_of_death()}"
            raise VariantError("crash", message, tainted=True) from None
        if kind == "error":
            raise value
        return value

    def _wait(self, method: str, timeout: float, rivals: Callable[[], int]) -> None:
        used, last = 0.0, time.monotonic()
        while not self.channel.poll(min(POLL_SECONDS, timeout)):
            now = time.monotonic()
            # A suspended parent must not hold its own pause against the worker.
            used += min(now - last, 1.0) / rivals()
            last = now
            if used >= timeout:
                step = "Compiling" if method == "compile" else "A run"
                message = f"{step} took over {timeout:g} s. If that is expected, raise the timeout."
                raise VariantError("timeout", message, tainted=True)


# A compile takes a few MiB, and a driver that fails deletes its files.
_LEAST_FREE_BYTES = 16 * 2**20
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|File (size limit|too large)")
_SHORTAGE = re.compile(
    r"Cannot allocate memory|[Oo]ut of memory|bad_alloc|OUT_OF_HOST_MEMORY|Too many open files"
    r"|Resource temporarily unavailable|Input/output error|IO failure on output"
    # From outside, as by a system that is short of memory.
    r"|The worker died: (Killed|Terminated|Hangup)"
)


def _with_true_cause(error: VariantError) -> VariantError:
    """Raises where no other config could run either."""
    if error.status not in ("crash", "compile_error", "launch_error"):
        return error
    # The lines that follow quote the user's source.
    headline = error.message.partition("\n")[0]
    # An error in the user's source stays one, however full the disk is.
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
    # Other drivers build without their cache if they must.
    for folder in (machine.pocl_cache(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
                return folder
    return None


_timer_faults: dict[tuple[str, str], str] = {}


def timer_fault(device: Device, check: Callable[[], str]) -> str:
    """Has a worker `check` the event timer, once for each model however many searches follow."""
    if device.model not in _timer_faults:
        _timer_faults[device.model] = check()
    return _timer_faults[device.model]


T = TypeVar("T")

SETUP_TIMEOUT = 180.0
_ACTIVITIES = {
    "compile": "compiling",
    "capture": "verifying",
    "verify": "verifying",
    "verify_transfers": "verifying",
    "verify_reuse": "verifying",
    "time": "timing",
    "run": "timing",
}


@dataclass
class SharedState:
    """What the workers of one search have in common."""

    setup: Setup
    locks: TimingLocks
    clock: Clock
    descriptors: tuple[int, ...]
    dataset: Dataset | None = None
    best_ms: float = float("inf")
    # What is wrong with the device's event timer.
    timer_fault: str = ""

    def timed(
        self, config: Config, status: Status, samples: list[Timing], compile_s: float | None = None
    ) -> Trial:
        message = BY_WALL_CLOCK if self.timer_fault else ""
        return Trial.timed(config, status, samples, compile_s, message)


class WorkerThread:
    """All but `submit` and `stop` run in the worker's own thread."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cltune-worker")
        self._client: WorkerClient | None = None
        self._loaded: Dataset | None = None
        self._fresh = True
        self.stopped = False
        self.programs: set[str] = set()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._thread.submit(work, *arguments)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            if client := self._client:
                client.kill()
            self._thread.submit(self.discard)
            self._thread.shutdown(wait=False)

    def join(self) -> None:
        self._thread.shutdown()

    def measure(self, config: Config, plan: Plan) -> Trial:
        def attempt() -> Trial:
            is_new = plan.program_key not in self.programs
            build_s, launch_s = self.prepare(plan)
            self._shared.clock.move(launch_s, "verifying", "compiling")
            compile_s = build_s + launch_s if is_new else None
            with self._shared.locks.alone():
                samples, hopeless = self.ask("time", plan, self._shared.best_ms)
            return self._shared.timed(config, "slow" if hopeless else "ok", samples, compile_s)

        return self.retrying_crashes(attempt)

    def verify(self, plan: Plan) -> None:
        self.prepare(plan)
        with self._shared.locks.on_device():
            self.ask("verify_transfers", plan)

    def verify_reuse(self, plan: Plan) -> None:
        self.prepare(plan, "verify_reuse")

    def capture(self, plan: Plan, dataset: Dataset) -> Arrays:
        outputs: Arrays = self.retrying_crashes(lambda: self.prepare(plan, "capture", dataset)[1])
        return outputs

    def retrying_crashes(self, attempt: Callable[[], T]) -> T:
        """A crash counts only in a worker that has run nothing else."""
        if len(self.programs) >= PROGRAMS_PER_WORKER:
            self.discard()
        while True:
            fresh = self._fresh
            try:
                return attempt()
            except VariantError as error:
                if fresh or error.status != "crash":
                    raise

    def prepare(
        self, plan: Plan, step: str = "verify", dataset: Dataset | None = None
    ) -> tuple[float, Any]:
        """The seconds of compiling, and the step's answer. PoCL compiles again in that step."""
        locks = self._shared.locks
        with locks.on_host():
            seconds = self.compile(plan)
            self.load(dataset)
            with locks.on_device():
                return seconds, self.ask(step, plan)

    def compile(self, plan: Plan) -> float:
        with self._shared.locks.on_host():
            self.start()
            self._fresh = False
            self.programs.add(plan.program_key)
            started = time.perf_counter()
            self.ask("compile", plan)
            return time.perf_counter() - started

    def load(self, other: Dataset | None = None) -> None:
        dataset = other or self._shared.dataset
        if self._loaded is not dataset:
            self.start()
            with self._shared.locks.between_timings():
                self._set_up(
                    "load", dataset, self._shared.setup.objective, self._shared.timer_fault
                )
            self._loaded = dataset

    def check_timer(self) -> None:
        def check() -> str:
            self.start()
            with self._shared.locks.between_timings():
                return str(self._set_up("check_timer"))

        self._shared.timer_fault = timer_fault(self._shared.setup.device, check)

    def start(self) -> None:
        if self._client is None and not self.stopped:
            with self._shared.locks.on_host():
                self._client = WorkerClient(self._shared.descriptors)
                self._set_up("open", self._shared.setup.device)
                self._set_up("build_checks", self._shared.setup.buffers)

    def _set_up(self, method: str, *arguments: Any) -> Any:
        """No variant takes part in these steps, so none is blamed."""
        has_run_variants = self._loaded is not None
        try:
            return self.ask(method, *arguments, timeout=SETUP_TIMEOUT)
        except VariantError as error:
            self.discard()
            if has_run_variants:
                kind = MachineError if isinstance(error, MachineError) else VariantError
                raise kind("crash", error.message, tainted=True) from None
            raise CltuneError(
                f"A worker could not set up {self._shared.setup.device}: {error}\n"
                "Run `cltune devices` to check the device, or try a smaller size."
            ) from None

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        shared = self._shared
        if self.stopped or self._client is None:
            raise CancelledError
        try:
            with shared.clock.spend(_ACTIVITIES.get(method, "starting")):
                return self._client.ask(
                    method,
                    *arguments,
                    timeout=timeout or shared.setup.timeout,
                    rivals=shared.locks.rivals,
                )
        except VariantError as error:
            if self.stopped:
                raise CancelledError from None
            if error.tainted:
                self.discard()
            raise

    def discard(self) -> None:
        if self._client:
            self._client.close()
        self._client, self._loaded, self._fresh, self.programs = None, None, True, set()
