"""One live device: plans in, trials out."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Self

from tuner.errors import CltuneError, RequestError, SignatureError, VariantError
from tuner.measure import limits
from tuner.measure.clock import Clock
from tuner.measure.gate import Gate
from tuner.measure.rounds import Rounds
from tuner.measure.setup import Job, Setup
from tuner.measure.station import Shared, Station
from tuner.measure.workload import Workload
from tuner.space.plan import Plan
from tuner.system.processes import result_of
from tuner.system.shared_memory import SharedMemory
from tuner.trial import Config, Trial, describe


@dataclass(frozen=True)
class Standing:
    """What the search has learnt, on this bench and on others."""

    best_ms: float = math.inf
    # The config whose output stands in for a missing reference.
    anchor: Job | None = None
    # Whether the kernel has ever taken its arguments.
    signature_seen: bool = False


@dataclass(frozen=True)
class Started:
    workers: int
    # What is wrong with the device's event timer.
    timer_fault: str = ""


class Bench:
    """Workers compile side by side. Each then runs what it compiled, and one at a time times.

    No binary passes between processes: NVIDIA's would be compiled again by the receiver, and
    PoCL's would not be the code that an application gets from the source.
    """

    def __init__(self, setup: Setup, clock: Clock) -> None:
        self._memory = SharedMemory()
        self._workload = Workload(setup, self._memory)
        self._shared = Shared(setup, Gate(setup.device), clock, self._memory.descriptors)
        self._stations = [Station(self._shared) for _ in range(limits.worker_count(setup))]
        self._flying: dict[Future[Trial], tuple[Job, Station]] = {}
        self._anchor: Job | None = None
        # A GPU's contexts take seconds to create, so this comes before all else.
        for station in self._stations:
            station.submit(station.start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def cancel(self) -> None:
        """Safe from any thread. A call that is under way then ends soon."""
        self._shared.gate.closed.set()
        for station in self._stations:
            station.stop()

    def close(self) -> None:
        self.cancel()
        for station in self._stations:
            station.join()
        self._memory.close()

    def start(self, standing: Standing) -> Started:
        """Computes the reference, checks the timer, and hands the data to the workers."""
        checked = self._stations[0].submit(self._stations[0].check_timer)
        self._load(fresh=False)
        result_of(checked)
        self._adopt(standing)
        for station in self._stations if self._has_reference else ():
            station.submit(station.load)
        return Started(len(self._stations), self._shared.timer_fault)

    def _load(self, fresh: bool) -> None:
        with self._shared.gate.on_host(), self._shared.clock.spend("reference"):
            self._shared.dataset = self._workload.dataset(fresh)
        if self._anchor and not self._has_reference:
            self._take_reference_from(self._anchor)

    @property
    def _has_reference(self) -> bool:
        return bool(self._shared.dataset and self._shared.dataset.bounds)

    def _adopt(self, standing: Standing) -> None:
        self._shared.best_ms = min(self._shared.best_ms, standing.best_ms)
        if standing.anchor and not self._has_reference:
            try:
                self._take_reference_from(standing.anchor)
            except VariantError as error:
                raise CltuneError(
                    f"{describe(standing.anchor[0])} served as the reference, and now fails: "
                    f"{error} Give a reference, or start over with fresh=True (--fresh)."
                ) from None

    def _take_reference_from(self, job: Job) -> None:
        assert self._shared.dataset
        station = self._stations[0]
        outputs = result_of(station.submit(station.capture, job[1]))
        self._shared.dataset = self._workload.with_bounds(self._shared.dataset, outputs)
        self._anchor = job

    def verify(self, plan: Plan, baseline: Job) -> None:
        """Raises `VariantError` unless the plan is right, on the device and from the host."""
        station, self._anchor = self._stations[0], baseline
        self._load(fresh=False)
        result_of(station.submit(station.verify, plan))

    def step(
        self, jobs: Sequence[Job], standing: Standing, seconds: float
    ) -> tuple[list[Trial], Job | None]:
        """Starts the jobs, and waits at most so long for a trial to end. Also gives the anchor."""
        self._adopt(standing)
        ended = []
        for job in jobs:
            try:
                if not self._has_reference:
                    self._take_reference_from(job)
            except VariantError as error:
                ended.append(_failure(job[0], error, standing))
                continue
            station = self._station_for(job[1])
            self._flying[station.submit(station.measure, *job)] = (job, station)
        done = wait(self._flying, seconds, FIRST_COMPLETED).done if self._flying else set()
        for future in [future for future in self._flying if future in done]:
            (config, _), _ = self._flying.pop(future)
            try:
                ended.append(future.result())
            except VariantError as error:
                ended.append(_failure(config, error, standing))
        return ended, None if standing.anchor else self._anchor

    def _station_for(self, plan: Plan) -> Station:
        """The one that has or will have the program, so that a source is compiled once."""
        key, flying = plan.program_key, self._flying.values()
        busy = [station for _, station in flying]
        holders = [station for (_, other), station in flying if other.program_key == key]
        holders += [station for station in self._stations if key in station.programs]
        return holders[0] if holders else min(self._stations, key=busy.count)

    def _keep_one_station(self) -> Station:
        busy = [station for _, station in self._flying.values()]
        idle = [
            station for station in self._stations if station not in busy and not station.stopped
        ]
        kept = max(idle, key=lambda s: len(s.programs)) if idle else Station(self._shared)
        others = [station for station in self._stations if station is not kept]
        self._stations, self._flying = [kept, *others], {}
        for station in others:
            station.stop()
        return kept

    def run_off(
        self, jobs: Sequence[Job], seconds: float, fresh: bool, anchor: Job | None = None
    ) -> list[Trial]:
        """Verifies the configs on new data, and times them in turn in one worker."""
        station, self._anchor = self._keep_one_station(), anchor
        rounds = Rounds(station, self._shared, jobs)
        result_of(station.submit(station.check_timer))
        station.submit(rounds.compile_ahead)
        try:
            self._load(fresh)
        except VariantError as error:
            message = f"The config that serves as the reference failed: {error}"
            return [Trial(config, "wrong", message) for config, _ in jobs]
        # Contexts that are still being torn down would disturb the timings.
        for other in self._stations[1:]:
            other.join()
        return result_of(station.submit(rounds.run, seconds))


def _failure(config: Config, error: VariantError, standing: Standing) -> Trial:
    if isinstance(error, SignatureError) and not standing.signature_seen:
        raise RequestError(error.message) from None
    return Trial(config, error.status, error.message)
