"""A space whose default follows the size in a pattern that no tree has."""

import tuner

space = tuner.Space(
    "by_remainder",
    source="""
    __kernel void twice(__global float *y, __global const float *x, int n)
    {
        const int i = get_global_id(0);
        if (i < n)
            y[i] = 2 * x[i];
    }
    """,
    dims={"n": 100},
    params={"REMAINDER": [0, 1, 2, 3, 4]},
    default_config=lambda n: {"REMAINDER": n % 5},
    buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
    launches=[tuner.Launch("twice", args=["y", "x", "n"], global_size="n", local_size=16)],
    reference=lambda x: 2 * x,
    any_size=True,
)
