"""What the model knows of a config before it has run: its features, and how promising it is."""

import math
from collections.abc import Sequence

import numpy as np

from tuner.space.domain import Domain, Floats, Rows
from tuner.space.launch_facts import LaunchFacts
from tuner.trial import Value

_MOST_CATEGORIES = 32
# A number that is no power of two is taken to be at least this likely to win as one that is.
_LEAST_ODDS = 1 / 8
# A parameter that goes no higher, such as a tile's size, often wins with 3, 5 or 6.
_SMALL_COUNT = 16
_SAMPLED_ROWS = 128
# A feature that varies less would only add noise.
_LEAST_RANGE = 1e-3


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
    return [_unit(magnitude)] + ([round_number] if np.ptp(round_number) else [])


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
