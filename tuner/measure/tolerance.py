"""How far an output may lie from the reference. docs/tolerance.md gives the rule."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tuner import host
from tuner.measure.rounding import Rounding, epsilon
from tuner.measure.setup import Setup
from tuner.space.bounds import Bounds, blocks, holds_floats
from tuner.space.plan import Array, BufferPlan

# Room for a few dozen roundings and for library functions, in units of epsilon.
_BASE_ROUNDINGS = 64
# A kernel may be this many times as far off as the reference typically is at its precision,
_NOISE_FACTOR = 8
# and by that, at most this share of the largest value.
_MOST_NOISE = 2.0**-10


def stated(setup: Setup, atol: Any, output: BufferPlan) -> tuple[float, Any] | None:
    """The user's rtol and atol for an output. `atol` is what a callable one returned."""

    def own(tolerance: Any, meant_for_floats: bool) -> Any:
        if isinstance(tolerance, Mapping):
            return tolerance.get(output.name)
        return None if meant_for_floats and not holds_floats(output) else tolerance

    floats = any(holds_floats(buffer) for buffer in setup.buffers if buffer.is_output)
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
        # An overflow at the kernel's precision is no excuse for one.
        other = np.where(np.isfinite(other.astype(dtype)) & np.isfinite(exact), other, exact)
        slack = stored * np.abs(exact) + relative * np.maximum(np.abs(exact), size)
        slack += computed * max(rounding.cancelled - rounding.summing, 0) * size
        slack += np.minimum(_NOISE_FACTOR * noise, most)
        return np.minimum(exact, other), np.maximum(exact, other), slack

    return _fill(bounds, limits, expected, rounded, rounding.size, rounding.noise)


def _fill(
    bounds: Bounds, limits: Callable[..., tuple[Array, Array, Array]], expected: Array, *more: Any
) -> None:
    """`limits` gives the least and the largest right value, and the slack beyond those."""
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
    """An rtol and an atol under which all `outputs` pass, with room for other data.

    None where a NaN or an infinity is at fault, which no tolerance covers.
    """
    exact, errors = expected.astype(float), np.zeros(expected.size)
    for output in outputs:
        same = (output == exact) | (np.isnan(output) & np.isnan(exact))
        np.maximum(errors, np.where(same, 0, np.abs(output - exact)), out=errors)
        is_float = output.dtype.kind == "f"
    if not np.isfinite(errors).all():
        return None
    sizes = np.nan_to_num(np.abs(exact), posinf=0)
    # The small values' errors go to atol, since some of those lie near a zero by chance.
    large = (sizes >= (np.median(sizes[sizes > 0]) if sizes.any() else np.inf)) & is_float
    rtol = _rounded_up(2 * (errors[large] / sizes[large]).max(initial=0))
    left = errors[errors > rtol * sizes].max(initial=0)
    return rtol, _rounded_up(2 * left) if is_float else math.ceil(left)


def _rounded_up(amount: float) -> float:
    """To one digit."""
    if amount <= 0:
        return 0
    exponent = math.floor(math.log10(amount))
    return float(f"{math.ceil(amount / 10.0**exponent)}e{exponent}")
