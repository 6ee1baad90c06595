"""Tunes a plain OpenCL C kernel in one call, and then uses the winner."""

import numpy as np

import tuner

SOURCE = """
__kernel void scale(__global float *y, __global const float *x, float factor, int n)
{
    const int first = get_global_id(0) * ITEMS;
    for (int i = first; i < first + ITEMS; i++)
        if (i < n)
            y[i] = factor * x[i];
}
"""

n = 1_000_003
x = np.random.default_rng(0).random(n, np.float32)

result = tuner.tune(
    source=SOURCE,
    kernel="scale",
    args=[tuner.Out(np.empty_like(x)), tuner.In(x), np.float32(2), np.int32(n)],
    params={"WG": [32, 64, 128, 256], "ITEMS": [1, 4, 16]},
    constraints=[lambda WG, ITEMS: WG * ITEMS <= 1024],
    global_size=lambda ITEMS: -(-n // ITEMS),
    local_size=lambda WG: WG,
    reference=lambda x: 2 * x,
    trials=20,
)
print(result)

scale = tuner.load(result.space)
np.testing.assert_array_equal(scale(x), 2 * x)
