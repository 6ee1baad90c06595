"""The sum of two arrays, equal to `a + b`.

Dimensions:
    height, width: The result is seen as matrices of this shape.
    batch: The number of those matrices.
    a_repeats, b_repeats: The axes along which the operand is broadcast: the sum of 1 for `width`, 2
        for `height` and 4 for `batch`.

Parameters:
    vec: The elements in a vector.
    group: The work-items in a work-group.
    items: The vectors for each work-item.
    strided: Whether those vectors are one group width apart, or adjacent.
    streaming: Whether stores bypass the caches, where the compiler can do that.
"""

import numpy as np

import tuner

space = tuner.elementwise(
    "out = a + b",
    name="add",
    description="a + b",
    dtypes=["float32", "float64"],
    types={"b": "a", "out": "a"},
    reference=np.add,
    # An addition is correctly rounded, so the result must be exact.
    rtol=0,
    flops=lambda batch, height, width: batch * height * width,
)
