"""What a range search has measured at each size, and the table of speeds that follows from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tuner.space.domain import Floats
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config, Trial, config_key
from tuner.tuning.request import Options
from tuner.tuning.rule_fit import SpeedTable

# These show a wrong kernel. Other failures only show that a config does not suit one size.
_FAULTY = ("wrong", "crash")


class Candidate(NamedTuple):
    config: Config
    # The sizes at which it won, or at which it is the space's default.
    sizes: set[Size]
    is_default: bool


@dataclass
class Measured:
    """The trials of one size, by config."""

    problem: Problem
    trials: dict[str, Trial] = field(default_factory=dict)

    def of(self, config: Config) -> Trial | None:
        """The trial of a config that may come from another size."""
        fitted = self.problem.adapted(config)
        return self.trials.get(config_key(fitted)) if fitted else None

    def ms(self, trial: Trial | None) -> float:
        """The trials of a size are minutes apart, and their times must still compare.

        On the host's cores, other programs only add time, so the least is taken. A GPU's timer
        sometimes gives a short kernel half its usual time, so there it is the median.
        """
        if trial and trial.samples and self.problem.device.shares_host:
            return min(sample.time_ms for sample in trial.samples)
        return trial.ms() if trial else np.inf


class RangeState:
    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options = problem, options
        self.sizes: dict[Size, Measured] = {}
        self._defaults: dict[str, Candidate] = {}
        self._faulty: set[tuple[object, ...]] = set()

    def add(self, size: Size, trials: Iterable[Trial]) -> Measured:
        known = self.sizes[size] = self.sizes.get(size) or Measured(self._problem.at(size))
        for trial in trials:
            known.trials[config_key(trial.config)] = trial
            if trial.status in _FAULTY:
                self._faulty.add(self._kernel(trial.config))
        return known

    def add_defaults(self, sizes: Iterable[Size]) -> None:
        for problem in map(self._problem.at, sizes):
            for config in self._fitted(problem, [problem.default]):
                own = self._defaults.setdefault(config_key(config), Candidate(config, set(), True))
                own.sizes.add(problem.size)

    def untried(self, size: Size, configs: Iterable[Config | None]) -> list[Config]:
        known = self.sizes[size]
        fitted = self._fitted(known.problem, configs)
        return [config for config in fitted if config_key(config) not in known.trials]

    def _allowed(self, problem: Problem) -> Mapping[str, Sequence[object]]:
        return problem.narrowed_choices(self._options.set or {}, self._options.memory)

    def _fitted(self, problem: Problem, configs: Iterable[Config | None]) -> list[Config]:
        """Gives each config the values that were asked for, and keeps the feasible ones."""
        allowed, fitted = self._allowed(problem), {}
        for config in filter(None, map(problem.adapted, filter(None, configs))):
            within = {
                name: v if v in allowed[name] else allowed[name][0] for name, v in config.items()
            }
            if own := problem.from_stored(within):
                fitted[config_key(own)] = own
        return list(fitted.values())

    def _kernel(self, config: Config) -> tuple[object, ...]:
        return tuple(config.get(name) for name in self._problem.space.params)

    def best(self, size: Size) -> Trial | None:
        """A kernel that was wrong at one size never wins at another."""
        known = self.sizes[size]
        allowed = self._allowed(known.problem).items()
        eligible = (
            trial
            for trial in known.trials.values()
            if trial.right
            and self._kernel(trial.config) not in self._faulty
            and all(trial.config.get(name) in values for name, values in allowed)
        )
        return min(eligible, key=known.ms, default=None)

    def candidates(self) -> list[Candidate]:
        """The configs that a rule may use: each size's winner, and the defaults."""
        winners: dict[str, Candidate] = {}
        for size in self.sizes:
            if best := self.best(size):
                own = winners.setdefault(
                    config_key(best.config), Candidate(best.config, set(), False)
                )
                own.sizes.add(size)
        every = (winners | self._defaults).values()
        return [each for each in every if self._kernel(each.config) not in self._faulty]

    def shares(self, size: Size, configs: Iterable[Config]) -> list[float]:
        """Each config's share of the best speed at this size, as `SpeedTable.shares` holds it."""
        known, shares = self.sizes[size], []
        least_ms = known.ms(self.best(size))
        for config in map(known.problem.adapted, configs):
            trial = known.trials.get(config_key(config)) if config else None
            shares.append(np.nan if config and not trial else min(least_ms / known.ms(trial), 1))
        return shares

    def _default_shares(self, sizes: Sequence[Size]) -> Floats | None:
        """None unless the default at each size is right, and has the values that were asked for."""
        shares: list[float] = []
        for size in sizes:
            problem = self.sizes[size].problem
            if default := problem.default:
                is_allowed = self._fitted(problem, [default]) == [default]
                if not is_allowed or self._kernel(default) in self._faulty:
                    return None
            shares += self.shares(size, [default]) if default else [0]
        return np.array(shares) if any(shares) else None

    def table(self, sizes: Sequence[Size], counts: Mapping[Size, int]) -> SpeedTable | None:
        """`sizes` stand for the range, unless `counts` lists the very sizes that matter."""
        measured, candidates = [size for size in self.sizes if self.best(size)], self.candidates()
        if not measured:
            return None
        configs = [each.config for each in candidates]
        return SpeedTable(
            measured,
            configs,
            np.array([self.shares(size, configs) for size in measured]),
            # The root keeps a size that is seldom called from counting for nothing.
            np.sqrt([float(counts.get(size, 1)) for size in measured]),
            [set() if each.is_default else each.sizes for each in candidates],
            [] if counts else [size for size in sizes if size not in self.sizes],
            self._default_shares(measured),
        )
