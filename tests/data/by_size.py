"""A space whose best config depends on the size, by a factor that no noise hides."""

import tuner

space = tuner.Space(
    "by_size",
    source="""
    #define SMALL 0
    #define LARGE 1
    #define FRAGILE 2
    __kernel void twice(__global float *y, __global const float *x, int n)
    {
        const int i = get_global_id(0), suits = MODE == FRAGILE || (MODE == LARGE) == (n > 200);
        if (i >= n)
            return;
        volatile float idle = 0;
        for (int turn = 0; i == 0 && turn < (suits ? 20000 * (MODE != FRAGILE) : 500000); turn++)
            idle += 1;
        y[i] = MODE == FRAGILE && i > 500 ? 0 : 2 * x[i];
    }
    """,
    dims={"n": 100},
    params={"MODE": ["SMALL", "LARGE", "FRAGILE"]},
    buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
    launches=[tuner.Launch("twice", args=["y", "x", "n"], global_size="n", local_size=16)],
    reference=lambda x: 2 * x,
    any_size=True,
)
