"""Keeps the values above a threshold. They may come in any order, so `verify` judges them."""

from typing import Any

import numpy as np

import tuner

SOURCE = """
__kernel void compact(__global const float *x, __global float *kept, __global uint *count, int n,
                      float threshold)
{
    // A group counts its own values first, so that it needs only one global atomic.
    __local uint found, start;
    const int first = get_global_id(0) * ITEMS, last = min(first + ITEMS, n);
    uint own = 0;
    if (get_local_id(0) == 0)
        found = 0;
    for (int i = first; i < last; i++)
        own += x[i] > threshold;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint place = atomic_add(&found, own);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0)
        start = atomic_add(count, found);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = first; i < last; i++)
        if (x[i] > threshold)
            kept[start + place++] = x[i];
}
"""


def same_values(got: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
    (kept, count), (wanted, _) = got, expected
    return np.array_equal(np.sort(kept[: count[0]]), np.sort(wanted))


rng = np.random.default_rng(0)
x = rng.random(200_000, np.float32)

space = tuner.define(
    source=SOURCE,
    kernel="compact",
    args=[
        tuner.In(x),
        tuner.Out(x),
        tuner.InOut(np.zeros(1, np.uint32)),
        "n",
        tuner.Scalar("threshold", np.float32(0.5), test_values=[-1, 2]),
    ],
    dims={"n": x.size},
    params={"WG": [64, 256], "ITEMS": [1, 8, 32]},
    global_size="ceil_div(n, ITEMS)",
    local_size="WG",
    reference=lambda x, count, threshold: (x[x > threshold], None),
    verify=same_values,
)

if __name__ == "__main__":
    print(tuner.search(space, trials=8))
    x = rng.normal(size=123_457).astype(np.float32)
    kept, (count,) = tuner.load(space)(x, np.zeros(1, np.uint32), threshold=2)
    np.testing.assert_array_equal(np.sort(kept[:count]), np.sort(x[x > 2]))
    print(f"{count:,} of {x.size:,} values are above 2")
