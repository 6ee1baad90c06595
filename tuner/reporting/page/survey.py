"""Collects what the page shows of a search's trials, in one pass and in bounded memory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tuner.reporting.keeping import Least, Sample
from tuner.reporting.review import has_transfers
from tuner.trial import HOST_PHASES, Config, Status, Trial, Value

# A trial with its place in the search, from 1.
Numbered = tuple[int, Trial]

_MOST_VALUES = 64
_MOST_GROUPS = 500
# A smaller gain is no step of the progress curve.
_STEP = 1.001
_NUMBER = re.compile(r"-?\d[\d.,e+-]*")


class Values:
    """The values that each parameter has in some configs."""

    def __init__(self) -> None:
        self.of: dict[str, set[Value]] = defaultdict(set)

    def add(self, config: Config) -> None:
        for name, value in config.items():
            if len(known := self.of[name]) < _MOST_VALUES:
                known.add(value)

    def lacks(self, name: str, values: set[Value]) -> bool:
        """Whether the parameter is known to have only other values."""
        known = self.of[name]
        return 0 < len(known) < _MOST_VALUES and known.isdisjoint(values)


@dataclass
class Failures:
    first: Trial
    count: int = 0
    values: Values = field(default_factory=Values)

    def add(self, trial: Trial) -> None:
        self.count += 1
        self.values.add(trial.config)


class Survey:
    def __init__(self, trials: Iterable[Trial], most: int) -> None:
        """It keeps `most` trials for the table."""
        self.count, self._most = 0, most
        # The place and the time of each trial that was the fastest so far.
        self.steps: list[tuple[int, float]] = []
        self.worked, self._failed_values = Values(), Values()
        self.by_cause: dict[Status, Failures] = {}
        self.by_message: dict[tuple[Status, str], Failures] = {}
        # For each side and memory strategy, the fastest whole call.
        self.calls: dict[tuple[str, str], Trial] = {}
        self._fastest, self._failed = Least[Numbered](most // 2), Sample[Numbered](most // 4)
        self._any = Sample[Numbered](most)
        for trial in trials:
            self.count += 1
            self._any.add((self.count, trial))
            if trial.right:
                self._add_right(trial)
            else:
                self._add_failed(trial)

    def _add_right(self, trial: Trial) -> None:
        ms = trial.ms()
        self._fastest.offer(ms, (self.count, trial))
        self.worked.add(trial.config)
        if ms * _STEP < (self.steps[-1][1] if self.steps else math.inf):
            self.steps.append((self.count, ms))
        for side in HOST_PHASES if has_transfers(trial) else ():
            if side in trial.config:
                strategy = side, str(trial.config[side])
                if ms < self.calls.setdefault(strategy, trial).ms():
                    self.calls[strategy] = trial

    def _add_failed(self, trial: Trial) -> None:
        self._failed.add((self.count, trial))
        self._failed_values.add(trial.config)
        self.by_cause.setdefault(trial.status, Failures(trial)).add(trial)
        # The numbers tell wrong results apart. Elsewhere they are lines, addresses and the like.
        message = trial.message if trial.status == "wrong" else _NUMBER.sub("0", trial.message)
        key = trial.status, message
        if key in self.by_message or len(self.by_message) < _MOST_GROUPS:
            self.by_message.setdefault(key, Failures(trial)).add(trial)

    def tried(self, name: str) -> set[Value]:
        return self.worked.of[name] | self._failed_values.of[name]

    def shown(self) -> tuple[list[Numbered], int]:
        """Returns the trials for the table, and how many at the start are a fair sample.

        The fastest trials and some failed ones follow those.
        """
        chosen = dict([*self._fastest.items(), *self._failed.items()])
        fair: list[Numbered] = []
        for place, trial in self._any.items():
            if place not in chosen and len(fair) + len(chosen) >= self._most:
                break
            chosen.pop(place, None)
            fair.append((place, trial))
        return [*sorted(fair), *chosen.items()], len(fair)
