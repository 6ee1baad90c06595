"""Times several entrants in turn, so that noise affects all alike, and picks one.

`run_rounds` is the loop, and a policy such as `until_decided` says who runs in each round.
`RunOffRounds` drives that loop for plans in a worker.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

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
    costlier,
    energy_front,
    is_settled,
    slower,
    with_interval,
)

E = TypeVar("E")
T = TypeVar("T")

_MOST_ROUNDS, _MOST_BRIEF_ROUNDS = 101, 51
# From this round on, a run-off ends once it is decided. Fewer would too often seem so by chance.
_DECIDING_ROUNDS = 12
# An entrant gets another burst only if no faster one needs this much less energy.
_NEAR_THE_FRONT = 1.06
# A shorter run is affected by whatever ran before it, so it gets a warm-up run.
WARM_UP_BELOW_MS = 20


def run_rounds(
    entrants: Iterable[E],
    run_once: Callable[[E, Sequence[T]], T | None],
    next_round: Callable[[Mapping[E, Sequence[T]]], list[E]],
    turn: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> dict[E, list[T]]:
    """Returns each entrant's samples. Sample `i` of every entrant comes from round `i`.

    `run_once` gets an entrant and its samples so far. If it returns None, that entrant is out.
    `next_round` gets all samples, and returns who runs again. Each round runs inside a `turn`.
    """
    samples: dict[E, list[T]] = {entrant: [] for entrant in entrants}
    running, shuffler = list(samples), random.Random(0)
    while running:
        with turn():
            for entrant in shuffler.sample(running, len(running)):
                if (sample := run_once(entrant, samples[entrant])) is None:
                    del samples[entrant]
                else:
                    samples[entrant].append(sample)
        running = next_round(samples) if samples else []
    return samples


def pick(entrants: Sequence[Trial], margin: float = 1.0) -> Trial:
    """The first entrant that is not clearly behind the leader, by at least the ratio `margin`.

    So list the entrants in the order in which they should win a tie.
    """
    leader = min(entrants, key=lambda trial: trial.cost)
    return next(t for t in entrants if not costlier(t, leader) or t.cost < margin * leader.cost)


def until_decided(deadline: float, samples: Mapping[E, Sequence[Timing]]) -> list[E]:
    """A run-off's policy: close entrants run until more rounds would not change their order."""
    rounds = max(map(len, samples.values()))
    ms = {entrant: _median_ms(own) for entrant, own in samples.items()}
    lead = min(ms.values())
    # Two long runs show that an entrant cannot win, such as a baseline.
    running = [e for e in samples if len(samples[e]) < 2 or not too_slow_to_repeat(ms[e], lead)]
    if rounds < LEAST_ROUNDS:
        return running
    if rounds >= _MOST_ROUNDS or time.monotonic() > deadline:
        return []
    # Drop entrants that are far behind, which leaves more rounds for the close ones.
    running = [e for e in running if len(samples[e]) == rounds and ms[e] <= SLOW_FACTOR * lead]
    # The test takes longer than a round of short kernels, so not every round has it.
    if rounds >= _DECIDING_ROUNDS and rounds % 4 == 0 and _is_decided(samples[e] for e in running):
        return []
    return running


def briefly(seconds: float, samples: Mapping[E, Sequence[Timing]]) -> list[E]:
    """The policy while an application's call waits: an entrant that is behind is soon dropped."""
    rounds = max(map(len, samples.values()))
    ms = {entrant: _median_ms(own) for entrant, own in samples.items() if len(own) == rounds}
    behind = 4 if rounds < 3 else 1.5
    running = [entrant for entrant in ms if ms[entrant] <= behind * min(ms.values())]
    is_late = sum(each.time_ms for own in samples.values() for each in own) > seconds * 1e3
    if len(running) == 1:
        is_over = is_late or rounds >= 3
    else:
        is_over = (is_late and rounds >= LEAST_ROUNDS) or rounds >= _MOST_BRIEF_ROUNDS
    return [] if is_over else running


def _median_ms(samples: Sequence[Timing]) -> float:
    return statistics.median(sample.time_ms for sample in samples)


def _is_decided(samples: Iterable[Sequence[Timing]]) -> bool:
    """Each entrant is clearly behind the leader, or level with it. A tie goes by the kernel."""
    trials = sorted((Trial.timed({}, "ok", own) for own in samples), key=Trial.ms)
    return all(
        slower(trial, trials[0])
        or (is_settled(trial, trials[0]) and is_settled(trial, trials[0], "kernel_ms"))
        for trial in trials[1:]
    )


@dataclass(eq=False)
class _Entrant:
    config: Config
    plan: Plan
    direct: bool = False
    failure: VariantError | None = None
    crashes: int = 0


# The joules of a call and the watts, in one burst.
_Energy = tuple[float, float]


class _CrashError(Exception):
    """The entrant in its arguments has ended the worker, so the rounds must start again."""


