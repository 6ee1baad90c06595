"""Each step needs the one before, so no processor can run it in less than a known time."""

import numpy as np

import tuner

space = tuner.Space(
    "chain",
    source="""
    __kernel void chain(__global uint *x, int steps)
    {
        uint value = *x;
        for (int step = 0; step < steps * TIMES; step++)
            value = (value ^ value >> 7) * 0x9e3779b1u;
        *x += 1 + (value == 0);
    }
    """,
    dims={"steps": 50_000},
    dtypes=["uint32"],
    params={"TIMES": [8, 1]},
    buffers=[tuner.Buffer("x", "inout", [1])],
    launches=[tuner.Launch("chain", args=["x", "steps"], global_size=1)],
    reference=lambda x: x + np.uint32(1) + (x == 0),
)
