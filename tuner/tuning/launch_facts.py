"""The group size, work-items and local bytes of many configs at once, without making plans."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.expr.expression import Expression
from tuner.space.domain import Floats, Rows
from tuner.space.geometry import whole_numbers
from tuner.space.problem import Problem
from tuner.trial import Value

# An expression with more combinations of values would slow the proposals, so it counts as unknown.
_MOST_COMBINATIONS = 50_000


class _Table:
    """An expression's number for each row. It is computed once for each combination of values."""

    def __init__(
        self,
        expression: Expression,
        number: Callable[[Any], float],
        unknown: float,
        choices: Mapping[str, Sequence[Value]],
        fixed: Mapping[str, Any],
    ) -> None:
        self._expression, self._number, self._unknown = expression, number, unknown
        self._own = {name: choices[name] for name in expression.needs if name in choices}
        self._fixed, self._columns = fixed, [list(choices).index(name) for name in self._own]
        self._shape = [len(values) for values in self._own.values()]
        count = math.prod(self._shape)
        self._known = np.full(count, np.nan) if count <= _MOST_COMBINATIONS else None

    def __call__(self, rows: Rows) -> Floats:
        if self._known is None:
            return np.full(len(rows), self._unknown)
        own = rows[:, self._columns]
        codes = np.ravel_multi_index(tuple(own.T), self._shape) if self._own else 0 * rows[:, 0]
        new = np.flatnonzero(np.isnan(self._known[codes]))
        new = new[np.unique(codes[new], return_index=True)[1]]
        self._known[codes[new]] = [*map(self._compute, own[new].tolist())]
        return np.asarray(self._known[codes])

    def _compute(self, indices: Sequence[int]) -> float:
        values = {name: vs[i] for (name, vs), i in zip(self._own.items(), indices, strict=True)}
        try:
            return self._number(self._expression({**self._fixed, **values}))
        except RequestError:
            # The expression of a launch that `when` leaves out need not work.
            return self._unknown


def _count(lengths: Any) -> float:
    return 1 if lengths is None else max(math.prod(whole_numbers("", lengths)), 1)


class LaunchFacts:
    """With `kernel`, only its launches count."""

    def __init__(
        self, problem: Problem, choices: Mapping[str, Sequence[Value]], kernel: str | None = None
    ) -> None:
        def table(expression: Expression, number: Callable[[Any], float], unknown: float) -> _Table:
            return _Table(expression, number, unknown, choices, problem.context)

        self.problem, self.device = problem, problem.device
        self._launches = [
            [
                table(launch.when, bool, 0),
                table(launch.local_size, _count, 1),
                table(launch.global_size, _count, 2**40),
                *(table(part, float, 0) for part in launch.local_bytes),
            ]
            for launch in problem.space.launches
            if kernel in (None, launch.kernel)
        ]

    def __call__(self, rows: Rows) -> tuple[Floats, Floats, Floats]:
        """The group size, work-items and local bytes of each row's launch with the most items."""
        most = np.zeros((3, len(rows)))
        for tables in self._launches:
            runs, group, items, *parts = (table(rows) for table in tables)
            own = [group, np.maximum(items, group), np.maximum(sum(parts), 0)]
            # Of equals the last counts, because those before it usually just prepare its data.
            most = np.where(runs * own[1] >= np.maximum(most[1], 1), own, most)
        return np.maximum(most[0], 1), np.maximum(most[1], 1), most[2]
