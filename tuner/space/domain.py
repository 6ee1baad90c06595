"""The feasible configs of a space, as rows of indices into each parameter's values."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tuner.space.formula import Formula
from tuner.space.groups import LIST_LIMIT, Group, Rows, Rule, among, independent_groups, keys, moved
from tuner.trial import Config, Value


class Domain:
    """Lists the feasible configs where they are few, and draws them where they are many.

    Parameters that share no constraint are listed and drawn apart.
    """

    def __init__(
        self,
        choices: Mapping[str, Sequence[Value]],
        constraints: Sequence[Formula] = (),
        fixed: Mapping[str, Any] | None = None,
    ) -> None:
        self.choices = {name: tuple(values) for name, values in choices.items()}
        self.sizes = np.array([len(values) for values in self.choices.values()])
        self._positions = [{v: i for i, v in enumerate(vs)} for vs in self.choices.values()]
        self._rules = [Rule(constraint, choices, fixed or {}) for constraint in constraints]

    @cached_property
    def _groups(self) -> list[Group]:
        return independent_groups(self._rules, self.sizes)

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

    @cached_property
    def known(self) -> Rows | None:
        """The feasible rows that were found, or None where there are too many."""
        counts = [len(group.rows) for group in self._groups]
        if math.prod(counts) > LIST_LIMIT:
            return None
        picks = np.arange(math.prod(counts))
        rows = np.zeros((len(picks), len(self.sizes)), np.int32)
        for group in reversed(self._groups):
            picks, own = np.divmod(picks, len(group.rows))
            rows += group.rows[own]
        return rows

    @property
    def listed(self) -> Rows | None:
        """Every feasible row, or None where there are too many or some may be unknown."""
        return self.known if all(group.complete for group in self._groups) else None

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        """`count` feasible rows, with repeats."""
        rows = np.zeros((count, len(self.sizes)), np.int32)
        for group in self._groups:
            rows += group.draw(rng, count)
        return rows

    def adjacent(self, rows: Rows) -> Rows:
        """The feasible rows that differ from one of `rows` in a single parameter."""
        columns = np.repeat(np.arange(len(self.sizes)), self.sizes)
        values = np.concatenate([np.arange(size) for size in self.sizes])
        changed = np.repeat(rows[:, None, :], len(columns), axis=1)
        changed[:, np.arange(len(columns)), columns] = values
        return self.keep_feasible(changed.reshape(-1, len(self.sizes)))

    def near(self, rng: np.random.Generator, rows: Rows, count: int) -> Rows:
        """Up to `count` feasible rows, each two or three changes away from one of `rows`."""
        return self.keep_feasible(moved(rng, rows, count, self.sizes, np.arange(len(self.sizes))))

    def closest(self, wanted: Mapping[str, Value]) -> Config:
        """The feasible config that departs least from `wanted`."""
        if wanted in self:
            return {name: wanted[name] for name in self.choices}
        target = [
            p.get(wanted[name], 0) for name, p in zip(self.choices, self._positions, strict=True)
        ]
        nearest = np.sum([group.closest(np.array(target, np.int32)) for group in self._groups], 0)
        return self.config(nearest)


class TableDomain(Domain):
    """A domain whose feasible configs are given outright."""

    def __init__(self, choices: Mapping[str, Sequence[Value]], configs: Sequence[Config]) -> None:
        super().__init__(choices)
        self.known = np.array([self.row(config) for config in configs], np.int32)
        self._members = np.sort(keys(self.known))
        self._groups = [Group([], self.sizes, list(range(len(self.sizes))), self.known)]

    def keep_feasible(self, rows: Rows) -> Rows:
        return rows[among(keys(rows), self._members)]
