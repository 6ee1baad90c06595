"""One step of an N-body simulation: buffers of `float4` and of structs, and both by value."""

from typing import Any

import numpy as np
from pyopencl.cltypes import float4

import tuner

SOURCE = """
typedef struct { float dt, softening; } Settings;
typedef struct { float4 velocity; int neighbours; } Motion;

// A body's position is in xyz, and its mass in w.
__kernel void nbody(__global const float4 *bodies, __global Motion *motions, int n,
                    Settings settings, float4 field)
{
    __local float4 tile[WG];
    const int i = get_global_id(0);
    const float4 own = bodies[min(i, n - 1)];
    float3 pull = field.xyz;
    int neighbours = 0;
    for (int first = 0; first < n; first += WG) {
        tile[get_local_id(0)] = bodies[min(first + (int)get_local_id(0), n - 1)];
        barrier(CLK_LOCAL_MEM_FENCE);
        #pragma unroll UNROLL
        for (int j = 0; j < min(WG, n - first); j++) {
            const float3 apart = tile[j].xyz - own.xyz;
            const float inverse = rsqrt(dot(apart, apart) + settings.softening);
            pull += tile[j].w * inverse * inverse * inverse * apart;
            neighbours += all(fabs(apart) < 0.125f);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (i < n) {
        motions[i].velocity += (float4)(settings.dt * pull, 0);
        motions[i].neighbours = neighbours;
    }
}
"""

SETTINGS = np.dtype([("dt", "f4"), ("softening", "f4")])
# OpenCL aligns a float4 to 16 bytes, so the struct has 32.
MOTION = np.dtype({"names": ["velocity", "neighbours"], "formats": ["4f4", "i4"], "itemsize": 32})


def accelerate(bodies: np.ndarray, motions: np.ndarray, settings: Any, field: Any) -> dict:
    own = bodies.view(np.float32).reshape(-1, 4)
    apart = own[None, :, :3] - own[:, None, :3]
    weights = own[:, 3] * (np.square(apart, dtype=float).sum(2) + settings["softening"]) ** -1.5
    velocity = motions["velocity"].astype(float)
    velocity[:, :3] += settings["dt"] * (np.einsum("ij,ijk->ik", weights, apart) + field[:3])
    return {"velocity": velocity, "neighbours": (abs(apart) < 0.125).all(2).sum(1)}


def cloud(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    motions = np.zeros(n, MOTION)
    motions["velocity"] = rng.normal(size=(n, 4))
    return rng.random((n, 4), np.float32).view(float4)[:, 0], motions


bodies, motions = cloud(1000)
space = tuner.define(
    source=SOURCE,
    kernel="nbody",
    args=[
        tuner.In(bodies, name="bodies"),
        tuner.InOut(motions, name="motions"),
        "n",
        tuner.Scalar("settings", np.array((0.01, 0.05), SETTINGS), test_values=[{"dt": -0.5}]),
        tuner.Scalar("field", np.array([0, 0, -9.8, 0], np.float32)),
    ],
    dims={"n": len(bodies)},
    params={"WG": [32, 128], "UNROLL": [1, 4]},
    global_size="n",
    local_size="WG",
    reference=accelerate,
)

if __name__ == "__main__":
    print(tuner.search(space, trials=6))
    step = tuner.load(space)
    bodies, motions = cloud(777)
    settings, field = {"dt": 0.002, "softening": 0.1}, (1, 2, 3, 0)
    expected = accelerate(bodies, motions, settings, field)
    step(bodies, motions, settings=settings, field=field)
    np.testing.assert_allclose(motions["velocity"], expected["velocity"], atol=1e-5)
    np.testing.assert_array_equal(motions["neighbours"], expected["neighbours"])
    print(f"{len(bodies)} bodies: {step.timing.time_ms:.2f} ms")
