"""Which parameters matter: an analysis of variance of the logarithm of time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.report.comparison import Importance
from tuner.trial import HOST_PHASES, Trial, Value

_MOST_TRIALS = 50_000
_MOST_LEVELS = 16
# With fewer trials than this beyond the model's own terms, it would fit noise.
_SPARE_TRIALS = 10


def importance(trials: Sequence[Trial], names: Sequence[str]) -> Importance:
    """Each value gets a factor of its own, by least squares.

    A search changes several parameters at once. So what the fit explains is divided by what it
    loses without each, and one that only went along with another gets nothing.
    """
    right = [trial for trial in trials if trial.right]
    if len(right) > _MOST_TRIALS:
        right = [right[i] for i in np.random.default_rng(0).permutation(len(right))[:_MOST_TRIALS]]
    count = len(right)
    levels = {name: _levels([trial.config.get(name, "") for trial in right]) for name in names}
    blocks = {name: np.eye(own.max() + 1)[own, 1:] for name, own in levels.items() if own.any()}
    logs = np.log([trial.ms() for trial in right])
    if not blocks or not np.ptp(logs):
        return Importance({}, None, count)
    terms = np.hstack(list(blocks.values()))
    terms -= terms.mean(axis=0)
    logs -= logs.mean()
    gram, moments, total = terms.T @ terms, terms.T @ logs, float(logs @ logs)
    owners = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])

    def fit(kept: NDArray[np.bool_]) -> tuple[float, int]:
        weights, _, rank, _ = np.linalg.lstsq(gram[np.ix_(kept, kept)], moments[kept], rcond=1e-10)
        return float(weights @ moments[kept]), int(rank)

    whole, rank = fit(np.ones(len(owners), bool))
    if (spare := count - 1 - rank) < _SPARE_TRIALS:
        return Importance({}, None, count)
    # Any term explains this much by chance.
    noise = (total - whole) / spare

    def loss(*dropped: str) -> float:
        without, smaller = fit(~np.isin(owners, dropped))
        return max(whole - without - (rank - smaller) * noise, 0)

    losses = {name: loss(name) for name in blocks}
    if losses.keys() >= HOST_PHASES.keys():
        # A search mostly changes both strategies at once, so each would stand in for the other.
        common = max(loss(*HOST_PHASES) - sum(losses[side] for side in HOST_PHASES), 0)
        losses |= {side: losses[side] + common / 2 for side in HOST_PHASES}
    explained = max(whole - rank * noise, 0) / total
    # Where parameters never changed apart, rounding must not decide between them.
    scale = explained / max(sum(losses.values()), 0.01 * total)
    return Importance({name: lost * scale for name, lost in losses.items()}, explained, count)


def _levels(values: Sequence[Value]) -> NDArray[np.int_]:
    """Neighbouring values share a level where there are many."""
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    count = min(len(distinct), _MOST_LEVELS)
    level = {value: place * count // len(distinct) for place, value in enumerate(distinct)}
    return np.array([level[value] for value in values], int)
