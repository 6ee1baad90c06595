"""The sum of an array's elements, or its sums along an axis, equal to `a.sum(axis)`.

Dimensions:
    height, width: The array is seen as a matrix of this shape.
    axis: 0 sums each column, 1 each row, and -1 all elements.
    batch: With `axis=0`, the number of matrices.

Rows of up to 8 terms, such as the channels of a pixel, have a kernel for each length. It takes
`vec` rows at a time, and `lanes` and `accumulators` are 1.

Parameters:
    vec: The elements in a vector.
    group: The work-items in a work-group.
    groups_per_unit: The work-groups for each compute unit. Along an axis, long sums are cut into
        parts to reach that.
    accumulators: The independent sums in a work-item.
    spread: Whether a work-item's vectors are contiguous, or lie a group or the whole grid apart.
    tree: Whether a group adds its sums as a tree in local memory, or one after another.
    second_stage: A second launch of one group (`tree`) or of one work-item (`serial`). With
        `last_group` there is none, and the group that ends last adds the parts.
    lanes: Along an axis, the work-items of a group that lie side by side in a row. `spread`,
        `tree` and `second_stage` are then fixed.
"""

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
