"""How much each parameter matters, from a fit to a search's trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tuner.trial import HOST_PHASES, Trial, Value, value_order

_MOST_LEVELS = 16
# The fit needs this many more trials than it has terms, or it would fit noise.
_SPARE_TRIALS = 10
_SINGULAR = 1e-10


@dataclass(frozen=True)
class Importance:
    """Each parameter's share of the variance of log time. Empty if there are too few trials."""

    shares: dict[str, float]
    explained: float | None
    trials: int


class Fit:
    """Fits the logarithm of time by least squares, with one term for each value of a parameter."""

    def __init__(self, trials: Sequence[Trial], names: Sequence[str]) -> None:
        right = [trial for trial in trials if trial.right]
        self._count = len(right)
        # The variance that any term explains by chance. None if there are too few trials.
        self._noise: float | None = None
        values = {name: [trial.config.get(name, "") for trial in right] for name in names}
        self._levels = {name: _levels(own) for name, own in values.items() if len({*own}) > 1}
        logs = np.log([trial.ms() for trial in right])
        if not self._levels or not np.ptp(logs):
            return
        blocks = [
            np.eye(max(level.values()) + 1)[[level[value] for value in values[name]], 1:]
            for name, level in self._levels.items()
        ]
        terms = np.hstack(blocks)
        terms -= terms.mean(axis=0)
        logs -= logs.mean()
        self._gram, self._moments, self._total = terms.T @ terms, terms.T @ logs, float(logs @ logs)
        self._owners = np.repeat(list(self._levels), [block.shape[1] for block in blocks])
        self._whole, self._rank = self._explained(np.ones(len(self._owners), bool))
        if (spare := self._count - 1 - self._rank) >= _SPARE_TRIALS:
            self._noise = max(self._total - self._whole, 0) / spare

    def _explained(self, kept: NDArray[np.bool_]) -> tuple[float, int]:
        moments = self._moments[kept]
        weights, _, rank, _ = np.linalg.lstsq(self._gram[np.ix_(kept, kept)], moments, _SINGULAR)
        return float(weights @ moments), int(rank)

    @cached_property
    def importance(self) -> Importance:
        """A parameter's importance is how much worse the fit gets without it.

        A search changes several parameters at once, and one that only changed along with another
        gets nothing.
        """
        if (noise := self._noise) is None:
            return Importance({}, None, self._count)

        def loss(*dropped: str) -> float:
            without, smaller = self._explained(~np.isin(self._owners, dropped))
            return max(self._whole - without - (self._rank - smaller) * noise, 0)

        losses = {name: loss(name) for name in self._levels}
        if losses.keys() >= HOST_PHASES.keys():
            # A search usually changes both strategies at once. They share their joint part.
            common = max(loss(*HOST_PHASES) - sum(losses[side] for side in HOST_PHASES), 0)
            losses |= {side: losses[side] + common / 2 for side in HOST_PHASES}
        explained = max(self._whole - self._rank * noise, 0) / self._total
        # The minimum keeps rounding errors from ranking parameters that always changed together.
        scale = explained / max(sum(losses.values()), 0.01 * self._total)
        return Importance({name: x * scale for name, x in losses.items()}, explained, self._count)

    def cost(self, name: str, best: Value, other: Value) -> float | None:
        """The share of the speed that `other` loses against `best`, or 0 within the fit's noise.

        None if the trials do not tell, as when the parameter only changed along with another.
        """
        level = self._levels.get(name, {})
        if self._noise is None or best not in level or other not in level:
            return None
        signs = np.zeros(max(level.values()) + 1)
        signs[level[other]] += 1
        signs[level[best]] -= 1
        contrast = np.zeros(len(self._owners))
        contrast[self._owners == name] = signs[1:]
        solved = np.linalg.lstsq(self._gram, contrast, _SINGULAR)[0]
        if not np.allclose(self._gram @ solved, contrast, atol=1e-6):
            return None
        log_ratio, error = solved @ self._moments, math.sqrt(self._noise * abs(solved @ contrast))
        return 1 - math.exp(-log_ratio) if log_ratio > 2 * error else 0.0


def _levels(values: Sequence[Value]) -> dict[Value, int]:
    """Numbers the distinct values. If there are many, neighbouring values share a number."""
    distinct = sorted(set(values), key=value_order)
    count = min(len(distinct), _MOST_LEVELS)
    return {value: place * count // len(distinct) for place, value in enumerate(distinct)}
