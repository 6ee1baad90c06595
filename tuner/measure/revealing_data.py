"""Changes of the test data that show errors which ordinary data hides.

Each takes the numbers of one input, and changes them in place.
"""

from typing import Any

import numpy as np

from tuner.space.plan import Array

# A spike is this many times the largest value, and all other values add up to a few spikes.
_SPIKE, _OTHERS = 16, 128
# Two inputs must not get the same values, so all draw from one generator.
_RNG = np.random.default_rng(0)


def _order(numbers: Array) -> int:
    """1 if they rise, -1 if they fall, and otherwise 0. A kernel may rely on an order."""
    rises, falls = (numbers[1:] > numbers[:-1]).any(), (numbers[1:] < numbers[:-1]).any()
    return int(rises) - int(falls)


def spikes_at_the_ends(numbers: Array) -> None:
    """Lets the ends decide a sum or a maximum. One of a million equal terms would not be missed."""
    if numbers.dtype.kind != "f":
        # A sum of integers is exact anyway.
        return _set_ends(numbers, first=numbers.min(), last=numbers.max())
    order = _order(numbers)
    spike = min(_SPIKE * float(np.abs(numbers).max()), float(np.finfo(numbers.dtype).max))
    numbers *= min(_OTHERS / numbers.size, 1)
    if order <= 0:
        numbers[0] = spike / 2
    if order >= 0:
        numbers[-1] = spike
    return None


def least_value_last(numbers: Array) -> None:
    _set_ends(numbers, first=numbers.max(), last=numbers.min())


def _set_ends(numbers: Array, first: Any, last: Any) -> None:
    """Makes the two extremes occur only at the ends."""
    if not _order(numbers):
        half = (float(last) - float(first)) / 2
        middle = float(first) + (half if numbers.dtype.kind == "f" else int(half))
        numbers[(numbers == first) | (numbers == last)] = middle
        numbers[0], numbers[-1] = first, last


def varied(numbers: Array) -> None:
    """Replaces constant data by values up to that constant, or up to 1 if it is 0."""
    if numbers.min() == numbers.max():
        most = float(numbers[0]) or 1
        shares = _RNG.uniform(0.125, 1, numbers.size)
        numbers[:] = most * shares if numbers.dtype.kind == "f" else np.rint(most * shares)


def has_offset(numbers: Array) -> bool:
    """Whether they are like 1000 ± 1. The offset's rounding errors then hide real ones."""
    low, high = float(numbers.min()), float(numbers.max())
    return numbers.dtype.kind == "f" and 0 < 4 * (high - low) < max(low, -high)


def without_offset(numbers: Array) -> None:
    """Moves the values close to zero. They keep their sign and their order."""
    if has_offset(numbers):
        low, high = numbers.min(), numbers.max()
        numbers -= low - (high - low) / 8 if low > 0 else high + (high - low) / 8
