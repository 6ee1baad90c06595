"""How far each output value may be from the reference. See docs/verification.md.

`RoundingEstimator` measures how far rounding can move each value. The `fill_` functions turn that
measurement, or the user's rtol and atol, into bounds.

The reference runs on float64 copies of the inputs, and at the kernel's precision. Both results are
right, and so is any value between them, because the two may decide a tie such as `x > 0.3f`
differently. Beyond them, a float may be off by about this, with the terms of `Rounding`:

    epsilon * (1 + _BASE_ROUNDINGS + summing) * size + _NOISE_FACTOR * noise
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import MachineError, RequestError, VariantError
from tuner.measure.reference_calls import Reference
from tuner.measure.setup import Setup
from tuner.space.criterion import Bounds, blocks
from tuner.space.dtypes import as_numbers, comparable, has_floats
from tuner.space.plan import Array, Arrays, BufferPlan

# An unusual seed. With the user's own, the random changes would correlate with the data.
_SEED = 0x5D1C_7A3E_91B4
_MOVES = 3
# A value's sensitivity is raised to that of similar values, but by at most this factor.
_MOST_LIFT = 256
_SAMPLE = 2**16
_DRIFT_SAMPLE = 2**17
# A sum that is off by more than this share is wrong, in whatever order it was added.
_MOST_DRIFT = 2.0**-10
# Room for a few dozen roundings and for library functions, in units of epsilon.
_BASE_ROUNDINGS = 64
# A kernel may be this many times as far off as the reference is at the kernel's precision.
_NOISE_FACTOR = 8
# That allowance is at most this share of the largest value.
_MOST_NOISE = 2.0**-10


@dataclass(frozen=True)
class Rounding:
    """How far rounding can move the values of one output. Arrays are flat."""

    # The error of summing, in epsilons of a value's size.
    summing: float
    # The same for a sum whose partial sums were much larger, in epsilons of `size`.
    cancelled: float = 0.0
    # The size of the numbers that each value is made from. For 1000.1 - 1000, it is 1000.
    size: Array | float = 0.0
    # The reference's result at the kernel's precision.
    rounded: Array | None = None
    # The typical distance of that result from the exact one, for values of each magnitude.
    noise: Array | float = 0.0


def epsilon(dtype: np.dtype[Any]) -> float:
    """The epsilon of the arithmetic. Half precision is stored as such, but computed in float32."""
    return min(float(np.finfo(comparable(dtype)).eps), float(np.finfo(np.float32).eps))


def rounding_from_shapes(output: BufferPlan, buffers: Sequence[BufferPlan]) -> Rounding:
    """Estimates the rounding without measuring. The errors of a sum add up as a random walk."""
    inputs = [buffer for buffer in buffers if buffer.is_input]
    longest = [max(buffer.shape, default=1) for buffer in inputs if len(buffer.shape) > 1]
    return Rounding(math.sqrt(max([1, *longest, *(b.count / output.count for b in inputs)])))


class RoundingEstimator:
    """Runs the reference on changed inputs. The reference is a user's function or a kernel."""

    def __init__(self, reference: Reference, inputs: Arrays, exact: Arrays) -> None:
        self._reference, self._inputs, self._exact = reference, inputs, exact
        self._floats = [name for name, array in inputs.items() if has_floats(array)]
        self._rng = np.random.default_rng(_SEED)

    def _results(self, arguments: Arrays) -> Arrays:
        """Returns {} if the reference refuses these inputs, as it may if they are not valid."""
        try:
            return {name: as_numbers(each) for name, each in self._reference(arguments).items()}
        except MachineError:
            raise
        except (RequestError, VariantError):
            return {}

    @np.errstate(all="ignore")
    def measure(
        self, outputs: Sequence[BufferPlan], buffers: Sequence[BufferPlan]
    ) -> list[Rounding]:
        floats = [buffer for buffer in outputs if has_floats(buffer)]
        probing = bool(floats and self._floats and self._reference.computes)
        sizes = self._sensitivities(floats) if probing else {}
        terms = self._terms(floats) if probing else {}
        rounded, narrowed = self._at_low_precision()
        found = []
        for buffer in outputs:
            exact, coarse = self._exact[buffer.name], rounded.get(buffer.name)
            if buffer not in floats:
                found.append(Rounding(0, rounded=None if narrowed else coarse))
                continue
            by_shapes = rounding_from_shapes(buffer, buffers).summing ** 2
            count = max(by_shapes, terms.get(buffer.name, 0))
            drift, cancelled = self._drift(round(count), buffer.dtype)
            size = _near_zero(exact, has_float_inputs=probing)
            if (moved := sizes.get(buffer.name)) is not None:
                lifted = np.minimum(_pooled(moved, exact), _MOST_LIFT * moved)
                size = np.maximum(np.maximum(moved, lifted, out=moved), size)
            rounding = Rounding(max(math.sqrt(count), drift), cancelled, size)
            if coarse is not None:
                scale = _precision_ratio(buffer, coarse, narrowed)
                noise = scale * _pooled(_distance(coarse, exact), exact)
                rounding = replace(rounding, rounded=coarse if scale == 1 else None, noise=noise)
            found.append(rounding)
        return found

    def _sensitivities(self, outputs: Sequence[BufferPlan]) -> Arrays:
        """Returns how far each value moves, for a relative change of 1 in the inputs.

        The step is much larger than a rounding error, and the result is scaled down. So a value
        that jumps at a threshold is allowed only a small share of that jump.
        """
        step = math.sqrt(max(epsilon(buffer.dtype) for buffer in outputs))
        most: Arrays = {}
        for _ in range(_MOVES):
            arguments = self._reference.arguments(self._inputs)
            for name in self._floats:
                self._move(as_numbers(arguments[name]), step)
            if not (results := self._results(arguments)):
                continue
            for name in (buffer.name for buffer in outputs):
                moved = _distance(results[name], self._exact[name])
                most[name] = np.maximum(moved, most.get(name, 0), out=moved)
        return {name: np.divide(moved, step, out=moved) for name, moved in most.items()}

    def _move(self, numbers: Array, step: float) -> None:
        """Changes each number by half a step to a whole step, up or down at random."""
        for _, (block,) in blocks(numbers):
            shares = self._rng.random(block.size, np.float32) - 0.5
            block += block * (step * (shares + np.copysign(np.float32(0.5), shares)))

    def _terms(self, outputs: Sequence[BufferPlan]) -> dict[str, float]:
        """Estimates how many inputs go into one value, from how many values one input changes."""
        arguments = self._reference.arguments(self._inputs)
        numbers = max((as_numbers(arguments[name]) for name in self._floats), key=np.size)
        middle = numbers[numbers.size // 2 :][:1024]
        middle[np.nan_to_num(np.abs(middle), posinf=0).argmax()] /= 2
        results = self._results(arguments)
        return {
            b.name: numbers.size
            * float(np.mean(_distance(results[b.name], self._exact[b.name]) > 0))
            for b in outputs
            if results
        }

    def _drift(self, terms: int, dtype: np.dtype[Any]) -> tuple[float, float]:
        """Returns the epsilons that a running sum of `terms` inputs loses.

        Equal inputs lose the most. The first figure is relative to the largest partial sum so far.
        The second is relative to the present one, and is larger if the sum rises and then falls.
        """
        most, computed = np.zeros(2), np.result_type(comparable(dtype), np.float32)
        for numbers in (as_numbers(self._inputs[name]) for name in self._floats):
            # A prefix sum's values have half of all terms on average, so take twice as many.
            length = min(2 * terms, numbers.size)
            count = min(numbers.size // length, max(_DRIFT_SAMPLE // length, 1))
            runs = numbers[: count * length].reshape(count, length)
            exact = runs.cumsum(1, np.longdouble if computed.itemsize == 8 else np.float64)
            lost = np.maximum.accumulate(_distance(runs.cumsum(1, computed), exact), 1)
            size = np.maximum(np.abs(exact), np.sqrt(np.square(runs, dtype=float).cumsum(1)))
            peak = np.maximum.accumulate(size, 1)
            allowed = np.minimum(2 * lost, _MOST_DRIFT * peak)
            most = np.fmax(most, [np.fmax.reduce(allowed / x, None) for x in (peak, size)])
        return float(most[0]) / epsilon(dtype), float(most[1]) / epsilon(dtype)

    def _at_low_precision(self) -> tuple[Arrays, bool]:
        """Runs the reference at float32 or less. Also returns whether inputs were narrowed."""
        inputs = self._inputs
        if not self._reference.widens:
            return {}, False
        floats = [name for name in self._floats if not inputs[name].dtype.fields]
        # If only some inputs are float64, the kernel itself works with that mixture of types.
        narrowed = all(comparable(inputs[name].dtype).itemsize == 8 for name in floats)
        types = {n: np.dtype("c8" if inputs[n].dtype.kind == "c" else "f4") for n in floats}
        arguments = {
            name: array.astype(types.get(name, array.dtype) if narrowed else array.dtype)
            for name, array in inputs.items()
        }
        return (self._results(arguments), narrowed) if floats else ({}, False)

    def ignored_input(self) -> str:
        """Returns the name of an input on which no result depends, or ""."""
        if not self._reference.computes:
            return ""
        return next(filter(self._is_ignored, self._inputs), "")

    @np.errstate(all="ignore")
    def _is_ignored(self, name: str) -> bool:
        is_float = name in self._floats
        # Integers are set to zero. That is safe only for a function, which can refuse them.
        if not (is_float or self._reference.is_safe):
            return False
        arguments = self._reference.arguments(self._inputs)
        numbers = as_numbers(arguments[name]) if is_float else arguments[name]
        if not numbers.any():
            return False
        numbers[...] = numbers / 2 if is_float else 0
        results = self._results(arguments)
        same = (np.array_equal(x, self._exact[n], equal_nan=True) for n, x in results.items())
        return bool(results) and all(same)


def _precision_ratio(output: BufferPlan, coarse: Array, narrowed: bool) -> float:
    """Scales down the errors of a result that had a lower precision than the kernel has."""
    own = float(np.finfo(comparable(output.dtype)).eps)
    coarsest = own
    if coarse.dtype.kind == "f":
        coarsest = max(coarsest, float(np.finfo(coarse.dtype).eps))
    if narrowed:
        coarsest = max(coarsest, float(np.finfo(np.float32).eps))
    return own / coarsest


def _distance(values: Array, exact: Array) -> Array:
    """The absolute difference, or zero where either value is not finite."""
    difference = np.subtract(values, exact, dtype=np.result_type(exact, float))
    apart: Array = np.abs(difference, out=difference).astype(float, copy=False)
    apart[~np.isfinite(apart)] = 0
    return apart


def _picks(count: int) -> Array:
    if count <= _SAMPLE:
        return np.arange(count)
    return np.random.default_rng(_SEED).integers(count, size=_SAMPLE)


def _pooled(amounts: Array, exact: Array) -> Array:
    """Replaces each amount by the median among values between the same two powers of two.

    One value's own amount can be near zero by chance. The median is not.
    """
    binades = (exact.astype(float, copy=False).view(np.uint64) >> 52 & 0x7FF).astype(np.uint16)
    picks = _picks(exact.size)
    medians, drawn, own = np.full(0x800, np.nan), amounts[picks], binades[picks]
    for binade in np.unique(own):
        medians[binade] = np.median(drawn[own == binade])
    pooled: Array = medians[binades]
    # Values of a magnitude that the sample missed keep their own amount.
    np.copyto(pooled, amounts, where=np.isnan(pooled))
    return pooled


def _near_zero(exact: Array, has_float_inputs: bool) -> Array | float:
    """Returns the size to assume for the few values that lie close to a zero of the function.

    A kernel may compute `log(1 + x)` where the reference has `log1p(x)`. Near a zero, a share `q`
    of the values is below `q` times this size. If small values are far more common than that, the
    data has a wide range, and the result is 0.
    """
    sample = np.sort(np.abs(exact[_picks(exact.size)].astype(float)))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    if not sample.size:
        return 0.0
    median = float(np.median(sample))
    if not has_float_inputs:
        # Leave out values that are only the float64 rounding error of a true zero.
        sample = sample[sample > median * 2.0**-40]
    sizes = sample * sample.size / np.arange(1, sample.size + 1)
    # Skip the very smallest values, which vary by chance.
    size = float(sizes[min(3, sample.size // 100) :].min(initial=median))
    if size < median / 256:
        return 0.0
    # The effect of float inputs is measured elsewhere. What is left are constants, like that 1.
    return min(size, 1.0) if has_float_inputs else size


def enclosing(path: str) -> list[str]:
    """A column's name, and those of the structs around it: `a.b.c`, `a.b` and `a`."""
    return [path.rsplit(".", cuts)[0] for cuts in range(path.count(".") + 1)]


def stated(setup: Setup, atol: Any, output: BufferPlan) -> tuple[float, Any] | None:
    """Returns the user's rtol and atol for an output, or None if neither is stated."""

    def own(tolerance: Any, meant_for_floats: bool) -> Any:
        if isinstance(tolerance, Mapping):
            # What is stated for a whole struct is meant for its floats.
            paths = enclosing(output.name) if has_floats(output) else [output.name]
            return next((tolerance[path] for path in paths if path in tolerance), None)
        return None if meant_for_floats and not has_floats(output) else tolerance

    floats = any(map(has_floats, setup.outputs))
    relative, absolute = own(setup.rtol, floats or setup.has_float_dtype), own(atol, floats)
    if relative is None and absolute is None:
        return None
    return relative or 0, 0 if absolute is None else absolute


def fill_stated(bounds: Bounds, expected: Array, rtol: float, atol: Any) -> None:
    """Allows `atol + rtol * |expected|` on either side."""
    if bounds.low.dtype.kind != "f" and not rtol and not np.any(atol):
        return fill_automatic(bounds, expected, Rounding(0))

    def limits(exact: Array, absolute: Array) -> tuple[Array, Array, Array]:
        return exact, exact, absolute + rtol * np.abs(exact) if rtol else absolute

    return _fill(bounds, limits, expected, atol)


@np.errstate(invalid="ignore")
def fill_automatic(bounds: Bounds, expected: Array, rounding: Rounding) -> None:
    dtype, rounded = bounds.low.dtype, expected if rounding.rounded is None else rounding.rounded
    if dtype.kind != "f":
        both = [
            (np.rint(x) if x.dtype.kind == "f" else x).astype(dtype) for x in (expected, rounded)
        ]
        bounds.low[:], bounds.high[:] = np.minimum(*both), np.maximum(*both)
        return None
    stored, computed = float(np.finfo(dtype).eps), epsilon(dtype)
    relative = computed * (_BASE_ROUNDINGS + rounding.summing)
    if rounding.rounded is None and not np.any(rounding.size):
        return fill_stated(bounds, expected, stored + relative, 0)
    most = _MOST_NOISE * float(
        np.abs(expected, dtype=float).max(initial=0, where=np.isfinite(expected))
    )

    def limits(exact: Array, other: Array, size: Array, noise: Array) -> tuple[Array, Array, Array]:
        # If the reference overflows at the kernel's precision, that does not allow the kernel to.
        other = np.where(np.isfinite(other.astype(dtype)) & np.isfinite(exact), other, exact)
        slack = stored * np.abs(exact) + relative * np.maximum(np.abs(exact), size)
        slack += computed * max(rounding.cancelled - rounding.summing, 0) * size
        slack += np.minimum(_NOISE_FACTOR * noise, most)
        return np.minimum(exact, other), np.maximum(exact, other), slack

    return _fill(bounds, limits, expected, rounded, rounding.size, rounding.noise)


@np.errstate(all="ignore")
def allow_at_least(bounds: Bounds, expected: Array, rtol: float) -> None:
    slack = rtol * np.abs(expected)
    bounds.low[:] = np.fmin(bounds.low, expected - slack)
    bounds.high[:] = np.fmax(bounds.high, expected + slack)


def _fill(
    bounds: Bounds, limits: Callable[..., tuple[Array, Array, Array]], expected: Array, *more: Any
) -> None:
    """Fills the bounds. `limits` returns the least and the largest right value, and a slack."""
    dtype = bounds.low.dtype

    def fill(low: Array, high: Array, exact: Array, *others: Array) -> None:
        least, largest, slack = limits(exact.astype(float, copy=False), *others)
        if dtype.kind == "f":
            # Devices may flush subnormal results to zero.
            slack = np.where(np.isfinite(least), slack + float(np.finfo(dtype).tiny), 0)
            low[:], high[:] = least - slack, largest + slack
        else:
            span = np.iinfo(dtype).min, np.iinfo(dtype).max
            low[:] = np.clip(np.minimum(np.ceil(least - slack), np.rint(least)), *span)
            high[:] = np.clip(np.maximum(np.floor(largest + slack), np.rint(largest)), *span)

    def fill_in_blocks(*parts: Array) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for _, block in blocks(*parts):
                fill(*block)

    spread = [np.broadcast_to(np.ravel(each), expected.shape) for each in more]
    host.in_parts(fill_in_blocks, bounds.low, bounds.high, expected, *spread)


@np.errstate(all="ignore")
def passing(expected: Array, outputs: Iterable[Array]) -> tuple[float, float] | None:
    """Returns an rtol and an atol under which all `outputs` pass, with a margin for other data.

    Returns None if they differ by a NaN or an infinity, which no tolerance covers.
    """
    exact, errors = expected.astype(float), np.zeros(expected.size)
    for output in outputs:
        same = (output == exact) | (np.isnan(output) & np.isnan(exact))
        np.maximum(errors, np.where(same, 0, np.abs(output - exact)), out=errors)
        is_float = output.dtype.kind == "f"
    if not np.isfinite(errors).all():
        return None
    sizes = np.nan_to_num(np.abs(exact), posinf=0)
    # rtol comes from the larger half of the values. Small ones may be near zero by chance.
    large = (sizes >= (np.median(sizes[sizes > 0]) if sizes.any() else np.inf)) & is_float
    rtol = rounded_up(2 * (errors[large] / sizes[large]).max(initial=0))
    left = errors[errors > rtol * sizes].max(initial=0)
    return rtol, rounded_up(2 * left) if is_float else math.ceil(left)


def rounded_up(amount: float) -> float:
    """Rounds up to one significant digit."""
    if amount <= 0:
        return 0
    exponent = math.floor(math.log10(amount))
    return float(f"{math.ceil(amount / 10.0**exponent)}e{exponent}")
