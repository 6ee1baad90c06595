"""The first config is right, and the others never end."""

import tuner

space = tuner.Space(
    "hanging",
    source="""
    __kernel void wait(__global float *y, volatile __global const float *x)
    {
        while (HANG && *x < 5)
            ;
        *y = *x;
    }
    """,
    dims={"n": 1},
    params={"HANG": [0, 1, 2]},
    buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
    launches=[tuner.Launch("wait", args=["y", "x"], global_size=1)],
    reference=lambda x: x,
)
