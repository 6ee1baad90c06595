"""One worker and the thread that drives it. Replaces the worker whenever it is in doubt."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tuner.errors import CltuneError, MachineError, VariantError
from tuner.measure.clock import Clock
from tuner.measure.dataset import Dataset
from tuner.measure.gate import Gate
from tuner.measure.health import timer_fault
from tuner.measure.limits import PROGRAMS_PER_WORKER
from tuner.measure.setup import Setup
from tuner.measure.worker import Worker
from tuner.space.plan import Arrays, Plan
from tuner.trial import BY_WALL_CLOCK, Config, Status, Timing, Trial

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
class Shared:
    """What the stations of one search have in common."""

    setup: Setup
    gate: Gate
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


class Station:
    """All but `submit` and `stop` run in the station's own thread."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cltune-station")
        self._worker: Worker | None = None
        self._loaded: Dataset | None = None
        self._fresh = True
        self.stopped = False
        self.programs: set[str] = set()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._thread.submit(work, *arguments)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            if worker := self._worker:
                worker.kill()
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
            with self._shared.gate.alone():
                samples, hopeless = self.ask("time", plan, self._shared.best_ms)
            return self._shared.timed(config, "slow" if hopeless else "ok", samples, compile_s)

        return self.blaming_fairly(attempt)

    def verify(self, plan: Plan) -> None:
        self.prepare(plan)
        with self._shared.gate.on_device():
            self.ask("verify_transfers", plan)

    def verify_reuse(self, plan: Plan) -> None:
        self.prepare(plan, "verify_reuse")

    def capture(self, plan: Plan, dataset: Dataset) -> Arrays:
        outputs: Arrays = self.blaming_fairly(lambda: self.prepare(plan, "capture", dataset)[1])
        return outputs

    def blaming_fairly(self, attempt: Callable[[], T]) -> T:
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
        gate = self._shared.gate
        with gate.on_host():
            seconds = self.compile(plan)
            self.load(dataset)
            with gate.on_device():
                return seconds, self.ask(step, plan)

    def compile(self, plan: Plan) -> float:
        with self._shared.gate.on_host():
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
            with self._shared.gate.between_timings():
                self._set_up(
                    "load", dataset, self._shared.setup.objective, self._shared.timer_fault
                )
            self._loaded = dataset

    def check_timer(self) -> None:
        def check() -> str:
            self.start()
            with self._shared.gate.between_timings():
                return str(self._set_up("check_timer"))

        self._shared.timer_fault = timer_fault(self._shared.setup.device, check)

    def start(self) -> None:
        if self._worker is None and not self.stopped:
            with self._shared.gate.on_host():
                self._worker = Worker(self._shared.descriptors)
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
        if self.stopped or self._worker is None:
            raise CancelledError
        try:
            with shared.clock.spend(_ACTIVITIES.get(method, "starting")):
                return self._worker.ask(
                    method,
                    *arguments,
                    timeout=timeout or shared.setup.timeout,
                    rivals=shared.gate.rivals,
                )
        except VariantError as error:
            if self.stopped:
                raise CancelledError from None
            if error.tainted:
                self.discard()
            raise

    def discard(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._loaded, self._fresh, self.programs = None, None, True, set()
