"""Ranks configs by how they do across several devices' searches."""

import math
from collections.abc import Sequence
from itertools import islice

from tuner.store.records import RECENT_TRIALS, Candidate, StoredSearch
from tuner.trial import Config, Trial

_NOMINEES = 8
# An untried config is taken for the most similar tried one, less this for each other value.
_DOUBT = 0.9


def ranked(searches: Sequence[StoredSearch]) -> list[tuple[StoredSearch, Candidate]]:
    """Each search's best few, by the product of their shares of each device's best speed."""
    tried = [_shares(search.trials(RECENT_TRIALS)) for search in searches]
    nominees = [(s, candidate) for s in searches for candidate in islice(s.candidates(), _NOMINEES)]
    return sorted(
        nominees, key=lambda each: -math.prod(_share(each[1].trial.config, own) for own in tried)
    )


def _shares(trials: Sequence[Trial]) -> list[tuple[Config, float]]:
    """Of the whole call and of the kernel, since transfers can hide a kernel in their noise."""
    costs = [math.sqrt(trial.ms() * trial.ms("kernel_ms")) for trial in trials]
    least = min(costs, default=math.inf)
    pairs = zip(trials, costs, strict=True)
    return [(trial.config, least / cost if trial.right else 0.0) for trial, cost in pairs]


def _share(config: Config, tried: Sequence[tuple[Config, float]]) -> float:
    items = config.items()
    apart = [
        len(config) - sum(other.get(name) == value for name, value in items) for other, _ in tried
    ]
    fewest = min(apart, default=0)
    alike = [share for (_, share), count in zip(tried, apart, strict=True) if count == fewest]
    return _DOUBT**fewest * sum(alike) / len(alike) if alike else 1.0
