"""A live device as the search sees it: configs in, trials out."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from types import TracebackType
from typing import Self

from tuner.errors import RequestError, SignatureError, VariantError
from tuner.measure.arena import Arena
from tuner.measure.clock import Clock
from tuner.measure.gate import Gate
from tuner.measure.rounds import Rounds
from tuner.measure.station import Shared, Station
from tuner.measure.workload import Workload
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.trial import Config, Trial

# How long trials in flight may go on after the deadline.
_GRACE_SECONDS = 0.5


class Bench:
    """Workers compile side by side. Each then runs what it compiled, and one at a time times.

    No binary passes between processes: NVIDIA's would be compiled again by the receiver, and
    PoCL's would not be the code that an application gets from the source.
    """

    def __init__(
        self,
        problem: Problem,
        inputs: Arrays,
        clock: Clock,
        *,
        workers: int,
        timeout: float,
        seed: int | None,
    ) -> None:
        self._problem, self._arena = problem, Arena()
        self._shared = Shared(problem, Gate(problem.device), clock, self._arena.descriptor, timeout)
        self._stations = [Station(self._shared) for _ in range(workers)]
        self.workload = Workload(problem, inputs, self._arena, seed)
        self._signature_seen = False
        # The config whose output stands in for a missing reference.
        self.anchor: Config | None = None

    def __enter__(self) -> Self:
        # A GPU's contexts take seconds to create, so this comes before all else.
        for station in self._stations:
            station.submit(station.start)
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        self._shared.gate.closed.set()
        for station in self._stations:
            station.stop()
        for station in self._stations:
            station.join()
        self._arena.close()

    def start(self, best_ms: float) -> None:
        """Computes the reference, and hands the data to the workers."""
        self._shared.best_ms = best_ms
        self.load(fresh=False)
        for station in self._stations if self.has_reference else ():
            station.submit(station.load)

    def load(self, fresh: bool) -> None:
        with self._shared.gate.on_host(), self._shared.clock.spend("reference"):
            self._shared.dataset = self.workload.dataset(fresh)
        if self.anchor is not None and not self.has_reference:
            self.take_reference_from(self.anchor)

    @property
    def has_reference(self) -> bool:
        return bool(self._shared.dataset and self._shared.dataset.bounds)

    def take_reference_from(self, config: Config) -> None:
        assert self._shared.dataset
        station = self._stations[0]
        outputs = station.submit(station.capture, self._problem.plan(config)).result()
        self._shared.dataset = self.workload.with_bounds(self._shared.dataset, outputs)
        self.anchor = config

    def verify(self, config: Config) -> None:
        """Raises `VariantError` unless the config is right, on the device and from the host."""
        station = self._stations[0]
        self.load(fresh=False)
        if not self.has_reference:
            self.take_reference_from(self._problem.baseline)
        station.submit(station.verify, self._problem.plan(config)).result()

    def trials(
        self, propose: Callable[[int], list[Config]], deadline: Callable[[], float]
    ) -> Iterator[Trial]:
        """Measures what `propose` gives, until it gives nothing or the deadline has passed."""
        # The first config runs alone: it shows mistakes in the space, and sets the pace.
        while configs := propose(1):
            yield self._first(configs[0])
            if self.has_reference or time.monotonic() > deadline():
                break
        flying: dict[Future[Trial], tuple[Config, Plan, Station]] = {}
        exhausted = not configs
        while True:
            # Where the host's cores are the device, proposing would disturb a timing too.
            may_propose = not (flying and self._problem.device.shares_host)
            free = len(self._stations) - len(flying)
            if free and may_propose and not exhausted and time.monotonic() < deadline():
                with self._shared.gate.on_host():
                    plans = [(config, self._problem.plan(config)) for config in propose(free)]
                exhausted = not plans
                for config, plan in plans:
                    station = self._station_for(plan, [job[1:] for job in flying.values()])
                    flying[station.submit(station.measure, config, plan)] = (config, plan, station)
            left = deadline() + _GRACE_SECONDS - time.monotonic()
            if not flying or left <= 0:
                break
            for future in wait(flying, min(left, 1), FIRST_COMPLETED).done:
                yield self._outcome(flying.pop(future)[0], future)
        self._keep_one_station([station for _, _, station in flying.values()])

    def _first(self, config: Config) -> Trial:
        station = self._stations[0]
        if not self.has_reference:
            try:
                self.take_reference_from(config)
            except VariantError as error:
                return self._failure(config, error)
        return self._outcome(
            config, station.submit(station.measure, config, self._problem.plan(config))
        )

    def _station_for(self, plan: Plan, flying: Sequence[tuple[Plan, Station]]) -> Station:
        """The one that has or will have the program, so that a source is compiled once."""
        key = plan.program_key
        busy = [station for _, station in flying]
        holders = [station for other, station in flying if other.program_key == key]
        holders += [station for station in self._stations if key in station.programs]
        return holders[0] if holders else min(self._stations, key=busy.count)

    def _outcome(self, config: Config, future: Future[Trial]) -> Trial:
        try:
            trial = future.result()
        except VariantError as error:
            return self._failure(config, error)
        self._signature_seen = True
        self._shared.best_ms = min(self._shared.best_ms, trial.ms())
        return trial

    def _failure(self, config: Config, error: VariantError) -> Trial:
        if isinstance(error, SignatureError) and not self._signature_seen:
            raise RequestError(error.message) from None
        self._signature_seen |= error.status != "compile_error"
        return Trial(config, error.status, error.message)

    def _keep_one_station(self, busy: Sequence[Station]) -> None:
        idle = [station for station in self._stations if station not in busy]
        kept = max(idle, key=lambda s: len(s.programs)) if idle else Station(self._shared)
        others = [station for station in self._stations if station is not kept]
        self._stations = [kept, *others]
        for station in others:
            station.stop()

    def run_off(self, configs: Sequence[Config], seconds: float, fresh: bool) -> list[Trial]:
        """Verifies the configs on new data, and times them in turn in one worker."""
        station = self._stations[0]
        rounds = Rounds(station, self._shared.gate, [(c, self._problem.plan(c)) for c in configs])
        station.submit(rounds.compile_ahead)
        try:
            self.load(fresh)
        except VariantError as error:
            message = f"The config that serves as the reference failed: {error}"
            return [Trial(config, "wrong", message) for config in configs]
        # Contexts that are still being torn down would disturb the timings.
        for other in self._stations[1:]:
            other.join()
        return station.submit(rounds.run, seconds).result()
