"""Chooses the kernel parameters to try next, from this search's trials and from other searches.

Configs become points with `Features`. `KernelModel` fits a Gaussian process to their speeds, and
proposes the configs with the largest expected improvement.

Trials in flight count as measured, so that they differ. Thompson sampling, local penalties and
trust regions did no better on recorded spaces.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.space.domain import Domain, Floats, Rows, among, distinct, row_keys
from tuner.trial import Trial, Value
from tuner.tuning.gaussian import GaussianProcess
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.state import Row, SearchState

_MOST_CATEGORIES = 32
# A number that is no power of two is taken to be at least this likely to win as one that is.
_LEAST_ODDS = 1 / 8
# A parameter that goes no higher, such as a tile's size, often wins with 3, 5 or 6.
_SMALL_COUNT = 16
_SAMPLED_ROWS = 128
# A feature that varies less would only add noise.
_LEAST_RANGE = 1e-3

_FITTED_TRIALS = 150
_FAVOURITES = 40
# With fewer trials, a pattern cannot be told from noise.
_JUDGED_FROM = 20
_OPENING_TRIALS = 5
# These two numbers limit the cost of a proposal, however long the search runs.
_MODELLED_TRIALS = 224
_DRAWS = 1500
# Real spaces have sharper peaks than a smooth model expects, so its spread is multiplied.
_BOLDNESS = 2.0
# The prior's spread for how much of an earlier search's speed carries over.
_TRUST_SPREAD = 0.5
# History alone picks the first 4 kernels. Until the 25th, the spread is not multiplied.
_COVERING, _GUIDED = 4, 25
# Near the optimum, effects such as register allocation decide, and no smooth model predicts them.
# So after this many trials, every other trial is a neighbour of the best ones.
_POLISHING = 120
# A string value usually selects different code, so each one is tried at least this often.
_TRIES_OF_A_STRING = 3


def _unit(column: Floats) -> Floats:
    return np.asarray((column - column.min()) / (np.ptp(column) or 1))


def _magnitudes(values: tuple[Value, ...]) -> Floats | None:
    """The logarithms of a parameter's values, if they are several sizes or counts."""
    if len(values) <= 2 or any(isinstance(value, str) or value < 0 for value in values):
        return None
    numbers = np.array(values, dtype=float)
    return np.asarray(np.log2(np.maximum(numbers, numbers[numbers > 0].min() / 2)))


def _encode(values: tuple[Value, ...]) -> list[Floats]:
    """Returns the features of one parameter. Each has a number from 0 to 1 for every value."""
    if len(values) <= 2:
        return [np.arange(2.0)] if len(values) == 2 else []
    if any(isinstance(value, str) for value in values):
        return list(np.eye(len(values))[:_MOST_CATEGORIES] * 0.5**0.5)
    if (magnitude := _magnitudes(values)) is None:
        return [_unit(np.array(values, dtype=float))]
    # Hardware favours powers of two, so that is a feature of its own.
    round_number = (magnitude % 1 == 0).astype(float)
    return [_unit(magnitude), round_number] if np.ptp(round_number) else [_unit(magnitude)]


def _odds(values: tuple[Value, ...]) -> Floats:
    """The fewer powers of two a parameter has, the more likely each of them is to win."""
    magnitude = _magnitudes(values)
    if magnitude is None or 2 ** magnitude.max() <= _SMALL_COUNT:
        return np.ones(len(values))
    if not (is_round := magnitude % 1 == 0).any():
        return np.ones(len(values))
    return np.where(is_round, 1, max(is_round.mean(), _LEAST_ODDS))


class Features:
    """Turns rows into points. It uses only the parameters' values, and never their names."""

    def __init__(self, choices: Sequence[tuple[Value, ...]]) -> None:
        self._tables = [
            (column, table) for column, values in enumerate(choices) for table in _encode(values)
        ]
        self._odds = [*map(_odds, choices)]

    def __call__(self, rows: Rows) -> Floats:
        points = np.empty((len(rows), len(self._tables)))
        for i, (column, table) in enumerate(self._tables):
            points[:, i] = table[rows[:, column]]
        return points

    def odds(self, rows: Rows) -> Floats:
        """How likely each row is to win, from 0 to 1, before anything has been measured."""
        each = (table[rows[:, column]] for column, table in enumerate(self._odds))
        return math.prod(each, start=np.ones(len(rows)))


