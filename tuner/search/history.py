"""Other searches of the same space, as guesses at how fast each kernel is."""

from collections.abc import Sequence

import numpy as np

from tuner.search.features import Features, Floats
from tuner.search.gaussian import Process
from tuner.space.domain import Domain, Rows, among, distinct, row_keys
from tuner.trial import Trial

_FITTED_TRIALS = 150
_FAVOURITES = 40
# Too few trials to tell a pattern from noise.
_JUDGED_FROM = 20


class Source:
    """One other search: its share of its own best speed, measured or else predicted."""

    def __init__(self, speeds: dict[tuple[int, ...], float], features: Features) -> None:
        rows = np.array(list(speeds), np.int32)
        shares = np.array(list(speeds.values())) / max(speeds.values())
        order = np.argsort(row_keys(rows))
        self._keys, self._shares = row_keys(rows)[order], shares[order]
        self.rows = rows
        self._features = features
        fitted = np.random.default_rng(0).permutation(len(rows))[:_FITTED_TRIALS]
        # A search's trials crowd around its best, so what it left untried is likely slower.
        self._level = float(np.quantile(shares[fitted], 0.25))
        self._spread = float(shares[fitted].std()) or 1.0
        targets = (shares[fitted] - self._level) / self._spread
        self._process = Process(features(rows[fitted]), _no_trend(fitted), targets, None, True)
        # Times that say nothing of their own neighbours say little of another device.
        pattern = 0.5 if len(rows) < _JUDGED_FROM else (self._process.explained() - 0.1) / 0.2
        self.credit = float(np.clip(pattern, 0, 1))

    def __call__(self, rows: Rows) -> Floats:
        wanted = row_keys(rows)
        shares: Floats = self._shares.take(self._keys.searchsorted(wanted), mode="clip")
        unknown = ~among(wanted, self._keys)
        if unknown.any():
            guess = self._process.mean(self._features(rows[unknown]), _no_trend(rows[unknown]))
            shares[unknown] = np.clip(self._level + self._spread * guess, 0, 1)
        return shares


def _no_trend(rows: Sequence[object] | np.ndarray) -> Floats:
    return np.empty((len(rows), 0))


class History:
    """Takes rows of the kernel's parameters alone."""

    def __init__(self, kernels: Domain, searches: Sequence[Sequence[Trial]]) -> None:
        features = Features(list(kernels.choices.values()))
        self._sources = []
        for trials in searches:
            speeds: dict[tuple[int, ...], float] = {}
            for trial in trials:
                if (row := kernels.row(trial.config)) is not None:
                    speeds[row] = max(speeds.get(row, 0), 1 / trial.ms("kernel_ms"))
            if len(speeds) > 1 and max(speeds.values()) > 0:
                self._sources.append(Source(speeds, features))
        self.credits = np.array([source.credit for source in self._sources])
        self.favourites = self._favourites(len(kernels.choices))

    def __call__(self, rows: Rows) -> Floats:
        """A column for each source."""
        return np.array([source(rows) for source in self._sources]).reshape(-1, len(rows)).T

    def _favourites(self, width: int) -> Rows:
        """The best of each source, and of all together."""
        if not self._sources:
            return np.empty((0, width), np.int32)
        rows = distinct(np.concatenate([source.rows for source in self._sources]))
        shares = self(rows)
        scores = np.column_stack([shares, shares @ self.credits])
        return distinct(rows[np.argsort(-scores, axis=0)[:_FAVOURITES].ravel()])