class RunOffRounds:
    """Verifies several plans and times them in turn. It runs in the worker's thread."""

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
        self._entrants = [_Entrant(config, plan) for config, plan in jobs]
        self._entrants += [_Entrant(config, plan, direct=True) for config, plan in direct_jobs]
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
        """A value out of bounds raises `MismatchError`, unless the data and bounds are `final`."""
        self._final = final
        while True:
            try:
                trials = self._run_once(seconds)
            except _CrashError as crash:
                self._examine(crash.args[0])
                continue
            return [
                Trial(e.config, e.failure.status, e.failure.message) if e.failure else trials[e]
                for e in self._entrants
            ]

    def _run_once(self, seconds: float) -> dict[_Entrant, Trial]:
        for entrant in self._unfailed():
            self._attempt(entrant, partial(self._worker.verify, entrant.plan, entrant.direct))
        policy = partial(until_decided, time.monotonic() + seconds)
        turn = self._shared.locks.for_whole_machine
        samples = run_rounds(self._unfailed(), self._take_sample, policy, turn)
        trials = {
            entrant: with_interval(self._shared.timed(entrant.config, "ok", own))
            for entrant, own in samples.items()
        }
        if self._checks_reuse:
            self._verify_reuse(trials)
        return self._with_energy(trials, self._meter) if self._meter else trials

    def _unfailed(self) -> list[_Entrant]:
        return [entrant for entrant in self._entrants if not entrant.failure]

    def _take_sample(self, entrant: _Entrant, earlier: Sequence[Timing]) -> Timing | None:
        is_short = bool(earlier) and _median_ms(earlier) < WARM_UP_BELOW_MS
        # A chunked plan gets a warm-up too, because it may have to allocate its buffers again.
        warm_up = is_short or entrant.plan.overlap is not None
        request = Sample(entrant.plan, warm_up, direct=entrant.direct)
        return self._attempt(entrant, partial(self._worker.ask, request))

    def _verify_reuse(self, trials: Mapping[_Entrant, Trial]) -> None:
        """Checks the reuse of buffers for every entrant that could still win."""
        by_time = not figure(self._shared.setup.objective)
        lead, passed = math.inf, set()
        for entrant in sorted(trials, key=lambda each: trials[each].ms()):
            # Plans that differ only in memory strategy have the same key, and need only one check.
            key, ms = fingerprint(entrant.plan.key, entrant.plan.launches), trials[entrant].ms()
            if key in passed or (by_time and ms > SLOW_FACTOR * lead):
                continue
            self._attempt(entrant, partial(self._worker.verify_reuse, entrant.plan))
            if not entrant.failure:
                lead = min(lead, ms)
                passed.add(key)

    def _with_energy(self, trials: Mapping[_Entrant, Trial], meter: Meter) -> dict[_Entrant, Trial]:
        """Every entrant gets a burst. Those near the front get more, as the time allows."""
        deadline = time.monotonic() + self._shared.setup.energy_seconds

        def take_burst(entrant: _Entrant, _: Sequence[_Energy]) -> _Energy | None:
            return self._attempt(entrant, partial(self._burst, entrant, trials[entrant], meter))

        def measured(bursts: Mapping[_Entrant, Sequence[_Energy]]) -> dict[_Entrant, Trial]:
            return {entrant: _with_bursts(trials[entrant], own) for entrant, own in bursts.items()}

        def near_the_front(bursts: Mapping[_Entrant, Sequence[_Energy]]) -> list[_Entrant]:
            if max(map(len, bursts.values())) >= LEAST_ROUNDS:
                return []
            so_far = measured(bursts)
            front = energy_front(so_far.values(), _NEAR_THE_FRONT)
            near = [entrant for entrant, trial in so_far.items() if trial in front]
            near.sort(key=lambda entrant: so_far[entrant].metrics[ENERGY_J])
            return near[: max(int((deadline - time.monotonic()) / meter.burst.seconds), 0)]

        turn = self._shared.locks.for_whole_machine
        return measured(run_rounds(self._unfailed(), take_burst, near_the_front, turn))

    def _burst(self, entrant: _Entrant, timed: Trial, meter: Meter) -> _Energy:
        # The power may vary within a call, so a burst holds at least three.
        request = Sustain(entrant.plan, max(meter.burst.seconds, 3 * timed.ms() / 1e3))
        watts, call_ms = meter.watts_during(partial(self._worker.ask, request))
        return watts * call_ms / 1e3, watts

    def _attempt(self, entrant: _Entrant, step: Callable[[], T]) -> T | None:
        """Returns None if the entrant has failed."""
        try:
            return step()
        except VariantError as error:
            is_in_doubt = error.status == "crash" and not isinstance(error, ResetError)
            if not is_in_doubt:
                self._blame(entrant, error)
            if is_in_doubt or error.tainted:
                raise _CrashError(entrant) from None
            return None

    def _blame(self, entrant: _Entrant, error: VariantError) -> None:
        may_be_in_tolerance = isinstance(error, MismatchError) and not self._final
        if may_be_in_tolerance or isinstance(error, MachineError):
            raise error
        entrant.failure = error

    def _examine(self, suspect: _Entrant) -> None:
        """Runs a crashed entrant alone, because another entrant may have caused the crash."""
        if suspect.failure:
            return
        try:
            self._worker.measure(suspect.config, suspect.plan)
        except VariantError as error:
            self._blame(suspect, error)
        suspect.crashes += 1
        if suspect.failure is None and suspect.crashes > 1:
            # The suspect does not crash alone, so no failure is recorded. But it must not win.
            self._entrants.remove(suspect)


def _with_bursts(trial: Trial, bursts: Sequence[_Energy]) -> Trial:
    joules, watts = zip(*bursts, strict=True)
    metrics = {ENERGY_J: statistics.median(joules), WATTS: statistics.median(watts)}
    return replace(trial, metrics=metrics, bursts_j=joules)
