"""A user's own figures of a trial, and the cost by which a search ranks trials."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Scope
from tuner.objective import ENERGY, TIMED, deciding_metric
from tuner.space.declarations import ExpressionLike
from tuner.space.problem import Problem
from tuner.store.records import TIMES
from tuner.trial import ENERGY_J, WATTS, Config, Timing, Trial

_MOST_METRICS, _LONGEST_NAME = 32, 64
# The exports use these names for their own figures.
_TAKEN = (*TIMED, ENERGY, "time", "upload", "download")
# A figure's cost is proportional to it, or to its inverse, if it is this far from zero or more.
_TINY = 1e-30


class Metrics:
    def __init__(self, problem: Problem, given: Mapping[str, ExpressionLike]) -> None:
        self.goal = goal = deciding_metric(problem.objective)
        self._expressions, self._fixed = {}, {**problem.context}
        if given:
            self._fixed = {"flops": problem.flops, "bytes": problem.traffic, **self._fixed}
        names = [*problem.choices, *self._fixed, *TIMES, ENERGY_J, WATTS]
        self._of_energy = {ENERGY_J, WATTS}
        if len(given) > _MOST_METRICS:
            raise RequestError(f"There are {len(given)} metrics. Give at most {_MOST_METRICS}.")
        for name, stated in given.items():
            scope = Scope(names, problem.space.constants)
            _check_name(name, [*names, *scope.constants])
            own = self._expressions[name] = scope.expression(f"The metric {name}", stated)
            if "flops" in own.needs and self._fixed["flops"] is None:
                raise RequestError(
                    f"{own.label} uses flops, which {problem.space.name} does not state. "
                    "Give the space flops=, or write the number into the metric."
                )
            if not self._of_energy.isdisjoint(own.needs):
                self._of_energy.add(name)
            names = [*names, name]
        if self.goal not in ("", ENERGY_J, *given):
            raise RequestError(
                f"The objective is the metric {goal!r}, which is not given. "
                f"{suggestion(goal, [ENERGY, *given])} Define it with metrics= (--metric)."
            )
        self.is_by_energy = self.goal in self._of_energy
        self.needs_energy = self.is_by_energy or not self._of_energy.isdisjoint(given)
        self.is_maximised = self._falls_with_waste(problem.baseline)

    def _falls_with_waste(self, config: Config) -> bool:
        """Nobody wants more time or energy. So a figure that falls with them is to be high."""
        joules, timing = 0.37, Timing(0.7, 1.3, 0.9)
        plain = self._values(config, timing, joules)
        if self.is_by_energy:
            wasteful = self._values(config, timing, 2 * joules)
        else:
            wasteful = self._values(config, Timing(1.4, 2.6, 1.8), joules)
        return wasteful.get(self.goal, math.nan) < plain.get(self.goal, math.nan)

    def _values(
        self, config: Config, timing: Timing | Trial, joules: float | None
    ) -> dict[str, float]:
        """Leaves out a metric that needs a missing one, divides by zero or is not finite."""
        measured = {name: getattr(timing, name) for name in TIMES}
        found: dict[str, float] = {}
        if joules is not None:
            found = {ENERGY_J: joules, WATTS: joules / measured["time_ms"] * 1e3}
            if isinstance(timing, Trial) and joules == timing.energy_j:
                # The measured power is better than the one that follows from the time.
                found[WATTS] = timing.metrics.get(WATTS, found[WATTS])
        for name, expression in self._expressions.items():
            known = {**self._fixed, **config, **measured, **found}
            if not known.keys() >= {*expression.needs}:
                continue
            try:
                value = expression(known)
            except RequestError as error:
                if isinstance(error.__cause__, ArithmeticError):
                    continue
                raise
            if not isinstance(value, numbers.Real):
                raise RequestError(f"{expression.label} gives {value!r}. Let it give a number.")
            if math.isfinite(value):
                found[name] = float(value)
        return found

    def added(self, trial: Trial) -> Trial:
        """The trial with its metrics, and with their cost if one of them decides."""
        if not (trial.right and (self._expressions or self.goal)):
            return trial
        metrics = self._values(trial.config, trial, trial.energy_j)
        if self.is_by_energy:
            # Only a run-off has bursts. Until then, the time is the cost.
            rounds = [self._values(trial.config, trial, joules) for joules in trial.bursts_j]
        elif self.goal:
            rounds = [self._values(trial.config, sample, None) for sample in trial.samples]
            rounds = rounds or [metrics]
        else:
            rounds = []
        return replace(trial, metrics=metrics, _costs=tuple(map(self.cost, rounds)))

    def cost(self, metrics: Mapping[str, float]) -> float:
        """A positive number that is lower for a better figure of any sign. Infinite without one."""
        if self.goal not in metrics:
            return math.inf
        scaled = metrics[self.goal] * (-1 if self.is_maximised else 1) / _TINY
        return math.exp(math.asinh(scaled)) * (2 / _TINY if self.is_maximised else _TINY / 2)

    @property
    def notes(self) -> list[str]:
        if self.goal in ("", ENERGY_J):
            return []
        return [f"The aim is the {'highest' if self.is_maximised else 'lowest'} {self.goal}."]


def _check_name(name: str, taken: list[str]) -> None:
    if not (name.isprintable() and 0 < len(name) <= _LONGEST_NAME) or ":" in name:
        raise RequestError(
            f"A metric cannot be called {name!r}. Give it up to {_LONGEST_NAME} plain characters, "
            "with no colon."
        )
    if name in (*taken, *_TAKEN):
        raise RequestError(f"The name {name} is taken. Give the metric another.")
