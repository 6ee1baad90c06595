"""A space that can be split, and a second device on a machine that has one."""

from dataclasses import replace

import numpy as np

import tuner
from tuner.measure import health
from tuner.opencl import discovery

SMOOTH = """
__kernel void smooth(__global const int *x, __global int *y, int gain, int n)
{
    const int i = get_global_id(0);
    for (volatile int k = 0; k < DELAY; k++);
    if (i < n)
        y[i] = gain * ((i > 0 ? x[i - 1] : 0) + x[i] + (i + 1 < n ? x[i + 1] : 0));
}
"""


def smoothed(x, gain=1):
    return gain * np.convolve(x, np.ones(3, np.int32), "same")


def smoothing(delays=(0,), **changes):
    launch = tuner.Launch("smooth", args=["x", "y", "gain", "n"], global_size="n", local_size=64)
    arguments = {
        "source": SMOOTH,
        "params": {"DELAY": delays},
        "dims": {"n": 300_007},
        "dtypes": ["int32"],
        "scalars": [tuner.Scalar("gain", np.int32(1))],
        "buffers": [
            tuner.Buffer("x", "in", ["n"], fill=lambda rng, shape: rng.integers(99, size=shape)),
            tuner.Buffer("y", "out", ["n"]),
        ],
        "launches": [launch],
        "reference": smoothed,
        "any_size": True,
        "split": tuner.Split("n", halo=1),
    }
    return tuner.Space("smooth", **{**arguments, **changes})


def numbers(n, seed=0, empty=np.empty):
    array = empty((n,), "int32")
    array[...] = np.random.default_rng(seed).integers(1000, size=n)
    return array


def as_kind(device, kind):
    """The same real device, which cltune then treats as that kind."""
    return replace(device, kind=kind, id=f"as-{kind}", name=f"Test {kind}", selector=kind)


def list_a_cpu_and_a_gpu(device, monkeypatch):
    cpu, gpu = as_kind(device, "cpu"), as_kind(device, "dgpu")
    both = [replace(cpu, index=0), replace(gpu, index=1)]
    for module in (discovery, health):
        monkeypatch.setattr(module, "list_devices", lambda: both)
    return both
