"""Remembers the sizes and scalars with which a config has passed, and so which calls are covered.

The record is in the user's cache folder. It is not in the database, because an application
may lack the right to write there, and must not wait for it.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tuner.expr.formula import Scalars
from tuner.measure.case_sizes import holds_at_any_size, kernel_names, lengths, roundness
from tuner.space.fingerprint import fingerprint, geometry_key, verdict_key
from tuner.space.problem import Problem
from tuner.system import cache
from tuner.trial import Config, config_key

# A key beside the dimensions and the scalars. No name of theirs can have a space.
_ELEMENTS = "all elements"
# A small whole number may be a mode, so each is a class of its own.
_MOST_MODES = 8
# A larger whole number is a seed or the like. All such numbers count as one magnitude.
_LARGEST_COUNT = 2**20
# Loops are unrolled by the divisors of this.
_UNROLLED = 240
# A kernel that fails below some length, such as that of its tile, works from this one up.
_LONGEST_TILE = 1024
# On a shorter dimension, a scalar such as a radius may not take effect.
_ROOM_FOR_A_SCALAR = 256

# The value of each dimension and of each scalar in one case.
Point = dict[str, float]


def scope_of(problem: Problem, config: Config, check_key: str) -> str:
    """A digest of all that a check depends on, apart from what a `Coverage` compares."""
    # Launches and buffers follow from the space's expressions, which stand for all sizes.
    if holds_at_any_size(problem):
        launches = fingerprint(geometry_key(problem.space), sorted(kernel_names(problem, config)))
    else:
        launches = verdict_key(problem, config, check_key)
    program = problem.plan(config).program_key
    own = (problem.device.model, program, config_key(config), problem.size.dtype)
    return fingerprint(own, launches, check_key)


class Coverage:
    """The cases that one config has passed."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        # Whether the config was right on crops. None until that has been tried.
        self.takes_crops: bool | None = None

    def add(self, problem: Problem, scalars: Scalars) -> None:
        numbers = _numbers({**problem.space.scalar_defaults, **scalars})
        self._add({**problem.size.values, **dict(numbers), _ELEMENTS: _elements(problem)})

    def _add(self, point: Point) -> None:
        # As text, NaN equals NaN.
        if repr(point) not in map(repr, self._points):
            self._points.append(point)

    def values(self, name: str) -> list[float]:
        return [point[name] for point in self._points if name in point]

    def read(self, scope: str) -> None:
        # An entry that is missing or damaged only costs a check.
        with suppress(ValueError, TypeError, KeyError):
            stored = cache.read_json(f"passed/{scope}")
            for point in stored["points"]:
                self._add(dict(point))
            if self.takes_crops is None:
                self.takes_crops = stored["takes_crops"]

    def write(self, scope: str) -> None:
        self.read(scope)
        stored = {"points": self._points, "takes_crops": self.takes_crops}
        cache.write_json(f"passed/{scope}", stored)

    def covers(self, problem: Problem, scalars: Scalars) -> bool:
        """cltune's own kernels take any scalar."""
        if not self.has_size(problem):
            return False
        return problem.space.is_generated or self._has_scalars(problem, scalars)

    def has_size(self, problem: Problem) -> bool:
        counts, is_ours = lengths(problem), problem.space.is_generated
        for name, value in problem.size.values.items():
            if value not in self.values(name) and not (
                name in counts and self._has_length(name, value, is_ours)
            ):
                return False
        # An index of 16 or 24 bits overflows at a number of elements, whatever the shape is.
        most = max(self.values(_ELEMENTS), default=0)
        return bool(most) and (is_ours or _bits(_elements(problem)) <= _bits(most))

    def _has_length(self, name: str, length: int, is_ours: bool) -> bool:
        checked = [*map(int, self.values(name))]
        was_as_long = any(each >= length for each in checked)
        was_as_ragged = any(each > 0 and length % roundness(each) == 0 for each in checked)
        was_as_short = any(_bits(each) <= _bits(min(length, _LONGEST_TILE)) for each in checked)
        return was_as_long and was_as_ragged and (was_as_short or is_ours)

    def _has_scalars(self, problem: Problem, scalars: Scalars) -> bool:
        """One case must have had all scalars, because a factor of 0 hides what another does."""
        wanted = dict(_numbers({**problem.space.scalar_defaults, **scalars}))
        counts = {name: number for name, number in wanted.items() if isinstance(number, int)}
        # With two counts, a smaller one may mean more work, as with the start of a range.
        may_be_smaller = sum(abs(each) <= _LARGEST_COUNT for each in counts.values()) < 2

        def covers(point: Point) -> bool:
            return all(
                point.get(name, 0) >= min(length // 2, _ROOM_FOR_A_SCALAR)
                for name, length in lengths(problem).items()
            ) and all(
                name in point and _stands_for(point[name], number, may_be_smaller)
                for name, number in wanted.items()
            )

        return not wanted or (
            any(map(covers, self._points)) and all(map(self._has_divisors, counts, counts.values()))
        )

    def _has_divisors(self, name: str, count: int) -> bool:
        """A check at 8 does not cover 6, because a loop may be unrolled by 4."""
        checked = [*map(int, self.values(name))]
        return count in checked or any(x and count % math.gcd(x, _UNROLLED) == 0 for x in checked)


def _stands_for(checked: float, number: float, may_be_smaller: bool) -> bool:
    theirs, ours = _class_of(checked), _class_of(number)
    if isinstance(theirs, str) or isinstance(ours, str):
        return theirs == ours
    if theirs.is_positive != ours.is_positive or theirs.magnitude < ours.magnitude:
        return False
    return theirs.magnitude == ours.magnitude or may_be_smaller or isinstance(number, float)


class _ScalarClass(NamedTuple):
    is_positive: bool
    magnitude: int
    divisors: int = 0


def scalar_classes(scalars: Scalars) -> Hashable:
    """Calls whose scalars have the same classes need the same checks."""
    return tuple([(name, _class_of(number)) for name, number in _numbers(scalars)])


def _class_of(number: float) -> str | _ScalarClass:
    """A special value is a class of its own, which its text names."""
    if isinstance(number, float):
        if number in (0, 1, -1) or not math.isfinite(number):
            return repr(number)
        return _ScalarClass(number > 0, math.frexp(number)[1] // 4)
    if abs(number) <= _MOST_MODES:
        return repr(number)
    return _ScalarClass(
        number > 0, _bits(min(abs(number), _LARGEST_COUNT + 1)), math.gcd(number, _UNROLLED)
    )


def _numbers(scalars: Scalars) -> Iterator[tuple[str, float]]:
    for name, value in scalars.items():
        yield from _parts(name, value.item())


def _parts(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """The numbers in a vector or a struct, named by their places."""
    if isinstance(value, int | float):
        yield name, value if isinstance(value, float) else int(value)
    elif isinstance(value, complex):
        yield from _parts(name, (value.real, value.imag))
    elif isinstance(value, np.ndarray):
        yield from _parts(name, value.tolist())
    elif isinstance(value, tuple | list):
        for place, part in enumerate(value):
            yield from _parts(f"{name}.{place}", part)


def _elements(problem: Problem) -> int:
    return max(buffer.count for buffer in problem.buffers)


def _bits(count: float) -> int:
    """How many bits the largest index under this count needs."""
    return (int(count) - 1).bit_length()
