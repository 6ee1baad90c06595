"""The sum of two arrays, equal to `a + b`."""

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
