"""Thousands of configs that share one program, so that trials are quick."""

import tuner

space = tuner.Space(
    "many",
    source="""
    __kernel void twice(__global float *y, __global const float *x, int n)
    {
        if (get_global_id(0) < n)
            y[get_global_id(0)] = 2 * x[get_global_id(0)];
    }
    """,
    dims={"n": 1000},
    params={"A": range(100), "B": range(100)},
    buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
    launches=[tuner.Launch("twice", args=["y", "x", "n"], global_size=lambda n: n, local_size=64)],
    reference=lambda x: 2 * x,
)
