"""The feasible configs of a space, as rows of indices into each parameter's values."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.errors import RequestError
from tuner.space.formula import Formula
from tuner.trial import Config, Value

Rows = NDArray[np.int32]

LIST_LIMIT = 200_000
_REMEMBERED_VERDICTS = 2_000_000
_JOIN_ATTEMPTS = 8


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def keys(rows: Rows) -> NDArray[np.uint64]:
    """A 64-bit hash of each row, for set operations on many rows at once."""
    return rows.astype(np.uint64) @ _multipliers(rows.shape[1])


def among(wanted: NDArray[np.uint64], sorted_keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    if not len(sorted_keys):
        return np.zeros(len(wanted), bool)
    return np.asarray(sorted_keys.take(sorted_keys.searchsorted(wanted), mode="clip") == wanted)


def distinct(rows: Rows) -> Rows:
    """The rows without repeats, in their first order."""
    return rows[np.sort(np.unique(keys(rows), return_index=True)[1])]


class _Rule:
    """A constraint on index rows. It is asked once for each combination of its own values."""

    def __init__(
        self, constraint: Formula, choices: Mapping[str, Sequence[Value]], fixed: Mapping[str, Any]
    ) -> None:
        self.constraint = constraint
        self._fixed = fixed
        self._choices = {name: choices[name] for name in constraint.needs if name in choices}
        self.columns = [list(choices).index(name) for name in self._choices]
        self._shape = [len(values) for values in self._choices.values()]
        small = self.columns and math.prod(self._shape) <= _REMEMBERED_VERDICTS
        self._verdicts = np.full(math.prod(self._shape), -1, np.int8) if small else None

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        own = rows[:, self.columns]
        if self._verdicts is None:
            return np.array([self._ask(row) for row in own.tolist()], dtype=bool)
        codes = np.ravel_multi_index(tuple(own.T), self._shape)
        unknown = np.unique(codes[self._verdicts[codes] < 0])
        combinations = np.column_stack(np.unravel_index(unknown, self._shape))
        self._verdicts[unknown] = [self._ask(row) for row in combinations.tolist()]
        return np.asarray(self._verdicts[codes] > 0)

    def _ask(self, row: Sequence[int]) -> bool:
        own = {
            name: values[i] for (name, values), i in zip(self._choices.items(), row, strict=True)
        }
        return bool(self.constraint({**self._fixed, **own}))


class Domain:
    """Lists the feasible configs where they are few, and draws them where they are many."""

    def __init__(
        self,
        choices: Mapping[str, Sequence[Value]],
        constraints: Sequence[Formula] = (),
        fixed: Mapping[str, Any] | None = None,
    ) -> None:
        self.choices = {name: tuple(values) for name, values in choices.items()}
        self.sizes = np.array([len(values) for values in self.choices.values()])
        self._positions = [{v: i for i, v in enumerate(vs)} for vs in self.choices.values()]
        self._rules = [_Rule(constraint, choices, fixed or {}) for constraint in constraints]

    def config(self, row: Sequence[int] | Rows) -> Config:
        return {name: vs[i] for (name, vs), i in zip(self.choices.items(), row, strict=True)}

    def row(self, config: Mapping[str, Any]) -> tuple[int, ...] | None:
        """None unless each parameter has one of its listed values."""
        try:
            return tuple(
                p[config[name]] for name, p in zip(self.choices, self._positions, strict=True)
            )
        except (KeyError, TypeError):
            return None

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        row = self.row(config)
        return row is not None and len(self.keep_feasible(np.array([row], np.int32))) == 1

    def keep_feasible(self, rows: Rows) -> Rows:
        for rule in self._rules:
            rows = rows[rule.allows(rows)]
        return rows

    @property
    def listed(self) -> Rows | None:
        """Every feasible row, or None where there are too many."""
        rows, complete = self._known
        return rows if complete else None

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        """Up to `count` feasible rows, with repeats."""
        known, complete = self._known
        drawn = known[rng.integers(len(known), size=count)]
        if complete:
            return drawn
        anywhere = rng.integers(self.sizes, size=(count, len(self.sizes)), dtype=np.int32)
        return np.concatenate([self.keep_feasible(anywhere), drawn])[:count]

    def adjacent(self, rows: Rows) -> Rows:
        """The feasible rows that differ from one of `rows` in a single parameter."""
        columns = np.repeat(np.arange(len(self.sizes)), self.sizes)
        values = np.concatenate([np.arange(size) for size in self.sizes])
        changed = np.repeat(rows[:, None, :], len(columns), axis=1)
        changed[:, np.arange(len(columns)), columns] = values
        return self.keep_feasible(changed.reshape(-1, len(self.sizes)))

    def near(self, rng: np.random.Generator, rows: Rows, count: int) -> Rows:
        """Up to `count` feasible rows, each two or three changes away from one of `rows`."""
        moved = rows[rng.integers(len(rows), size=count)]
        for first in (0, 0, count // 2):
            columns = rng.integers(len(self.sizes), size=count - first)
            moved[np.arange(first, count), columns] = rng.integers(self.sizes[columns])
        return self.keep_feasible(moved)

    def closest(self, wanted: Mapping[str, Value]) -> Config:
        """The feasible config that departs least from `wanted`."""
        if wanted in self:
            return {name: wanted[name] for name in self.choices}
        target = [
            p.get(wanted[name], 0) for name, p in zip(self.choices, self._positions, strict=True)
        ]
        rows = np.concatenate([self.adjacent(np.array([target], np.int32)), self._known[0]])
        return self.config(rows[np.abs(rows - target).sum(axis=1).argmin()])

    @cached_property
    def _known(self) -> tuple[Rows, bool]:
        """Feasible rows, and whether they are all there are."""
        rng = np.random.default_rng(0)
        for _ in range(_JOIN_ATTEMPTS):
            rows, complete, last_rule = self._join(rng)
            if not complete:
                rows = distinct(np.concatenate([rows, self._around_diagonal(rng)]))
            if len(rows):
                return rows, complete
            if complete:
                raise RequestError(
                    f"No config is feasible: {last_rule} rules out all that are left. "
                    "Loosen it, or offer other values."
                )
        raise RequestError(
            f"No feasible config turned up in {_JOIN_ATTEMPTS * LIST_LIMIT:,} draws: {last_rule} "
            "rules out all of them. Split it into constraints on fewer parameters each."
        )

    def _join(self, rng: np.random.Generator) -> tuple[Rows, bool, str]:
        """Adds a parameter at a time and applies each rule as soon as it can be asked.

        Dead ends go early, so tight constraints cost little. Past the limit, a sample goes on.
        """
        rows = np.zeros((1, len(self.sizes)), np.int32)
        complete = True
        unset = list(range(len(self.sizes)))
        for rule in [*self._rules, None]:
            for column in [c for c in unset if rule is None or c in rule.columns]:
                unset.remove(column)
                total = len(rows) * int(self.sizes[column])
                complete &= total <= LIST_LIMIT
                picks = (
                    np.arange(total)
                    if total <= LIST_LIMIT
                    else rng.choice(total, LIST_LIMIT, False)
                )
                rows = rows[picks // self.sizes[column]]
                rows[:, column] = picks % self.sizes[column]
            if rule is not None:
                rows = rows[rule.allows(rows)]
                if not len(rows):
                    return rows, complete, rule.constraint.label
        return rows, complete, ""

    def _around_diagonal(self, rng: np.random.Generator) -> Rows:
        """Bounds on a sum or a product leave room only at the ends, where draws never land."""
        steps = np.linspace(0, 1, int(self.sizes.max()))[:, None]
        rows = np.rint(steps * (self.sizes - 1)).astype(np.int32)
        rows = self.keep_feasible(np.concatenate([rows, self.near(rng, rows, 2000)]))
        for _ in range(4 if len(rows) else 0):
            rows = distinct(np.concatenate([rows, self.near(rng, rows, 2000)]))
        return rows


class TableDomain(Domain):
    """A domain whose feasible configs are given outright."""

    def __init__(self, choices: Mapping[str, Sequence[Value]], configs: Sequence[Config]) -> None:
        super().__init__(choices)
        rows = np.array([self.row(config) for config in configs], np.int32)
        self._members = np.sort(keys(rows))
        self._known = (rows, True)

    def keep_feasible(self, rows: Rows) -> Rows:
        return rows[among(keys(rows), self._members)]