class LaunchFeatures:
    """Features of the launch that a row leads to. Those that never vary are left out."""

    def __init__(self, domain: Domain, facts: LaunchFacts | None) -> None:
        self._facts = facts
        sample = self._all(domain.draw(np.random.default_rng(0), _SAMPLED_ROWS))[0]
        self._least, self._range = sample.min(axis=0), np.ptp(sample, axis=0)

    def __call__(self, rows: Rows) -> tuple[Floats, Floats]:
        """Returns the features, and a factor from 0 to 1 for each row's odds."""
        points, odds = self._all(rows)
        varies = self._range > _LEAST_RANGE
        return (points - self._least)[:, varies] / self._range[varies], odds

    def _all(self, rows: Rows) -> tuple[Floats, Floats]:
        if self._facts is None:
            return np.empty((len(rows), 0)), np.ones(len(rows))
        device, (group, items, local_bytes) = self._facts.device, self._facts(rows)
        lanes = group / (np.ceil(group / device.group_multiple) * device.group_multiple)
        groups_for_each_unit = items / group / device.compute_units
        busy = groups_for_each_unit / np.ceil(groups_for_each_unit)
        # At one size, fewer work-items mean more work for each.
        points = [np.log2(group), lanes, np.log2(items), np.sqrt(local_bytes), busy]
        # On a CPU, few groups of one work-item with wide vectors are often best.
        odds = np.ones(len(rows)) if device.kind == "cpu" else np.sqrt(busy * lanes)
        return np.column_stack(points), odds


class EarlierSearch:
    """Another search, as each config's share of its best speed. Untried configs are predicted."""

    def __init__(self, speeds: dict[tuple[int, ...], float], features: Features) -> None:
        rows = np.array(list(speeds), np.int32)
        shares = np.array(list(speeds.values())) / max(speeds.values())
        order = np.argsort(row_keys(rows))
        self._keys, self._shares = row_keys(rows)[order], shares[order]
        self.rows = rows
        self._features = features
        fitted = np.random.default_rng(0).permutation(len(rows))[:_FITTED_TRIALS]
        # A search's trials crowd around its best config, so untried ones are probably slower.
        self._level = float(np.quantile(shares[fitted], 0.25))
        self._spread = float(shares[fitted].std()) or 1.0
        targets = (shares[fitted] - self._level) / self._spread
        self._process = GaussianProcess(
            features(rows[fitted]), _no_trend(fitted), targets, settings=None, refit=True
        )
        # If a search cannot predict its own trials, it will not predict another device's.
        pattern = 0.5 if len(rows) < _JUDGED_FROM else (self._process.explained() - 0.1) / 0.2
        self.credit = float(np.clip(pattern, 0, 1))

    def __call__(self, rows: Rows) -> Floats:
        wanted = row_keys(rows)
        shares: Floats = self._shares.take(self._keys.searchsorted(wanted), mode="clip")
        unknown = ~among(wanted, self._keys)
        if unknown.any():
            guess = self._process.mean(self._features(rows[unknown]), _no_trend(rows[unknown]))
            # Just under 1, so that a guess never ties with the config that was measured fastest.
            shares[unknown] = np.clip(self._level + self._spread * guess, 0, 1 - 1e-6)
        return shares


def _no_trend(rows: Sequence[object] | np.ndarray) -> Floats:
    return np.empty((len(rows), 0))


