"""An FDTD solver: three plain kernels and 500 time steps, tuned as one space and called once."""

from pathlib import Path

import numpy as np
import pyopencl as cl

import tuner

SOURCE = Path(__file__).with_name("fdtd.cl")
FIELDS = ("ez", "hx", "hy")
STEPS, COURANT = 500, np.float32(0.5)

sizes, grid = ["height", "width"], ["width", "height"]
space = tuner.Space(
    "fdtd",
    source=SOURCE,
    dims={"height": 192, "width": 256},
    buffers=[tuner.Buffer(name, "inout", sizes) for name in FIELDS],
    scalars=[tuner.Scalar("courant", COURANT)],
    launches=[
        tuner.Launch("update_h", args=["hx", "hy", "ez", *sizes, "courant"], global_size=grid),
        tuner.Launch("update_e", args=["ez", "hx", "hy", *sizes, "courant"], global_size=grid),
        tuner.Launch("add_source", args=["ez", *sizes, "iteration"], global_size="height"),
    ],
    repeat=tuner.Scalar("steps", STEPS, test_values=[7]),
    any_size=True,
)


def plain_loop(queue: cl.CommandQueue, fields: list[np.ndarray], steps: int) -> list[np.ndarray]:
    """The same solver without cltune."""
    program = cl.Program(queue.context, SOURCE.read_text()).build()
    update_h, update_e, add_source = program.update_h, program.update_e, program.add_source
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    ez, hx, hy = (cl.Buffer(queue.context, flags, hostbuf=field) for field in fields)
    height, width = fields[0].shape
    lengths = np.int32(height), np.int32(width)
    for step in range(steps):
        update_h(queue, (width, height), None, hx, hy, ez, *lengths, COURANT)
        update_e(queue, (width, height), None, ez, hx, hy, *lengths, COURANT)
        add_source(queue, (height,), None, ez, *lengths, np.int32(step))
    results = [np.empty_like(field) for field in fields]
    for result, buffer in zip(results, (ez, hx, hy), strict=True):
        cl.enqueue_copy(queue, result, buffer)
    return results


if __name__ == "__main__":
    print(tuner.search(space, trials=12))
    solve = tuner.load(space)
    fields = [np.zeros((192, 256), np.float32) for _ in FIELDS]
    expected = plain_loop(solve.queue, fields, STEPS)
    solve(*fields, courant=COURANT, steps=STEPS)
    np.testing.assert_allclose(fields, expected, atol=1e-4)
    print(f"{STEPS} steps in one call: {solve.timing.time_ms:.1f} ms")
