"""A space in a file. It has so much arithmetic that two devices gain by sharing a call."""

import tuner

SOURCE = """
__kernel void damp(__global const float *x, __global float *y, int n)
{
    const int first = get_global_id(0) * ITEMS;
    for (int i = first; i < min(first + ITEMS, n); i++) {
        float value = x[i];
        for (int step = 0; step < 100; step++)
            value *= 0.99f;
        y[i] = value;
    }
}
"""

space = tuner.Space(
    "damp",
    source=SOURCE,
    dims={"n": 1000},
    params={"WG": [256, 4], "ITEMS": [1, 8]},
    buffers=[tuner.Buffer("x", "in", ["n"]), tuner.Buffer("y", "out", ["n"])],
    launches=[
        tuner.Launch(
            "damp", args=["x", "y", "n"], global_size="ceil_div(n, ITEMS)", local_size="WG"
        )
    ],
    reference=lambda x: x * 0.99**100,
    rtol=1e-4,
    flops="100 * n",
    any_size=True,
    split=tuner.Split("n"),
)
