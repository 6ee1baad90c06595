"""A space in a file. It averages each row with its two neighbours, in two launches."""

from pathlib import Path

import numpy as np

import tuner

SOURCE = """
#include "third.h"

__kernel void add_rows(__global const float *rows, __global float *sums, int height, int width)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * width + x;
    if (x < width)
        sums[i] = (y ? rows[i - width] : 0) + rows[i] + (y + 1 < height ? rows[i + width] : 0);
}

__kernel void divide(__global const float *sums, __global float *out, __local float *room, int n)
{
    room[get_local_id(0)] = THIRD * ONE;
    if (get_global_id(0) < n)
        out[get_global_id(0)] = sums[get_global_id(0)] * room[get_local_id(0)];
}
"""


def reference(rows):
    padded = np.pad(rows, ((1, 1), (0, 0)))
    return (padded[:-2] + padded[1:-1] + padded[2:]) / 3


space = tuner.Space(
    "smooth",
    description="The mean of three rows",
    source=SOURCE,
    include_dirs=[Path(__file__).with_name("include")],
    options="-DONE=1",
    dims={"height": 40, "width": 50},
    dtypes=["float32"],
    size_limits={"rows hold at most 4096 values": lambda width: width <= 4096},
    params={"group": [8, 16, 32]},
    constraints=[lambda group, device: group <= device.max_group_size],
    baseline={"group": 16},
    buffers=[
        tuner.Buffer("rows", "in", ("height", "width"), fill=lambda rng, shape: rng.random(shape)),
        tuner.Buffer("sums", "scratch", lambda height, width: height * width, dtype="float32"),
        tuner.Buffer(name="out", role="out", shape=("height", "width"), dtype=lambda dtype: dtype),
    ],
    launches=[
        tuner.Launch(
            "add_rows",
            args=["rows", "sums", "height", "width"],
            global_size=lambda height, width: (width, height),
            local_size=lambda group: (group, 1),
            local_bytes=0,
            when=lambda group: group > 0,
        ),
        tuner.Launch(
            kernel="divide",
            args=[
                lambda: "sums",
                "out",
                tuner.Local(lambda group: 4 * group),
                lambda height, width: np.int32(height * width),
            ],
            global_size=lambda height, width: height * width,
            local_size=lambda group: group,
        ),
    ],
    reference=reference,
    rtol=1e-5,
    atol=lambda rows: 1e-6 * np.abs(rows).max(),
    flops=lambda height, width: 3 * height * width,
    traffic=lambda height, width, dtype: 2 * height * width * dtype.itemsize,
    alignment=16,
    any_size=True,
    split=tuner.Split("height", halo=1),
)
