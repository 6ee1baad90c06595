"""One live device: plans in, trials out."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from tuner.errors import (
    CltuneError,
    MachineError,
    MismatchError,
    RequestError,
    SignatureError,
    UsersCodeError,
    VariantError,
)
from tuner.measure import limits
from tuner.measure.checker import Checker
from tuner.measure.clock import Clock
from tuner.measure.dataset import Dataset
from tuner.measure.gate import Gate
from tuner.measure.rounds import Rounds
from tuner.measure.setup import Job, Setup
from tuner.measure.station import Shared, Station
from tuner.space.plan import Arrays, Plan
from tuner.system.processes import result_of
from tuner.system.shared_memory import SharedMemory
from tuner.trial import MACHINE_FAULT, Config, Trial, describe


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


class _Flight(NamedTuple):
    job: Job
    station: Station
    # What the trial is judged by.
    dataset: Dataset | None


class Bench:
    """Workers compile side by side. Each then runs what it compiled, and one at a time times.

    No binary passes between processes: NVIDIA's would be compiled again by the receiver, and
    PoCL's would not be the code that an application gets from the source.
    """

    def __init__(self, setup: Setup, clock: Clock) -> None:
        self._memory = SharedMemory()
        gate = Gate(setup.device, folder=setup.private_locks)
        self._shared = Shared(setup, gate, clock, self._memory.descriptors)
        self._checker = Checker(self._shared, self._memory, self._capture)
        self._stations = [Station(self._shared) for _ in range(limits.worker_count(setup))]
        self._flying: dict[Future[Trial], _Flight] = {}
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
        checker, checked = self._checker, self._stations[0].submit(self._stations[0].check_timer)
        checker.load(fresh=False)
        # While the workers start, measuring the tolerance holds up nothing.
        if checker.expected and checker.expected.is_worth_widening and not checked.done():
            checker.widen()
        result_of(checked)
        self._adopt(standing)
        for station in self._stations if checker.expected else ():
            station.submit(station.load)
        return Started(len(self._stations), self._shared.timer_fault)

    def _adopt(self, standing: Standing) -> None:
        self._shared.best_ms = min(self._shared.best_ms, standing.best_ms)
        if standing.anchor and not self._checker.expected:
            try:
                self._checker.take_reference_from(standing.anchor)
            except VariantError as error:
                raise CltuneError(
                    f"{describe(standing.anchor[0])} served as the reference, and now fails: "
                    f"{error} Give a reference, or start over with fresh=True (--fresh)."
                ) from None

    def _capture(self, plan: Plan, dataset: Dataset) -> Arrays:
        return result_of(self._stations[0].submit(self._stations[0].capture, plan, dataset))

    def verify(self, plan: Plan, anchors: Sequence[Job]) -> str:
        """Raises `VariantError` unless the plan is right. Gives a note if the check is weak.

        The first of `anchors` that runs stands in for a missing reference.
        """
        checker, station = self._checker, self._stations[0]
        checker.load(fresh=False)
        for anchor in anchors:
            with suppress(VariantError) if anchor is not anchors[-1] else nullcontext():
                if not checker.expected:
                    checker.take_reference_from(anchor)
        while True:
            try:
                for check in (station.verify, station.verify_reuse):
                    result_of(station.submit(station.blaming_fairly, partial(check, plan)))
                return checker.weakness([plan])
            except MismatchError:
                if not checker.widen():
                    raise

    def step(
        self, jobs: Sequence[Job], standing: Standing, seconds: float
    ) -> tuple[list[Trial], Job | None]:
        """Starts the jobs, and waits at most so long for a trial to end. Also gives the anchor."""
        self._adopt(standing)
        ended = []
        for job in jobs:
            try:
                if not self._checker.expected:
                    self._checker.take_reference_from(job)
                self._launch(job)
            except VariantError as error:
                ended.append(_failure(job[0], error, standing))
        done = wait(self._flying, seconds, FIRST_COMPLETED).done if self._flying else set()
        for future in [future for future in self._flying if future in done]:
            job, _, dataset = self._flying.pop(future)
            try:
                ended.append(future.result())
            except VariantError as error:
                if isinstance(error, MismatchError) and (
                    dataset is not self._shared.dataset or self._checker.widen()
                ):
                    self._launch(job)
                else:
                    ended.append(_failure(job[0], error, standing))
        return ended, None if standing.anchor else self._checker.anchor

    def _launch(self, job: Job) -> None:
        station = self._station_for(job[1])
        flight = _Flight(job, station, self._shared.dataset)
        self._flying[station.submit(station.measure, *job)] = flight

    def _station_for(self, plan: Plan) -> Station:
        """The one that has or will have the program, so that a source is compiled once."""
        key, flying = plan.program_key, self._flying.values()
        busy = [flight.station for flight in flying]
        holders = [flight.station for flight in flying if flight.job[1].program_key == key]
        holders += [station for station in self._stations if key in station.programs]
        return holders[0] if holders else min(self._stations, key=busy.count)

    def _keep_one_station(self) -> Station:
        busy = [flight.station for flight in self._flying.values()]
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
        checker, station = self._checker, self._keep_one_station()
        checker.anchor, rounds = anchor, Rounds(station, self._shared, jobs)
        result_of(station.submit(station.check_timer))
        station.submit(rounds.compile_ahead)
        try:
            checker.load(fresh)
            # Contexts that are still being torn down would disturb the timings.
            for other in self._stations[1:]:
                other.join()
            while True:
                with suppress(MismatchError):
                    return result_of(station.submit(rounds.run, seconds, False))
                if checker.widen():
                    continue
                if not (fresh and checker.back_to_given_data()):
                    return result_of(station.submit(rounds.run, seconds, True))
                fresh = False
        except MachineError as error:
            raise CltuneError(f"The run-off could not end. {error} Run the search again.") from None
        except (VariantError, UsersCodeError) as error:
            # The user's function may refuse rescaled data, and then gets it as given.
            if isinstance(error, UsersCodeError) and not (fresh and self._shared.setup.given):
                raise
            message = f"The reference failed on the run-off's data: {error}"
            return [Trial(config, "wrong", message) for config, _ in jobs]

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]:
        """What a user should know of the check on these configs, which were right or else wrong."""
        self._keep_one_station()
        checker, plans = self._checker, [plan for _, plan in jobs]
        about = checker.weakness(plans) if right else checker.agreement(plans)
        return [*dict.fromkeys(checker.notes), *filter(None, [about])]


def _failure(config: Config, error: VariantError, standing: Standing) -> Trial:
    if isinstance(error, SignatureError) and not standing.signature_seen:
        raise RequestError(error.message) from None
    prefix = MACHINE_FAULT if isinstance(error, MachineError) else ""
    return Trial(config, error.status, prefix + error.message)
