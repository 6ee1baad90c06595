"""How many trials a search may run, and how it divides its time."""

import math
import time

from tuner.measure.setup import Clock

DEFAULT_SECONDS = 60.0
FINALISTS = 5


class Budget:
    """`seconds` covers the whole search, so the run-off's share is set aside from it."""

    def __init__(self, trials: int | None, seconds: float | None, clock: Clock) -> None:
        self.stated = trials is not None or seconds is not None
        self.trials = trials
        self.seconds = seconds if self.stated else DEFAULT_SECONDS
        self._clock = clock

    @property
    def elapsed(self) -> float:
        return self._clock.elapsed

    @property
    def run_off_seconds(self) -> float:
        """For the timed rounds alone."""
        return min(max((self.seconds or self._clock.elapsed) * 0.06, 0.3), 10)

    def deadline(self) -> float:
        """When the last trial may start, on the monotonic clock."""
        if self.seconds is None:
            return math.inf
        seconds, counts = self._clock.seconds, self._clock.counts
        trials = max(counts["compiling"], 1)
        # The entrants are compiled and verified again, while the reference is computed again.
        each = (seconds["compiling"] + seconds["verifying"]) / trials
        reference = (seconds["reference"] + seconds["tolerance"]) / max(counts["reference"], 1)
        set_aside = max(reference, (FINALISTS + 1) * each) + self.run_off_seconds
        left = self.seconds - min(set_aside, 0.4 * self.seconds) - self._clock.elapsed
        return time.monotonic() + left

    def seconds_left(self, done: int) -> float | None:
        """An estimate, by whichever limit will be reached first."""
        elapsed = self._clock.elapsed
        estimates = [] if self.seconds is None else [max(self.seconds - elapsed, 0)]
        if self.trials is not None and done:
            estimates.append((self.trials - done) * elapsed / done + self.run_off_seconds)
        return min(estimates, default=None)
