"""Tunes each of a space's kernels by its own time, and combines their best parameters.

A proposal starts from each kernel's best values so far. It changes those of the slowest kernel,
and those of each other one with a chance that follows its time. So one trial can teach about
several kernels, and a slow variant of one does not hide a fast variant of another.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tuner.space.domain import Domain, Rows, distinct
from tuner.trial import Trial
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.model import KernelModel, LaunchFeatures
from tuner.tuning.owners import Owners
from tuner.tuning.state import Row, SearchState

# Each kernel first gets this many variants, because its first values may be far from its best.
_FIRST_VARIANTS = 6
# After those, even the quickest kernel is changed in this share of the proposals.
_LEAST_CHANCE = 0.1
# After this many variants without a gain of 1%, a kernel counts as if it took half of its time.
_PATIENCE, _GAIN = 8, 1.01
# The parameters without an owner get their share of the proposals, but at most this.
_MOST_FOR_THE_SHARED = 0.5
# The best values of all kernels get a trial of their own if they promise this ratio.
_WORTH_COMBINING = 1.02
# Owners are sought in the times after so many new trials. More tests would find some by chance.
_TRIALS_BETWEEN_TESTS = 10


class _Slice(Domain):
    """Some columns of a domain. The others have the values of `base`."""

    def __init__(self, whole: Domain, names: Sequence[str]) -> None:
        super().__init__({name: whole.choices[name] for name in names})
        self._whole, self.columns = whole, [list(whole.choices).index(name) for name in names]
        self.base: Row = (0,) * len(whole.choices)

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        return self._whole.draw(rng, count)[:, self.columns]

    def keep_feasible(self, rows: Rows) -> Rows:
        whole = np.tile(np.array(self.base, np.int32), (len(rows), 1))
        whole[:, self.columns] = rows
        return self._whole.keep_feasible(whole)[:, self.columns]


class _Part:
    """The search of some parameters. Its rows have those, and then the `given` ones.

    With a kernel, it learns from that kernel's times. Without, it learns from those of all.
    """

    def __init__(
        self,
        kernel: str | None,
        domain: _Slice,
        given: Sequence[str],
        rng: np.random.Generator,
        history: Sequence[Sequence[Trial]],
        facts: LaunchFacts,
    ) -> None:
        self.kernel, self._domain, self._state = kernel, domain, SearchState(domain, given)
        self._width = self._state.kernel_width
        self._times: dict[Row, list[float]] = defaultdict(list)
        self._least_ms, self._variants_since_gain = math.inf, 0
        if kernel:
            # Where an earlier search has no time for this kernel, that of all kernels is a hint.
            history = [
                [replace(t, kernel_ms=t.launch_ms.get(kernel, t.kernel_ms)) for t in trials]
                for trials in history
            ]
        launch = LaunchFeatures(domain, LaunchFacts(facts.problem, domain.choices, kernel))
        self._model = KernelModel(self._state, rng, history, launch)

    def ms_in(self, trial: Trial) -> float | None:
        if self.kernel is None:
            return trial.kernel_cost if trial.right else None
        return trial.launch_cost(self.kernel) if self.kernel in trial.launch_ms else None

    def _own(self, row: Row) -> Row:
        return tuple(row[column] for column in self._domain.columns)

    def record(self, row: Row, trial: Trial) -> None:
        own = self._own(row)
        if ms := self.ms_in(trial):
            if _GAIN * ms < self._least_ms:
                self._least_ms, self._variants_since_gain = ms, 0
            elif own not in self._times:
                self._variants_since_gain += 1
            self._times[own].append(ms)
            ms = statistics.median(self._times[own])
            # Later trials with these values were compiled for the sake of another part.
            compile_s = self._state.finished.get(own, trial).compile_s
            timed = Trial(trial.config, "ok", time_ms=ms, kernel_ms=ms, compile_s=compile_s)
            self._state.record(own, timed)
        elif not trial.right and own not in self._times:
            # Nothing tells which kernel failed, so the blame is on each one that was new.
            self._state.record(own, trial)

    @property
    def variants(self) -> int:
        return self._state.kernels_tried

    def weight(self, ms: float) -> float:
        """Its time, which counts for less the longer its variants have gained nothing."""
        return ms / (1 + self._variants_since_gain / _PATIENCE)

    def best(self, base: Row) -> tuple[Row, float]:
        """Its fastest row among those with the given values of `base`, and that row's time."""
        given = self._own(base)[self._width :]
        rows = (row for row in self._times if row[self._width :] == given)
        best = min(rows, key=self._ms)
        return best, self._ms(best)

    def _ms(self, own: Row) -> float:
        return self._state.finished[own].kernel_cost

    def propose(self, count: int, base: Row, in_flight: Sequence[Row]) -> list[Row]:
        state = self._state
        state.pending.clear()
        state.take(state.rows([x for x in map(self._own, in_flight) if x not in state.finished]))
        self._domain.base = base
        rows = self._model.propose(count, self._own(base)[self._width :])
        return [tuple(row) for row in rows.tolist()]

    def put(self, own: Row, row: Row) -> Row:
        """`row` with this part's values, or unchanged if a constraint rules that out."""
        self._domain.base = row
        if not len(self._domain.keep_feasible(self._state.rows([own]))):
            return row
        values = dict(zip(self._domain.columns, own, strict=True))
        return tuple(values.get(column, value) for column, value in enumerate(row))


