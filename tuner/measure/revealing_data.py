"""Changes of the test data that show errors which ordinary data hides.

Each changes the numbers of one input in place. It keeps what a right kernel may rely on: an order
along an axis, and a pattern of zeros.
"""

from typing import Any

import numpy as np

from tuner.space.plan import Array

# A spike is this many times the largest value, and all other values add up to a few spikes.
_SPIKE, _OTHERS = 16, 128
_LEAD = 1 / 32
# If over this share of the values are 0, as in a triangular matrix, their places matter.
_MANY_ZEROS = 1 / 8


def orders(numbers: Array) -> dict[int, int]:
    """For each axis along which the numbers are sorted: 1 if they rise, and -1 if they fall."""
    found = {}
    for axis in range(numbers.ndim):
        along = np.moveaxis(numbers, axis, 0)
        rises, falls = (along[1:] > along[:-1]).any(), (along[1:] < along[:-1]).any()
        if rises != falls:
            found[axis] = 1 if rises else -1
    return found


def spikes_at_the_ends(numbers: Array, rng: np.random.Generator) -> None:
    """Lets the ends decide a sum or a maximum. One of a million equal terms would not be missed."""
    directions = {*orders(numbers).values()}
    if numbers.dtype.kind == "f":
        spike = _damp(numbers)
        if 1 not in directions:
            _set_end(numbers, 0, spike / 2)
        if -1 not in directions:
            _set_end(numbers, -1, spike)
    elif not directions:
        # A sum of integers is exact anyway.
        _move_extremes(numbers, first=numbers.min(), last=numbers.max())


def least_value_at_an_end(numbers: Array, rng: np.random.Generator) -> None:
    directions = {*orders(numbers).values()}
    if not directions:
        _move_extremes(numbers, first=numbers.max(), last=numbers.min())
    elif numbers.dtype.kind == "f" and len(directions) == 1:
        # The low end of sorted data got no spike.
        spike = _damp(numbers)
        _set_end(numbers, 0 if directions == {1} else -1, -spike)


def _damp(numbers: Array) -> float:
    """Makes the numbers small, and returns the height of a spike among them."""
    spike = min(_SPIKE * float(np.abs(numbers).max()), float(np.finfo(numbers.dtype).max))
    numbers *= min(_OTHERS / numbers.size, 1)
    return spike


def _has_many_zeros(numbers: Array) -> bool:
    return bool(np.count_nonzero(numbers) < (1 - _MANY_ZEROS) * numbers.size)


def _set_end(numbers: Array, place: int, value: Any) -> None:
    if numbers.flat[place] or not _has_many_zeros(numbers):
        numbers.flat[place] = value


def _move_extremes(numbers: Array, first: Any, last: Any) -> None:
    """Makes the two extremes occur only at the ends. Of floats, `first` is the largest."""
    half = (float(last) - float(first)) / 2
    middle = float(first) + (half if numbers.dtype.kind == "f" else int(half))
    is_extreme = (numbers == first) | (numbers == last)
    if _has_many_zeros(numbers):
        is_extreme &= numbers != 0
    numbers[is_extreme] = middle
    if numbers.dtype.kind == "f":
        # The next value may be within rounding of an extreme.
        first, last = first + _LEAD * abs(first), last - _LEAD * abs(last)
    _set_end(numbers, 0, first)
    _set_end(numbers, -1, last)


def varied(numbers: Array, rng: np.random.Generator) -> None:
    """Replaces constant data by values up to that constant, or up to 1 if it is 0."""
    if numbers.min() == numbers.max():
        values = (float(numbers.flat[0]) or 1) * rng.uniform(0.125, 1, numbers.shape)
        numbers[...] = values if numbers.dtype.kind == "f" else np.rint(values)


def has_offset(numbers: Array) -> bool:
    """Whether they are like 1000 ± 1. The offset's rounding errors then hide real ones."""
    low, high = float(numbers.min()), float(numbers.max())
    return numbers.dtype.kind == "f" and 0 < 4 * (high - low) < max(low, -high)


def without_offset(numbers: Array, rng: np.random.Generator) -> None:
    """Moves the values close to zero. They keep their sign."""
    if has_offset(numbers):
        low, high = numbers.min(), numbers.max()
        margin = (high - low) / 8
        numbers -= low - margin if low > 0 else high + margin
