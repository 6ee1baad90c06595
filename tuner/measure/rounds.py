"""Times several plans in turn, so that drift and noise fall on all of them alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tuner.errors import MachineError, MismatchError, VariantError
from tuner.measure.limits import HOPELESS, tedious
from tuner.measure.setup import Job
from tuner.measure.station import Shared, Station
from tuner.space.fingerprint import fingerprint
from tuner.space.plan import Plan
from tuner.trial import Config, Timing, Trial

# The fewest samples whose extremes enclose the median with 95% confidence.
LEAST_ROUNDS = 6
_MOST_ROUNDS = 101
# Runs shorter than this feel what ran before them.
_WARM_UP_BELOW_MS = 20


@dataclass(eq=False)
class _Entrant:
    config: Config
    plan: Plan
    samples: list[Timing] = field(default_factory=list)
    failure: VariantError | None = None
    crashes: int = 0

    @property
    def median_ms(self) -> float:
        return statistics.median(sample.time_ms for sample in self.samples) if self.samples else 0


class _WorkerLostError(Exception):
    pass


class Rounds:
    """Runs in the station's thread."""

    def __init__(self, station: Station, shared: Shared, plans: Sequence[Job]) -> None:
        self._station, self._shared = station, shared
        self._entrants = [_Entrant(config, plan) for config, plan in plans]

    def compile_ahead(self) -> None:
        # A failure comes up again in `run`, which gives the blame.
        with suppress(VariantError):
            for entrant in self._entrants:
                self._station.compile(entrant.plan)

    def run(self, seconds: float, final: bool) -> list[Trial]:
        """Sample `i` of every trial comes from round `i`.

        Unless the data and its bounds are `final`, a value out of bounds raises `MismatchError`.
        """
        self._final = final
        while True:
            try:
                for entrant in self._standing():
                    self._attempt(entrant, partial(self._station.verify, entrant.plan))
                self._sample(time.monotonic() + seconds)
                self._verify_reuse()
                break
            except _WorkerLostError as lost:
                self._examine(lost.args[0])
        return [
            Trial(each.config, each.failure.status, each.failure.message)
            if each.failure
            else self._shared.timed(each.config, "ok", each.samples)
            for each in self._entrants
        ]

    def _examine(self, suspect: _Entrant) -> None:
        """Another entrant may have done the damage, so a crash must happen again alone."""
        if suspect.failure is None:
            try:
                self._station.measure(suspect.config, suspect.plan)
            except VariantError as error:
                self._blame(suspect, error)
            suspect.crashes += 1
            if suspect.failure is None and suspect.crashes > 1:
                # Not to blame, and not to be trusted either.
                self._entrants.remove(suspect)

    def _standing(self) -> list[_Entrant]:
        return [entrant for entrant in self._entrants if not entrant.failure]

    def _contenders(self) -> list[_Entrant]:
        """Without those whose long runs have shown that they cannot win, such as a baseline."""
        standing = self._standing()
        lead = min((entrant.median_ms for entrant in standing), default=0)
        return [e for e in standing if len(e.samples) < 2 or not tedious(e.median_ms, lead)]

    def _verify_reuse(self) -> None:
        """For all that could win, whichever of the faster ones fail here."""
        lead, passed = math.inf, set()
        for entrant in sorted(self._standing(), key=lambda each: each.median_ms):
            # Plans that differ only in the host's work have one key.
            key = fingerprint(entrant.plan.key, entrant.plan.launches)
            if entrant.median_ms <= HOPELESS * lead and key not in passed:
                self._attempt(entrant, partial(self._station.verify_reuse, entrant.plan))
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
                # One that is far behind would use up the time that the close ones need.
                lead = min(entrant.median_ms for entrant in running)
                running = [
                    e
                    for e in running
                    if len(e.samples) == number and e.median_ms <= HOPELESS * lead
                ]
            with self._shared.gate.in_silence():
                for entrant in shuffler.sample(running, len(running)):
                    self._attempt(entrant, partial(self._take_sample, entrant))

    def _take_sample(self, entrant: _Entrant) -> None:
        # The lanes of an overlap keep the buffers of few plans, so it may have to allocate.
        short = bool(entrant.samples) and entrant.median_ms < _WARM_UP_BELOW_MS
        warm_up = short or entrant.plan.overlap is not None
        entrant.samples.append(self._station.ask("run", entrant.plan, warm_up))

    def _attempt(self, entrant: _Entrant, step: Callable[[], None]) -> None:
        try:
            step()
        except VariantError as error:
            if error.status != "crash":
                self._blame(entrant, error)
            if error.tainted:
                raise _WorkerLostError(entrant) from None

    def _blame(self, entrant: _Entrant, error: VariantError) -> None:
        if isinstance(error, MachineError) or (
            isinstance(error, MismatchError) and not self._final
        ):
            raise error
        entrant.failure = error
