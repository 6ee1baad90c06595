"""The feasible configs of a space.

A config is held as a row: for each parameter, the index of its value. Parameters that constraints
tie together form a group, and each group's feasible rows are found separately. A group's rows are
zero outside its own columns, so a config is the sum of one row from each group.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.errors import RequestError
from tuner.expr.expression import Expression
from tuner.trial import Config, Value

Rows = NDArray[np.int32]
Floats = NDArray[np.float64]
# What a constraint has answered so far, by the values that it is given. -1 means not asked.
Answers = dict[object, NDArray[np.int8]]

LIST_LIMIT = 200_000
_REMEMBERED_ANSWERS = 2_000_000
_JOIN_ATTEMPTS = 8
# A group with few feasible rows is enumerated in full, within these limits.
_MOST_COMBINATIONS, _MOST_SECONDS = 50_000_000, 20.0


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def row_keys(rows: Rows) -> NDArray[np.uint64]:
    """A 64-bit hash of each row, for set operations on many rows at once."""
    return rows.astype(np.uint64) @ _multipliers(rows.shape[1])


def among(wanted: NDArray[np.uint64], sorted_keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    if not len(sorted_keys):
        return np.zeros(len(wanted), bool)
    return np.asarray(sorted_keys.take(sorted_keys.searchsorted(wanted), mode="clip") == wanted)


def distinct(rows: Rows) -> Rows:
    """Removes repeated rows, and keeps the order."""
    return rows[np.sort(np.unique(row_keys(rows), return_index=True)[1])]


def mutated(
    rng: np.random.Generator, rows: Rows, count: int, sizes: NDArray[Any], columns: NDArray[Any]
) -> Rows:
    """Returns `count` rows. Each is one of `rows` with two or three of `columns` changed."""
    result = rows[rng.integers(len(rows), size=count)]
    for first in (0, 0, count // 2):
        changed = columns[rng.integers(len(columns), size=count - first)]
        result[np.arange(first, count), changed] = rng.integers(sizes[changed])
    return result


class Constraint:
    """A constraint on rows. Its function is called once for each combination of its own values."""

    def __init__(
        self,
        expression: Expression,
        choices: Mapping[str, Sequence[Value]],
        fixed: Mapping[str, Any],
        answers: Answers,
    ) -> None:
        self.expression, self._fixed = expression, fixed
        own = [name for name in expression.needs if name in choices]
        self._values = {name: np.array(choices[name], object) for name in own}
        self.columns = [list(choices).index(name) for name in own]
        self._shape = [len(values) for values in self._values.values()]
        small = self.columns and math.prod(self._shape) <= _REMEMBERED_ANSWERS
        key = tuple(choices.get(name) or fixed[name] for name in expression.needs)
        if small and key not in answers:
            answers[key] = np.full(math.prod(self._shape), -1, np.int8)
        self._answers = answers[key] if small else None

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        own = tuple(rows[:, self.columns].T)
        if self._answers is None:
            return self._ask(own, len(rows))
        codes = np.ravel_multi_index(own, self._shape)
        unknown = np.unique(codes[self._answers[codes] < 0])
        if len(unknown):
            self._answers[unknown] = self._ask(np.unravel_index(unknown, self._shape), len(unknown))
        return np.asarray(self._answers[codes] > 0)

    def _ask(self, indices: Sequence[NDArray[Any]], count: int) -> NDArray[np.bool_]:
        if not self.columns:
            # With no rows left, an earlier constraint may have ruled out what this one needs.
            return np.full(count, count > 0 and self.expression.holds(self._fixed), bool)
        own = {n: vs[i].tolist() for (n, vs), i in zip(self._values.items(), indices, strict=True)}
        needs = self.expression.needs
        columns = [own[name] if name in own else repeat(self._fixed[name]) for name in needs]
        return np.array(self.expression.truths(columns), bool)


class Group:
    """Parameters that constraints tie together. If `complete`, `rows` has all feasible rows."""

    def __init__(
        self,
        constraints: Sequence[Constraint],
        sizes: NDArray[Any],
        columns: list[int],
        rows: Rows | None = None,
    ) -> None:
        self._constraints, self._sizes, self._columns = constraints, sizes, columns
        self._steps = list(self._plan_steps()) if rows is None else []
        self.rows, self.complete = self._find() if rows is None else (rows, True)

    def _plan_steps(self) -> Iterator[Rows | Constraint]:
        """A step adds a parameter's values to the rows, or applies a constraint once it can."""
        unset = set(self._columns)
        for position, constraint in enumerate(self._constraints):
            new = [column for column in constraint.columns if column in unset]
            unset -= set(new)
            # It uses only new parameters, so solve it alone. A later one ties them in.
            is_independent = position > 0 and bool(new) and new == constraint.columns
            alone = Group([constraint], self._sizes, new) if is_independent else None
            if alone and alone.complete:
                yield alone.rows
            else:
                yield from map(self._values, new)
                yield constraint
        yield from map(self._values, sorted(unset))

    def _values(self, column: int) -> Rows:
        rows = np.zeros((self._sizes[column], len(self._sizes)), np.int32)
        rows[:, column] = np.arange(len(rows))
        return rows

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        drawn = self.rows[rng.integers(len(self.rows), size=count)]
        if self.complete:
            return drawn
        anywhere = np.zeros_like(drawn)
        shape = (count, len(self._columns))
        anywhere[:, self._columns] = rng.integers(self._sizes[self._columns], size=shape)
        return np.concatenate([self._feasible(anywhere), drawn])[:count]

    def closest(self, wanted: Rows) -> Rows:
        target = np.zeros((1, len(self._sizes)), np.int32)
        target[0, self._columns] = wanted[self._columns]
        others = np.arange(len(self._sizes))
        near = (target * (others != column) + self._values(column) for column in self._columns)
        rows = np.concatenate([*([] if self.complete else map(self._feasible, near)), self.rows])
        nearest: Rows = rows[np.abs(rows - target).sum(axis=1).argmin()]
        return nearest

    def _feasible(self, rows: Rows) -> Rows:
        for constraint in self._constraints:
            rows = rows[constraint.allows(rows)]
        return rows

    def _find(self) -> tuple[Rows, bool]:
        rng = np.random.default_rng(0)
        for attempt in range(_JOIN_ATTEMPTS):
            rows, share, work, last = self._sample(rng)
            complete = share == 1
            if (
                not (complete or attempt)
                and len(rows) <= share * LIST_LIMIT
                and work <= _MOST_COMBINATIONS
            ):
                found, complete = self._enumerate()
                rows = found if complete else np.concatenate([rows, found])
            if not complete:
                rows = distinct(np.concatenate([rows, self._around_diagonal(rng)]))
            if len(rows):
                return rows, complete
            if complete:
                raise RequestError(
                    f"No config is feasible: {last} rules out all that are left. "
                    "Loosen it, or offer other values."
                )
        raise RequestError(
            f"No feasible config turned up in {_JOIN_ATTEMPTS * LIST_LIMIT:,} draws: {last} "
            "rules out all of them. Split it into constraints on fewer parameters each."
        )

    def _sample(self, rng: np.random.Generator) -> tuple[Rows, float, float, str]:
        """Takes the steps, and goes on with a random sample whenever there are too many rows.

        Returns the feasible rows, the share of all rows that were looked at, an estimate of the
        work without sampling, and the label of the last constraint that was applied.
        """
        rows, share, work, label = np.zeros((1, len(self._sizes)), np.int32), 1.0, 0.0, ""
        for step in self._steps:
            if isinstance(step, Constraint):
                rows, label = rows[step.allows(rows)], step.expression.label
                if not len(rows):
                    break
            else:
                total = len(rows) * len(step)
                work += total / share
                share *= min(LIST_LIMIT / total, 1)
                picks = (
                    np.arange(total)
                    if total <= LIST_LIMIT
                    else rng.choice(total, LIST_LIMIT, False)
                )
                rows = _combined(rows, step, picks)
        return rows, share, work, label

    def _enumerate(self) -> tuple[Rows, bool]:
        """Enumerates the feasible rows. Also returns whether it found them all in time."""
        deadline = time.monotonic() + _MOST_SECONDS
        found = [np.zeros((0, len(self._sizes)), np.int32)]
        for block in self._blocks(np.zeros((1, len(self._sizes)), np.int32), self._steps):
            found.append(block)
            if sum(map(len, found)) > LIST_LIMIT or time.monotonic() > deadline:
                return np.concatenate(found), False
        return np.concatenate(found), True

    def _blocks(self, rows: Rows, steps: Sequence[Rows | Constraint]) -> Iterator[Rows]:
        if not steps or not len(rows):
            yield rows
        elif isinstance(step := steps[0], Constraint):
            yield from self._blocks(rows[step.allows(rows)], steps[1:])
        else:
            total = len(rows) * len(step)
            for start in range(0, total, LIST_LIMIT):
                picks = np.arange(start, min(start + LIST_LIMIT, total))
                yield from self._blocks(_combined(rows, step, picks), steps[1:])

    def _around_diagonal(self, rng: np.random.Generator) -> Rows:
        """Looks near the rows of all-small and all-large values, which random draws would miss."""
        columns = np.array(self._columns)
        steps = np.linspace(0, 1, int(self._sizes[columns].max()))[:, None]
        rows = np.zeros((len(steps), len(self._sizes)), np.int32)
        rows[:, columns] = np.rint(steps * (self._sizes[columns] - 1))
        for _ in range(5):
            near = mutated(rng, rows, 2000, self._sizes, columns)
            rows = distinct(self._feasible(np.concatenate([rows, near])))
            if not len(rows):
                break
        return rows


