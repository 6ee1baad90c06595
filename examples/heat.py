"""Many steps of the heat equation in one call, with a time step that changes between calls."""

import numpy as np

import tuner

SOURCE = """
__kernel void heat(__global const float *u, __global float *next, int height, int width, float dt)
{
    const int x = get_global_id(0), top = get_global_id(1) * ROWS;
    if (x >= width)
        return;
    const int left = max(x - 1, 0), right = min(x + 1, width - 1);
    for (int y = top; y < min(top + ROWS, height); y++) {
        __global const float *row = u + y * width;
        const float around = u[max(y - 1, 0) * width + x] + u[min(y + 1, height - 1) * width + x]
                           + row[left] + row[right];
        next[y * width + x] = row[x] + dt * (around - 4 * row[x]);
    }
}
"""


def diffuse(u: np.ndarray, dt: float, steps: int) -> np.ndarray:
    for _ in range(steps):
        p = np.pad(u, 1, mode="edge")
        u = u + dt * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)
    return u


rng = np.random.default_rng(0)
plate = rng.random((300, 400), np.float32)

space = tuner.define(
    source=SOURCE,
    kernel="heat",
    args=[
        tuner.In(plate, name="u"),
        tuner.Out(plate, name="next"),
        "height",
        "width",
        tuner.Scalar("dt", np.float32(0.2), test_values=[0.05]),
    ],
    dims={"height": 300, "width": 400},
    repeat=tuner.Scalar("steps", 20, test_values=[1, 7]),
    swap=("u", "next"),
    params={"WG_X": [32, 128], "WG_Y": [1, 4], "ROWS": [1, 4]},
    global_size="width, ceil_div(height, ROWS)",
    local_size="WG_X, WG_Y",
    reference=diffuse,
)

if __name__ == "__main__":
    print(tuner.search(space, trials=8))
    advance = tuner.load(space)
    u = expected = rng.random((211, 333), np.float32)
    for dt, steps in [(0.25, 101), (0.1, 50), (0.01, 3)]:
        u, expected = advance(u, dt=dt, steps=steps), diffuse(expected, dt, steps)
        np.testing.assert_allclose(u, expected, rtol=1e-5)
        print(f"{steps} steps of {dt}: {advance.timing.time_ms:.2f} ms")