class History:
    """Earlier searches of the space. Its rows hold only the kernel's parameters."""

    def __init__(self, kernels: Domain, searches: Sequence[Sequence[Trial]]) -> None:
        features = Features(list(kernels.choices.values()))
        self._sources = []
        for trials in searches:
            speeds: dict[tuple[int, ...], float] = {}
            for trial in trials:
                if (row := kernels.row(trial.config)) is not None:
                    speeds[row] = max(speeds.get(row, 0), 1 / trial.ms("kernel_ms"))
            if len(speeds) > 1 and max(speeds.values()) > 0:
                self._sources.append(EarlierSearch(speeds, features))
        self.credits = np.array([source.credit for source in self._sources])
        self.favourites = self._favourites(len(kernels.choices))

    def __call__(self, rows: Rows) -> Floats:
        """Returns each row's share of the best speed, with a column for each earlier search."""
        return np.array([source(rows) for source in self._sources]).reshape(-1, len(rows)).T

    def _favourites(self, width: int) -> Rows:
        """Returns the best rows of each earlier search, and of all of them together."""
        if not self._sources:
            return np.empty((0, width), np.int32)
        rows = distinct(np.concatenate([source.rows for source in self._sources]))
        shares = self(rows)
        scores = np.column_stack([shares, shares @ self.credits])
        return distinct(rows[np.argsort(-scores, axis=0)[:_FAVOURITES].ravel()])


