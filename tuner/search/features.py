"""Turns configs into points that a model can measure distances between."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.space.domain import Rows
from tuner.trial import Value

Floats = NDArray[np.float64]

_MOST_CATEGORIES = 32


def _unit(column: Floats) -> Floats:
    return np.asarray((column - column.min()) / (np.ptp(column) or 1))


def _encode(values: tuple[Value, ...]) -> list[Floats]:
    """The features of one parameter, each a number from 0 to 1 for every value."""
    if len(values) <= 2:
        return [np.arange(2.0)] if len(values) == 2 else []
    if any(isinstance(value, str) for value in values):
        return list(np.eye(len(values))[:_MOST_CATEGORIES] * 0.5**0.5)
    numbers = np.array(values, dtype=float)
    if numbers.min() < 0:
        return [_unit(numbers)]
    magnitude = np.log2(np.maximum(numbers, numbers[numbers > 0].min() / 2))
    # Hardware favours powers of two, whatever their size.
    round_number = (magnitude % 1 == 0).astype(float)
    return [_unit(magnitude)] + ([round_number] if np.ptp(round_number) else [])


class Features:
    """Knows values only: never a parameter's name, nor the space."""

    def __init__(self, choices: Sequence[tuple[Value, ...]]) -> None:
        self._tables = [
            (column, table) for column, values in enumerate(choices) for table in _encode(values)
        ]

    def __call__(self, rows: Rows) -> Floats:
        points = np.empty((len(rows), len(self._tables)))
        for i, (column, table) in enumerate(self._tables):
            points[:, i] = table[rows[:, column]]
        return points
