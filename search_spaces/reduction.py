"""The sum of an array's elements, or its sums along an axis, equal to `a.sum(axis)`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner


def reference(a: NDArray[Any], axis: int | None) -> Any:
    return a.sum(axis, dtype=float)


def rounding_bound(a: NDArray[Any], axis: int | None) -> Any:
    """No term passes through more than 128 roundings, at any size."""
    return 64 * float(np.finfo(a.dtype).eps) * reference(np.abs(a), axis)


space = tuner.reduce(
    "a",
    name="reduction",
    description="a.sum(axis)",
    dtypes=["float32", "float64"],
    types={"out": "a"},
    reference=reference,
    atol=rounding_bound,
    flops=lambda height, width, batch: height * width * batch,
)
