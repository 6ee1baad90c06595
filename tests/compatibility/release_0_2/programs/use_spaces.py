"""`Space` and its parts: a template, several launches, a repeat, an image, and failures."""

import numpy as np
from common import DAMP, raised

import tuner

TEMPLATE = """
__kernel void shift(__global const int *from, __global int *to, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        to[i] = from[(i + 1) % n] * ${one} * ONE;
}

__kernel void head(__global const int *values, __global int *out, __local int *room)
{
    room[0] = values[0];
    *out = room[0];
}
"""
rotate = tuner.Space(
    "rotate",
    template=TEMPLATE,
    options="-DONE=1",
    dims={"n": 50},
    dtypes=[np.int32],
    params={"group": [8, 16, 32], "one": [1]},
    constraints=["group <= device.max_group_size", lambda group: group != 32],
    size_limits={"n is at most 4096": "n <= 4096"},
    baseline={"group": 16},
    buffers=[
        tuner.Buffer("x", "in", ["n"], fill=lambda rng, shape: rng.integers(99, size=shape)),
        tuner.Buffer("y", "out", ["n"]),
        tuner.Buffer("first", "out", []),
    ],
    launches=[
        tuner.Launch(
            "shift",
            args=["x", "y", "n"],
            global_size="n",
            local_size=lambda group: group,
            repeat=tuner.Scalar("steps", 2, test_values=[3]),
            swap=("x", "y"),
        ),
        tuner.Launch("head", args=["y", "first", tuner.Local(4)], global_size=1),
    ],
    reference=lambda x, steps: (np.roll(x, -steps), np.roll(x, -steps)[0]),
    any_size=True,
)
tuned = tuner.load(rotate, device="cpu", tune=0.5)
y, first = tuned(np.arange(7, dtype=np.int32), steps=3)
assert (y.tolist(), first, tuned.found.match) == ([3, 4, 5, 6, 0, 1, 2], 3, "exact")
raised(tuner.RequestError, tuned, np.zeros(5000, np.int32))

picture = tuner.Space(
    "picture",
    source="""
    __kernel void read(__read_only image2d_t image, sampler_t sampler, __global float *sum)
    {
        const int x = get_global_id(0), y = get_global_id(1);
        sum[y * 4 + x] += read_imagef(image, sampler, (int2)(x, y)).x;
    }
    """,
    dims={"n": 4},
    buffers=[tuner.Buffer("image", "in", ["n", 4]), tuner.Buffer("sum", "inout", ["n", 4])],
    launches=[
        tuner.Launch(
            "read", args=[tuner.Image("image"), tuner.Sampler(), "sum"], global_size="4, n"
        )
    ],
    reference=lambda image, sum: image + sum,
)
hopeless = tuner.Space(
    "hopeless",
    source="__kernel void k(__global float *y) { *y = nonsense; }",
    dims={"n": 1},
    buffers=[tuner.Buffer("y", "out", [1])],
    launches=[tuner.Launch("k", args=["y"], global_size=1)],
)
results = tuner.search_many(
    [picture, hopeless], devices=["cpu"], sizes=["n=3"], objective="first-call", trials=1
)
((search,), (failure,)) = results.searches, results.failures
assert (search.space.name, search.size.dims, search.best.status) == ("picture", {"n": 3}, "ok")
assert failure.space.name == "hopeless" and "nonsense" in failure.message


def stop(trial):
    raise KeyboardInterrupt


interruption = raised(tuner.Interrupted, tuner.search, DAMP, device="cpu", on_trial=stop)
assert isinstance(interruption, KeyboardInterrupt) and interruption.result.best.right
