"""How far an output may lie from the reference. docs/verification.md gives the reasons."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner import host
from tuner.space.bounds import Bounds
from tuner.space.plan import Array, BufferPlan

# Room for a few dozen roundings and for library functions, in units of epsilon.
_BASE_ROUNDINGS = 64
_SAMPLE = 2**16
_BLOCK = 2**16


def terms_in(output: BufferPlan, buffers: Sequence[BufferPlan]) -> float:
    """A guess from the shapes at how many values are added up for one output value."""
    inputs = [buffer for buffer in buffers if buffer.is_input]
    longest = [max(buffer.shape, default=1) for buffer in inputs if len(buffer.shape) > 1]
    return max([1, *longest, *(buffer.count / output.count for buffer in inputs)])


def relative_error(dtype: np.dtype[Any], terms: float) -> float:
    """Rounding errors add up as a random walk. Half precision is only a format for storage."""
    stored = float(np.finfo(dtype).eps)
    computed = min(stored, float(np.finfo(np.float32).eps))
    return stored + computed * (_BASE_ROUNDINGS + math.sqrt(terms))


def typical_magnitude(expected: Array) -> float:
    """What cancellation is measured against. A median, so that outliers cannot loosen it."""
    picks = np.random.default_rng(0).integers(expected.size, size=_SAMPLE)
    sample = np.abs(expected[picks] if expected.size > _SAMPLE else expected).astype(float)
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return min(4 * float(np.median(sample)), float(sample.max())) if sample.size else 0.0


def fill_bounds(bounds: Bounds, expected: Array, rtol: float, atol: Any, floor: Any = 0.0) -> None:
    """Allows `atol + rtol * max(|expected|, floor)` on either side."""
    dtype = bounds.low.dtype
    if dtype.kind != "f" and not rtol and not np.any(atol):
        with np.errstate(invalid="ignore"):
            bounds.low[:] = bounds.high[:] = (
                np.rint(expected) if expected.dtype.kind == "f" else expected
            )
        return

    def fill(exact: Array, absolute: Array, least: Array, low: Array, high: Array) -> None:
        exact = exact.astype(float, copy=False)
        slack = absolute + rtol * np.maximum(np.abs(exact), least) if rtol else absolute
        if dtype.kind == "f":
            # Devices may flush subnormal results to zero.
            slack = np.where(np.isfinite(exact), slack + float(np.finfo(dtype).tiny), 0)
            low[:], high[:] = exact - slack, exact + slack
        else:
            limits = np.iinfo(dtype)
            low[:] = np.clip(
                np.minimum(np.ceil(exact - slack), np.rint(exact)), limits.min, limits.max
            )
            high[:] = np.clip(
                np.maximum(np.floor(exact + slack), np.rint(exact)), limits.min, limits.max
            )

    def fill_in_blocks(*parts: Array) -> None:
        # Temporaries of this size stay in the cache.
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(parts[0]), _BLOCK):
                fill(*(part[start : start + _BLOCK] for part in parts))

    spread = [np.broadcast_to(np.ravel(each), expected.shape) for each in (atol, floor)]
    host.in_parts(fill_in_blocks, expected, *spread, bounds.low, bounds.high)