class LaunchSampler:
    def __init__(
        self,
        state: SearchState,
        rng: np.random.Generator,
        history: Sequence[Sequence[Trial]],
        facts: LaunchFacts,
    ) -> None:
        self._state, self._rng, self._history, self._facts = state, rng, history, facts
        self._owners: Owners | None = None
        # A part for each kernel that owns parameters, and one for the others if there are any.
        self._kernels: list[_Part] = []
        self._shared: list[_Part] = []
        self._shared_chance = 0.0
        # The finished trials that the parts know.
        self._recorded: dict[Row, Trial] = {}
        self._next_test = _TRIALS_BETWEEN_TESTS
        self._has_just_combined = False

    def propose(self, count: int, host: Row) -> list[Row]:
        """Takes up to `count` untried rows. It leaves the rest to the model of whole configs."""
        state = self._state
        # Under energy or a metric, the times are not what decides.
        timed = [row for row, t in state.finished.items() if t.launch_ms and t.cost == t.ms()]
        # In cltune's own spaces, one set of parameters shapes all launches together.
        if not timed or self._facts.problem.space.is_generated:
            return []
        self._update([state.finished[row] for row in timed])
        leader = min(timed, key=lambda row: state.finished[row].kernel_cost)
        fastest = state.finished[leader]
        base, hoped_ms = leader[: state.kernel_width] + host, fastest.kernel_cost
        weights: dict[_Part, float] = {}
        for part in self._kernels:
            if leader_ms := part.ms_in(fastest):
                best, ms = part.best(leader)
                base = part.put(best, base)
                hoped_ms -= leader_ms - ms
                weights[part] = part.weight(ms)
        if not weights:
            return []

        # Never twice in a row, because other proposals have most of the best values too.
        is_worth = _WORTH_COMBINING * hoped_ms < fastest.kernel_cost
        rows = self._take([base]) if is_worth and not self._has_just_combined else []
        self._has_just_combined = bool(rows) and count == 1
        of_shared = self._rng.binomial(count - len(rows), self._shared_chance)
        rows += self._varied(base, weights, count - len(rows) - of_shared)
        return rows + self._varied(base, dict.fromkeys(self._shared, 1.0), of_shared)

    def _take(self, rows: Sequence[Row]) -> list[Row]:
        state = self._state
        return state.take(state.open(state.domain.keep_feasible(distinct(state.rows(rows)))))

    def _varied(self, base: Row, weights: dict[_Part, float], count: int) -> list[Row]:
        """Takes up to `count` rows, which differ from `base` in those parts."""
        rows, in_flight = [base] * count, sorted(self._state.pending)
        # The weight of the heaviest part that has something left to try.
        heaviest = 0.0
        for part in sorted(weights, key=weights.__getitem__, reverse=True):
            chance = 1.0
            if heaviest and part.variants >= _FIRST_VARIANTS:
                chance = max(weights[part] / heaviest, _LEAST_CHANCE)
            places = np.flatnonzero(self._rng.random(count) < chance)
            proposed = part.propose(len(places), base, in_flight) if len(places) else []
            for at, own in zip(places, proposed, strict=False):
                rows[at] = part.put(own, rows[at])
            if proposed and not heaviest:
                heaviest = weights[part]
        return self._take(rows)

    def _update(self, timed: Sequence[Trial]) -> None:
        """Tells the parts of the new trials. With new owners, it makes all parts again."""
        has_new_owners = self._owners is None
        owners = self._owners = self._owners or Owners(self._facts.problem.space)
        if len(timed) >= self._next_test:
            self._next_test = len(timed) + _TRIALS_BETWEEN_TESTS
            has_new_owners |= owners.learn(timed)
        if has_new_owners:
            self._make_parts(owners.known)
        for row, trial in self._state.finished.items():
            if self._recorded.get(row) is not trial:
                self._recorded[row] = trial
                for part in (*self._kernels, *self._shared):
                    part.record(row, trial)

    def _make_parts(self, owners: Mapping[str, str]) -> None:
        choices = self._state.domain.choices
        names = [name for name in choices if name not in self._state.host]
        shared = [name for name in names if name not in owners]
        owned = [name for name in names if name in owners]
        self._kernels, self._shared, self._recorded = [], [], {}
        for kernel in dict.fromkeys(owners[name] for name in owned):
            own = [name for name in owned if owners[name] == kernel]
            self._kernels.append(self._part(kernel, own, given=shared))
        self._shared_chance = 0.0
        if owned and any(len(choices[name]) > 1 for name in shared):
            self._shared = [self._part(None, shared, given=owned)]
            share = max(len(shared) / len(names), _LEAST_CHANCE)
            self._shared_chance = min(share, _MOST_FOR_THE_SHARED)

    def _part(self, kernel: str | None, own: Sequence[str], given: Sequence[str]) -> _Part:
        domain = _Slice(self._state.domain, [*own, *given])
        return _Part(kernel, domain, given, self._rng, self._history, self._facts)