class KernelModel:
    """Models speed, with 0 for a failure. Picks by expected improvement per compile time."""

    def __init__(
        self,
        state: SearchState,
        rng: np.random.Generator,
        history: Sequence[Sequence[Trial]],
        launch: LaunchFeatures,
    ) -> None:
        self._state, self._domain, self._rng = state, state.domain, rng
        self._width, self._launch = state.kernel_width, launch
        self._features = Features(list(self._domain.choices.values()))
        kernels = Domain(dict(list(self._domain.choices.items())[: self._width]))
        self._history = History(kernels, history)
        self._settings: Floats | None = None
        self._refit_at = 0

    def propose(self, count: int, host: Row) -> Rows:
        """Returns up to `count` untried rows, all with the given host parameters."""
        rows, speeds = self._observations()
        candidates = self._candidates(rows[:3], host)
        if not len(candidates):
            return candidates
        if self._history.credits.any():
            if len(rows) < _COVERING:
                return self._cover_sources(candidates, count)
        elif len(rows) < _OPENING_TRIALS:
            return self._at_random(count, host)
        return self._improve(rows, speeds, candidates, count)

    def _at_random(self, count: int, host: Row) -> Rows:
        """Draws rows, and strongly prefers those with good odds."""
        rows = self._state.open(self._with_host(self._domain.draw(self._rng, _DRAWS), host))
        odds = self._features.odds(rows) * self._launch(rows)[1]
        return rows[np.argsort(self._rng.exponential(size=len(rows)) / odds**2)[:count]]

    def _observations(self) -> tuple[Rows, Floats]:
        """Returns rows and speeds, fastest first. Past the limit: the best, and a sample."""
        state = self._state
        rows = [row for row in state.finished if not state.host_failed(row)]
        speeds = np.array([1 / state.finished[row].kernel_cost for row in rows])
        order = np.argsort(-speeds, kind="stable")
        if len(order) > _MODELLED_TRIALS:
            half = _MODELLED_TRIALS // 2
            order = np.r_[order[:half], self._rng.choice(order[half:], half, replace=False)]
        return state.rows([rows[i] for i in order]), speeds[order] / (speeds.max(initial=0) or 1)

    def _with_host(self, rows: Rows, host: Row) -> Rows:
        hosts = np.tile(np.array(host, np.int32), (len(rows), 1))
        return self._domain.keep_feasible(distinct(np.hstack([rows[:, : self._width], hosts])))

    def _candidates(self, leaders: Rows, host: Row) -> Rows:
        parts = [self._domain.draw(self._rng, _DRAWS), self._history.favourites]
        if len(leaders):
            adjacent = self._rng.permutation(self._domain.adjacent(leaders))[:_DRAWS]
            parts += [adjacent, self._domain.near(self._rng, leaders, _DRAWS)]
        kernels = np.concatenate([part[:, : self._width] for part in parts])
        return self._state.open(self._with_host(kernels, host))

    def _cover_sources(self, candidates: Rows, count: int) -> Rows:
        """Picks what suits all earlier searches, and then what suits the least satisfied ones."""
        credits = self._history.credits
        shares = self._history(candidates[:, : self._width])
        tried = self._state.rows([*self._state.finished, *self._state.pending])
        covered = self._history(tried[:, : self._width]).max(axis=0) if len(tried) else 0 * credits
        picks: list[int] = []
        for _ in range(min(count, len(candidates))):
            gain = (np.maximum(shares - covered, 0) + 1e-3 * shares) @ credits
            gain[picks] = -1
            picks.append(int(gain.argmax()))
            covered = np.maximum(covered, shares[picks[-1]])
        return candidates[picks]

    def _improve(self, rows: Rows, speeds: Floats, candidates: Rows, count: int) -> Rows:
        pending = self._state.rows(sorted(self._state.pending))
        every = np.concatenate([rows, pending, candidates])
        seen, rest = slice(len(rows)), slice(len(rows), None)

        # An earlier search is used in three ways: as the first guess, as a trend whose weight is
        # learnt from the new trials, and as a feature, in case it holds in only one region.
        credits = self._history.credits
        shares = self._history(every[:, : self._width])
        shares -= shares[seen].mean(axis=0)
        guess = shares @ credits / max(credits.sum(), 1)
        level = speeds.mean()
        spread = max(float((speeds - guess[seen]).std()), 0.05 if credits.any() else 1e-3)
        doubt = _TRUST_SPREAD * np.maximum(credits, 0.2) / np.sqrt(max(credits.sum(), 1))
        trend = np.column_stack([np.ones(len(every)), shares * doubt / spread])
        of_launch, launch_odds = self._launch(every)
        points = np.hstack([self._features(every), of_launch, shares * credits])

        refit = len(self._state.finished) >= self._refit_at
        if refit:
            self._refit_at = len(self._state.finished) + max(4, len(self._state.finished) // 12)
        targets = (speeds - level - guess[seen]) / spread
        process = GaussianProcess(
            points[seen], trend[seen], targets, self._settings, refit, loose=bool(len(credits))
        )
        self._settings = process.settings
        posterior = process.posterior(points[rest], trend[rest])

        offset = (level + guess[rest]) / spread
        record = speeds.max() / spread
        boldness = 1.0 if credits.any() and len(rows) < _GUIDED else _BOLDNESS
        # Take the root, because compiling is only part of a trial's cost.
        cost = np.sqrt(self._compile_seconds(every[rest]))
        worth = self._features.odds(every[rest]) * launch_odds[rest] / cost
        taken = list(range(len(pending)))
        for index in taken:
            posterior.assume_measured(index)
        beside_a_leader = ((every[rest][:, None] != rows[:3]).sum(axis=2) == 1).any(axis=1)
        for _ in range(min(count, len(candidates))):
            hoped = (posterior.mean + offset)[taken].max(initial=record)
            gain = posterior.expected_improvement(hoped - offset, boldness) * worth
            turn = len(self._state.finished) + len(taken)
            neglected = self._neglected(every[rest], every[rest][taken])
            if turn % 2 and neglected.any():
                gain[neglected] += gain.max()
            elif turn % 2 and turn >= _POLISHING:
                gain[beside_a_leader] += gain.max()
            gain[taken] = -1
            taken.append(int(gain.argmax()))
            posterior.assume_measured(taken[-1])
        return every[rest][taken[len(pending) :]]

    def _neglected(self, rows: Rows, in_flight: Rows) -> NDArray[np.bool_]:
        """Marks the rows with a string value that few trials have had."""
        neglected = np.zeros(len(rows), bool)
        tried = {row[: self._width] for row in self._state.finished}
        for column, values in enumerate(list(self._domain.choices.values())[: self._width]):
            if isinstance(values[0], str):
                had = [*(row[column] for row in tried), *in_flight[:, column]]
                tries = np.bincount(np.array(had, int), minlength=len(values))
                neglected |= tries[rows[:, column]] < _TRIES_OF_A_STRING
        return neglected

    def _compile_seconds(self, rows: Rows) -> Floats:
        """Predicts relative compile times, by ridge regression on their logarithms."""
        known = {row: t.compile_s for row, t in self._state.finished.items() if t.compile_s}
        if len(known) < _OPENING_TRIALS:
            return np.ones(len(rows))
        points = self._features(self._state.rows(list(known)))
        points -= points.mean(axis=0)
        gram = points.T @ points + 0.3 * np.eye(points.shape[1])
        slopes = np.linalg.solve(gram, points.T @ np.log(list(known.values())))
        return np.exp(self._features(rows) @ slopes)
