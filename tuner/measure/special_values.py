"""Test data with the values that random numbers never hit, and what counts as right for it."""

from dataclasses import replace
from typing import Any

import numpy as np

from tuner.measure.data import Dataset
from tuner.measure.expected import Expected
from tuner.measure.reference import Reference
from tuner.space.fields import as_numbers, column_views, columns
from tuner.space.plan import Array, Arrays
from tuner.system.shared_memory import SharedArray, SharedMemory

# Two values in so many become special, all in the second half. The first stays free of NaN.
_SPACING, _MOST_VALUES = 32, 2**16
# The usual data tests the accuracy. Here a result only has to be about right.
_ROUGHLY = 2.0**-10
_NUDGE, _NUDGES, _NUDGE_FACTOR = 2.0**-18, 3, 8


def special_values(dtype: np.dtype[Any], only_finite: bool = False) -> Array:
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, max(low, -1), 0, 1, high - 1, high], dtype)
    facts = np.finfo(dtype)
    # A product of three must not overflow, or the order of a sum would decide between inf and NaN.
    huge = float(facts.max) ** 0.3
    sizes = [0, facts.smallest_subnormal, facts.tiny, 1 / huge, 1, huge]
    sizes += [] if only_finite else [np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def add_special_values(dataset: Dataset, rng: np.random.Generator, only_finite: bool) -> None:
    """Changes the inputs in place. Arrays of one size share half of the places, so pairs occur."""
    shared = rng.random(_MOST_VALUES // 2)
    for name, stored in dataset.inputs.items():
        for view in column_views(name, stored.open(writable=True)).values():
            if view.dtype.kind not in "iuf":
                continue
            count = min(view.size // _SPACING + 1, shared.size)
            shares = np.concatenate([shared[:count], rng.random(count)])
            # The last values have code of their own in most kernels.
            places = [*((1 + shares) / 2 * view.size).astype(int), view.size - 1]
            view.flat[places] = rng.choice(special_values(view.dtype, only_finite), len(places))


class ByPlainKernel(Expected):
    """The outputs of the baseline. A user's reference may treat NaN in another way, or refuse it.

    The bounds start exact. `widen` then allows for results that hang on the last bit, such as the
    sine of a huge number or a sum in which huge numbers cancel.
    """

    def __init__(self, memory: SharedMemory, dataset: Dataset, reference: Reference) -> None:
        super().__init__(dataset)
        self._memory, self._reference = memory, reference
        self._inputs = columns(dataset.open_inputs())
        self._exact, self._is_final = self._results(self._inputs), False
        self._set_bounds({name: (exact, exact) for name, exact in self._exact.items()})

    def _results(self, inputs: Arrays) -> Arrays:
        return {name: as_numbers(each) for name, each in self._reference(inputs).items()}

    def _set_bounds(self, ranges: dict[str, tuple[Array, Array]]) -> None:
        pairs = {}
        for name, (low, high) in ranges.items():
            shared_low = self._shared(low)
            pairs[name] = shared_low, shared_low if high is low else self._shared(high)
        self.dataset = replace(self.dataset, bounds=pairs)

    def _shared(self, bound: Array) -> SharedArray:
        shared = self._memory.allocate(bound.shape, bound.dtype)
        shared.open(writable=True)[:] = bound
        return shared

    @np.errstate(all="ignore")
    def widen(self) -> bool:
        if self._is_final:
            return False
        self._is_final, rng = True, np.random.default_rng(0)
        # Integer results of integers are exact.
        kinds = "fiu" if any(x.dtype.kind == "f" for x in self._exact.values()) else "f"
        ranges = {name: (exact, exact) for name, exact in self._exact.items()}
        for _ in range(_NUDGES):
            inputs = {
                n: _nudged(x, rng) if x.dtype.kind in kinds else x for n, x in self._inputs.items()
            }
            for name, result in self._results(inputs).items():
                ranges[name] = np.fmin(ranges[name][0], result), np.fmax(ranges[name][1], result)
        self._set_bounds({name: _with_slack(self._exact[name], *x) for name, x in ranges.items()})
        return True


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    shares = _NUDGE * rng.random(array.shape, np.float32)
    if array.dtype.kind != "f":
        return np.asarray(array - (array * shares).astype(array.dtype))
    return np.asarray(array * (1 - _NUDGE + 2 * shares.astype(float)), array.dtype)


def _with_slack(exact: Array, low: Array, high: Array) -> tuple[Array, Array]:
    if exact.dtype.kind != "f":
        # An integer that a nudge moves was made from a float, and may have wrapped.
        facts, is_steady = np.iinfo(exact.dtype), low == high
        return np.where(is_steady, low, facts.min), np.where(is_steady, high, facts.max)
    is_finite = np.isfinite(exact)
    typical = np.median(np.abs(exact[is_finite])) if is_finite.any() else 0
    slack = _NUDGE_FACTOR * (high - low) + _ROUGHLY * np.maximum(np.abs(exact), typical)
    slack += np.finfo(exact.dtype).tiny
    return np.where(is_finite, low - slack, exact), np.where(is_finite, high + slack, exact)
