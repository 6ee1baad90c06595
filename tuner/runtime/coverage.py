"""Remembers the sizes and scalars with which a config has passed, and so which calls are covered.

The record is a file in the user's cache folder. It is not in the database, because an application
may lack the right to write there, and must not wait for it.
"""

import json
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tuner.measure.case_sizes import holds_at_any_size, kernel_names, lengths, roundness
from tuner.space.catalog import is_generated
from tuner.space.fingerprint import fingerprint, geometry_key, verdict_key
from tuner.space.formula import Scalars
from tuner.space.problem import Problem
from tuner.system import machine
from tuner.trial import Config, config_key

# The names of two facts beside the dimensions and scalars, which cannot have a space in theirs.
_ELEMENTS, PITCH = "all elements", "row pitch"
# A small whole number may be a mode, so each is a class of its own.
_MOST_MODES = 8
# Loops are unrolled by the divisors of this.
UNROLLED = 240
# A kernel that fails below some length, such as that of its tile, works from this one up.
_LONGEST_TILE = 1024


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
    """The values that each dimension and each scalar had in the checks that one config passed."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = {}

    def add(self, problem: Problem, scalars: Scalars) -> None:
        given = {**problem.space.scalar_defaults, **scalars}
        for name, value in [*problem.size.values.items(), *_numbers(given)]:
            self.add_value(name, value)
        self.add_value(_ELEMENTS, _elements(problem))

    def add_value(self, name: str, value: float) -> None:
        if repr(value := +value) not in map(repr, self._values.setdefault(name, [])):
            self._values[name].append(value)

    def values(self, name: str) -> list[float]:
        return self._values.get(name, [])

    def read(self, scope: str) -> None:
        # A file that is missing or damaged only costs a check.
        with suppress(OSError, ValueError, TypeError, AttributeError):
            for name, values in json.loads(_path(scope).read_bytes()).items():
                for value in values:
                    self.add_value(name, value)

    def write(self, scope: str) -> None:
        self.read(scope)
        with suppress(OSError):
            _path(scope).parent.mkdir(parents=True, exist_ok=True)
            _path(scope).write_text(json.dumps(self._values))

    def has_size(self, problem: Problem) -> bool:
        counts, is_ours = lengths(problem), is_generated(problem.space)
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

    def has_scalars(self, scalars: Scalars) -> bool:
        return all(self._has_number(name, value) for name, value in _numbers(scalars))

    def _has_number(self, name: str, number: float) -> bool:
        wanted = _class_of(number)
        classes = [*map(_class_of, self.values(name))]
        if isinstance(wanted, str):
            return wanted in classes
        is_positive, magnitude, _ = wanted
        usual = (each for each in classes if not isinstance(each, str))
        was_as_large = any(each[0] == is_positive and each[1] >= magnitude for each in usual)
        if isinstance(number, float):
            return was_as_large
        divisors = (math.gcd(int(each), UNROLLED) for each in self.values(name) if each)
        return was_as_large and any(number % each == 0 for each in divisors)


def scalar_classes(scalars: Scalars) -> Hashable:
    """Calls whose scalars have the same classes need the same checks."""
    return tuple([(name, _class_of(number)) for name, number in _numbers(scalars)])


def _class_of(number: float) -> str | tuple[bool, int, int]:
    """A special value stands for itself. Any other has a sign, a magnitude and divisors."""
    if isinstance(number, float):
        if number in (0, 1, -1) or not math.isfinite(number):
            return repr(number)
        return number > 0, math.frexp(number)[1] // 4, 0
    if abs(number) <= _MOST_MODES:
        return repr(number)
    return number > 0, _bits(abs(number)), math.gcd(number, UNROLLED)


def _numbers(scalars: Scalars) -> Iterator[tuple[str, float]]:
    for name, value in scalars.items():
        yield from _parts(name, value.item())


def _parts(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """The numbers in a vector or a struct, named by their places."""
    if isinstance(value, int | float):
        yield name, +value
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


def _path(scope: str) -> Path:
    return machine.cache_folder() / "passed" / scope
