"""The game of life with pyopencl. Run it as `python life.py OUTPUT`. The output is int32."""

import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

SOURCE = """
__kernel void generation(__global const int *cells, __global int *next, int n)
{
    int x = get_global_id(0), y = get_global_id(1), around = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            around += cells[(y + dy + n) % n * n + (x + dx + n) % n];
    next[y * n + x] = around == 3 || (around == 4 && cells[y * n + x]);
}
"""

devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
context = cl.Context([max(devices, key=lambda device: device.type == cl.device_type.GPU)])
queue, n = cl.CommandQueue(context), 768
generation = cl.Program(context, SOURCE).build().generation
cells = pyopencl.array.to_device(queue, np.random.default_rng(0).integers(0, 2, (n, n), np.int32))
spare, ages = cells.copy(), pyopencl.array.zeros_like(cells)
for _ in range(100):
    generation(queue, (n, n), None, cells.data, spare.data, np.int32(n))
    cells, spare = spare, cells
    ages = (ages + 1) * cells
Path(sys.argv[1]).write_bytes(ages.get().tobytes())
print(pyopencl.array.sum(cells).get(), "cells live")
