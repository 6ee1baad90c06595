"""The rounds of a run-off, in which one worker verifies and times several plans in turn."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from tuner.errors import MachineError, MismatchError, ResetError, VariantError
from tuner.measure.client import SharedState, WorkerThread
from tuner.measure.energy import Meter
from tuner.measure.setup import SLOW_FACTOR, Job, too_slow_to_repeat
from tuner.measure.worker import Sample, Sustain
from tuner.objective import figure
from tuner.space.fingerprint import fingerprint
from tuner.space.plan import Plan
from tuner.trial import (
    ENERGY_J,
    LEAST_ROUNDS,
    WATTS,
    Config,
    Timing,
    Trial,
    config_key,
    energy_front,
    is_settled,
    slower,
)

_MOST_ROUNDS = 101
# From this round on, a run-off ends once it is decided. Fewer would too often seem so by chance.
_DECIDING_ROUNDS = 12
# An entrant gets another burst only if no faster one needs this much less energy.
_NEAR_THE_FRONT = 1.06
# A shorter run is affected by whatever ran before it, so it gets a warm-up run.
_WARM_UP_BELOW_MS = 20


@dataclass(eq=False)
class _Entrant:
    config: Config
    plan: Plan
    direct: bool = False
    samples: list[Timing] = field(default_factory=list)
    # The joules of a call and the watts, in each burst.
    bursts: list[tuple[float, float]] = field(default_factory=list)
    failure: VariantError | None = None
    crashes: int = 0

    @property
    def median_ms(self) -> float:
        return statistics.median(sample.time_ms for sample in self.samples) if self.samples else 0


class _WorkerLostError(Exception):
    pass


class RunOffRounds:
    """Times several plans in turn, so that noise affects all alike. Runs in the worker's thread."""

    def __init__(
        self,
        worker: WorkerThread,
        shared: SharedState,
        jobs: Sequence[Job],
        direct_jobs: Sequence[Job] = (),
        meter: Meter | None = None,
    ) -> None:
        """`direct_jobs` run on direct arrays. Their kernel must have passed a run-off."""
        self._worker, self._shared, self._meter = worker, shared, meter
        # Only if the time decides can a slow entrant be left out.
        self._by_time = not figure(shared.setup.objective)
        self._entrants = [_Entrant(*job) for job in jobs]
        self._entrants += [_Entrant(*job, direct=True) for job in direct_jobs]
        self._checks_reuse = not direct_jobs

    def compile_ahead(self) -> None:
        # Ignore a failure here. It happens again in `run`, which records it.
        with suppress(VariantError):
            for entrant in self._entrants:
                self._worker.compile(entrant.plan)

    def fail(self, errors: Mapping[str, VariantError]) -> None:
        """Records failures from outside the rounds, by `config_key`."""
        for entrant in self._entrants:
            entrant.failure = errors.get(config_key(entrant.config))

    def run(self, seconds: float, final: bool) -> list[Trial]:
        """Sample `i` of every trial comes from round `i`.

        A value out of bounds raises `MismatchError`, unless the data and its bounds are `final`.
        """
        self._final = final
        while True:
            try:
                for entrant in self._unfailed():
                    verify = partial(self._worker.verify, entrant.plan, entrant.direct)
                    self._attempt(entrant, verify)
                self._sample(time.monotonic() + seconds)
                if self._checks_reuse:
                    self._verify_reuse()
                if self._meter:
                    self._measure_energy(self._meter)
                break
            except _WorkerLostError as lost:
                self._examine(lost.args[0])
        return [*map(self._trial, self._entrants)]

    def _trial(self, entrant: _Entrant) -> Trial:
        if entrant.failure:
            return Trial(entrant.config, entrant.failure.status, entrant.failure.message)
        trial = self._shared.timed(entrant.config, "ok", entrant.samples)
        if not entrant.bursts:
            return trial
        joules, watts = zip(*entrant.bursts, strict=True)
        measured = {ENERGY_J: statistics.median(joules), WATTS: statistics.median(watts)}
        return replace(trial, metrics=measured, bursts_j=joules)

    def _examine(self, suspect: _Entrant) -> None:
        """Runs a crashed entrant alone, because another entrant may have caused the crash."""
        if suspect.failure is None:
            try:
                self._worker.measure(suspect.config, suspect.plan)
            except VariantError as error:
                self._blame(suspect, error)
            suspect.crashes += 1
            if suspect.failure is None and suspect.crashes > 1:
                # It does not crash alone, so it is not recorded as failed. But it must not win.
                self._entrants.remove(suspect)

    def _unfailed(self) -> list[_Entrant]:
        return [entrant for entrant in self._entrants if not entrant.failure]

    def _contenders(self) -> list[_Entrant]:
        """Leaves out entrants whose long runs show that they cannot win, such as a baseline."""
        unfailed = self._unfailed()
        lead = min((entrant.median_ms for entrant in unfailed), default=0)
        return [
            e for e in unfailed if len(e.samples) < 2 or not too_slow_to_repeat(e.median_ms, lead)
        ]

    def _verify_reuse(self) -> None:
        """Checks the reuse of buffers for every entrant that could still win."""
        lead, passed = math.inf, set()
        for entrant in sorted(self._unfailed(), key=lambda each: each.median_ms):
            # Plans that differ only in memory strategy have the same key, and need only one check.
            key = fingerprint(entrant.plan.key, entrant.plan.launches)
            could_win = entrant.median_ms <= SLOW_FACTOR * lead or not self._by_time
            if could_win and key not in passed:
                self._attempt(entrant, partial(self._worker.verify_reuse, entrant.plan))
                if not entrant.failure:
                    lead = min(lead, entrant.median_ms)
                    passed.add(key)

    def _sample(self, deadline: float) -> None:
        for entrant in self._entrants:
            entrant.samples.clear()
        shuffler = random.Random(0)
        for number in range(_MOST_ROUNDS):
            running = self._contenders()
            if number >= LEAST_ROUNDS:
                if time.monotonic() > deadline or not running:
                    break
                # Drop entrants that are far behind, which leaves more rounds for the close ones.
                lead = min(entrant.median_ms for entrant in running)
                running = [
                    e
                    for e in running
                    if len(e.samples) == number and e.median_ms <= SLOW_FACTOR * lead
                ]
                # The test takes longer than a round of short kernels, so not every round has it.
                if number >= _DECIDING_ROUNDS and number % 4 == 0 and self._is_decided(running):
                    break
            with self._shared.locks.for_whole_machine():
                for entrant in shuffler.sample(running, len(running)):
                    self._attempt(entrant, partial(self._take_sample, entrant))

    def _is_decided(self, running: Sequence[_Entrant]) -> bool:
        """Each entrant is clearly behind the leader, or level with it. A tie goes by the kernel."""
        trials = sorted(map(self._trial, running), key=Trial.ms)
        return all(
            slower(trial, trials[0])
            or (is_settled(trial, trials[0]) and is_settled(trial, trials[0], "kernel_ms"))
            for trial in trials[1:]
        )

    def _measure_energy(self, meter: Meter) -> None:
        """Every entrant gets a burst. Those near the front get more, as the time allows."""
        deadline = time.monotonic() + self._shared.setup.energy_seconds
        running, shuffler = self._unfailed(), random.Random(0)
        for entrant in running:
            entrant.bursts.clear()
        for _ in range(LEAST_ROUNDS):
            with self._shared.locks.for_whole_machine():
                for entrant in shuffler.sample(running, len(running)):
                    self._attempt(entrant, partial(self._take_burst, entrant, meter))
            entrants = {config_key(each.config): each for each in self._unfailed()}
            near = energy_front(map(self._trial, entrants.values()), _NEAR_THE_FRONT)
            near.sort(key=lambda trial: trial.metrics[ENERGY_J])
            room = max(int((deadline - time.monotonic()) / meter.burst_seconds), 0)
            running = [entrants[config_key(trial.config)] for trial in near[:room]]
            if not running:
                break

    def _take_burst(self, entrant: _Entrant, meter: Meter) -> None:
        # The power may vary within a call, so a burst holds at least three.
        request = Sustain(entrant.plan, max(meter.burst_seconds, 3 * entrant.median_ms / 1e3))
        watts, call_ms = meter.watts_during(partial(self._worker.ask, request))
        entrant.bursts.append((watts * call_ms / 1e3, watts))

    def _take_sample(self, entrant: _Entrant) -> None:
        # A chunked plan gets a warm-up too, because it may have to allocate its buffers again.
        short = bool(entrant.samples) and entrant.median_ms < _WARM_UP_BELOW_MS
        warm_up = short or entrant.plan.overlap is not None
        request = Sample(entrant.plan, warm_up, direct=entrant.direct)
        entrant.samples.append(self._worker.ask(request))

    def _attempt(self, entrant: _Entrant, step: Callable[[], None]) -> None:
        try:
            step()
        except VariantError as error:
            if error.status != "crash" or isinstance(error, ResetError):
                self._blame(entrant, error)
            if error.tainted:
                raise _WorkerLostError(entrant) from None

    def _blame(self, entrant: _Entrant, error: VariantError) -> None:
        if isinstance(error, MachineError) or (
            isinstance(error, MismatchError) and not self._final
        ):
            raise error
        entrant.failure = error
