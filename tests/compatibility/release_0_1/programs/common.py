"""What the programs share."""

from pathlib import Path

import numpy as np

import tuner

HERE = Path(__file__).parent
FILES = HERE.parent / "files"
SMOOTH, TABLE = HERE / "smooth.py", HERE / "table.csv"

SAXPY = """
__kernel void saxpy(__global float *y, __global const float *x, float a, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] += a * x[i] + BROKEN;
}
"""


def saxpy():
    x, y = np.linspace(1, 2, 2000, dtype=np.float32).reshape(2, 1000)
    return {
        "source": SAXPY,
        "kernel": "saxpy",
        "args": [tuner.InOut(y), tuner.In(x), np.float32(3), np.int32(1000)],
        "params": {"WG": [16, 64], "BROKEN": [0, 1]},
        "global_size": 1000,
        "local_size": lambda WG: WG,
        "reference": lambda y, x: y + 3 * x,
    }


def smoothed(rows):
    padded = np.pad(rows, ((1, 1), (0, 0)))
    return (padded[:-2] + padded[1:-1] + padded[2:]) / 3


def has(thing, names):
    """Each name is a key of a JSON object, or an attribute of anything else."""
    for name in names.split():
        assert name in thing if isinstance(thing, dict) else hasattr(thing, name), name
