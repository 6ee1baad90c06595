"""A user's own kernel, with the arguments and the checks that the built-in spaces do not have."""

import numpy as np
from calls import everywhere

import tuner

SOURCE = """
typedef struct { uchar unused; float offset; } Shift;
__kernel void fade(__read_only image2d_t picture, sampler_t edges, __global const float4 *now,
                   __global float4 *next, Shift shift, float4 gain, __global const int *none)
{
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    const int i = at.y * get_global_size(0) + at.x;
    if (!none)
        next[i] = gain * now[i] + read_imagef(picture, edges, at + 1) + shift.offset;
}
"""
SHIFT = np.dtype([("unused", "u1"), ("offset", "f4")], align=True)
PICTURE, START = np.random.default_rng(0).random((2, 6, 10, 4), np.float32)


def faded(picture, now, shift, gain, steps):
    for _ in range(steps):
        now = (
            gain * now + np.pad(picture, [(0, 1), (0, 1), (0, 0)], "edge")[1:, 1:] + shift["offset"]
        )
    return now


def test_scalars_images_repeats_and_verify(device, queue, strategies, tmp_path):
    result = tuner.tune(
        source=SOURCE,
        kernel="fade",
        args=[
            *(tuner.Image(tuner.In(PICTURE)), tuner.Sampler(), tuner.In(START), tuner.Out(START)),
            tuner.Scalar("shift", np.array((0, 0.25), SHIFT)),
            tuner.Scalar("gain", np.full(4, 0.5, np.float32)),
            None,
        ],
        repeat=tuner.Scalar("steps", 3, test_values=[2]),
        swap=(2, 3),
        params={"UNUSED": [0]},
        global_size=(10, 6),
        reference=faded,
        verify=np.allclose,
        **{"device": device, "objective": "kernel", "trials": 1},
    )
    scalars = {"shift": {"offset": -1}, "gain": np.arange(4) / 4, "steps": 4}
    rounds = [{"arg0": PICTURE, "arg2": START, **scalars}]
    for label, _, got in everywhere(result.space, queue, device, strategies, rounds, tmp_path):
        np.testing.assert_allclose(got, faded(PICTURE, START, **scalars), 0, 1e-5, err_msg=label)