def _combined(rows: Rows, values: Rows, picks: NDArray[Any]) -> Rows:
    """Combines rows with values. `picks` holds indices into all possible combinations."""
    first, second = np.divmod(picks, len(values))
    combined: Rows = rows.take(first, 0)
    for column in np.flatnonzero(values.any(0)):
        combined[:, column] = values[:, column].take(second)
    return combined


def independent_groups(constraints: Sequence[Constraint], sizes: NDArray[Any]) -> list[Group]:
    """Keeps the constraints in order, as an earlier one may prevent an error in a later one."""
    tied = [{column} for column in range(len(sizes))]
    for constraint in constraints:
        touched = [each for each in tied if not each.isdisjoint(constraint.columns)]
        if touched:
            tied = [each for each in tied if each not in touched]
            tied.append(set().union(*touched))
    # Constraints that use no parameter, only the size or the device, are checked first.
    groups = [
        Group([constraint for constraint in constraints if not constraint.columns], sizes, [])
    ]
    for columns in sorted(map(sorted, tied)):
        own = [
            constraint
            for constraint in constraints
            if constraint.columns and constraint.columns[0] in columns
        ]
        groups.append(Group(own, sizes, columns))
    return groups


class Domain:
    """The feasible configs. It lists them if they are few, and draws them if they are many.

    The `deferred` constraints hold only for `in`. Rows are listed and drawn without them.
    `answers` lets the domains of several sizes share each constraint's answers.
    """

    def __init__(
        self,
        choices: Mapping[str, Sequence[Value]],
        constraints: Sequence[Expression] = (),
        fixed: Mapping[str, Any] | None = None,
        deferred: Sequence[Expression] = (),
        answers: Sequence[Answers] = (),
    ) -> None:
        self._fixed, self._deferred = fixed or {}, deferred
        self.choices = {name: tuple(values) for name, values in choices.items()}
        self.sizes = np.array([len(values) for values in self.choices.values()])
        self._positions = [{v: i for i, v in enumerate(vs)} for vs in self.choices.values()]
        answers = answers or [{} for _ in constraints]
        self._constraints = [
            Constraint(expression, self.choices, self._fixed, known)
            for expression, known in zip(constraints, answers, strict=True)
        ]

    @cached_property
    def _groups(self) -> list[Group]:
        return independent_groups(self._constraints, self.sizes)

    def config(self, row: Sequence[int] | Rows) -> Config:
        return {name: vs[i] for (name, vs), i in zip(self.choices.items(), row, strict=True)}

    def row(self, config: Mapping[str, Any]) -> tuple[int, ...] | None:
        """Returns None unless each parameter has one of its listed values."""
        try:
            return tuple(
                p[config[name]] for name, p in zip(self.choices, self._positions, strict=True)
            )
        except (KeyError, TypeError):
            return None

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        row = self.row(config)
        if row is None or not len(self.keep_feasible(np.array([row], np.int32))):
            return False
        return self.meets_deferred(config)

    def meets_deferred(self, config: Mapping[str, Any]) -> bool:
        return all(each.holds({**config, **self._fixed}) for each in self._deferred)

    def keep_feasible(self, rows: Rows) -> Rows:
        for constraint in self._constraints:
            rows = rows[constraint.allows(rows)]
        return rows

    @cached_property
    def known(self) -> Rows | None:
        """The feasible rows that were found, or None if there are too many."""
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
        """Every feasible row, or None if there are too many or some may be missing."""
        return self.known if all(group.complete for group in self._groups) else None

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        """Draws `count` feasible rows at random. They may repeat."""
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
        return self.keep_feasible(mutated(rng, rows, count, self.sizes, np.arange(len(self.sizes))))

    def closest(self, wanted: Mapping[str, Value]) -> Config:
        """Returns the feasible config that is nearest to `wanted`."""
        if wanted in self:
            return {name: wanted[name] for name in self.choices}
        target = [
            p.get(wanted[name], 0) for name, p in zip(self.choices, self._positions, strict=True)
        ]
        row = np.array(target, np.int32)
        # One step often suffices, and finding the feasible rows can take seconds.
        if not len(self.keep_feasible(row[None])):
            adjacent = self.adjacent(row[None])
            one_step = adjacent[np.abs(adjacent - row).sum(axis=1) == 1]
            if len(one_step) == 1:
                return self.config(one_step[0])
        return self.config(np.sum([group.closest(row) for group in self._groups], 0))


class TableDomain(Domain):
    """A domain whose feasible configs are given as a list."""

    def __init__(self, choices: Mapping[str, Sequence[Value]], configs: Sequence[Config]) -> None:
        super().__init__(choices)
        self.known = np.array([self.row(config) for config in configs], np.int32)
        self._members = np.sort(row_keys(self.known))
        self._groups = [Group([], self.sizes, list(range(len(self.sizes))), self.known)]

    def keep_feasible(self, rows: Rows) -> Rows:
        return rows[among(row_keys(rows), self._members)]
