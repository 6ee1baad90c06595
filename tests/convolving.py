"""Checks convolution configs against SciPy. As a script it is the sample that Oclgrind watches."""

import itertools

import numpy as np
from scipy import ndimage

import tuner
from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space import catalog
from tuner.space.problem import Problem


def check(device, queue, size, dtype, seed, pairs, **values):
    """One random config, run through each pair of strategies under `call` and under `stream`."""
    space = catalog.resolve("convolution")
    problem = Problem(space, space.size(size, dtype), device, "call")
    rng = np.random.default_rng(seed)
    domain = problem.narrowed({"memory_in": "copy", "memory_out": "copy", **values})
    config = domain.config(domain.draw(rng, 1)[0])
    program, runner = Program(queue, problem.plan(config)), Runner(queue, 2)
    height, width, taps = size
    for (memory_in, memory_out), streamed in itertools.product(pairs, (False, False, True, True)):
        plan = problem.plan({**config, "memory_in": memory_in, "memory_out": memory_out})
        program.check(plan)
        arrays = {
            "image": rng.standard_normal((height, width)).astype(dtype),
            "weights": rng.standard_normal((taps, taps)).astype(dtype),
            "out": np.full((height, width), np.nan, dtype),
        }
        if streamed:
            runner.stream(
                program,
                plan,
                lambda name, lent, arrays=arrays: np.copyto(lent, arrays[name]),
                lambda name, lent, arrays=arrays: np.copyto(arrays[name], lent),
            )
        else:
            runner.call(program, plan, arrays)
        image, weights = (arrays[name].astype(float) for name in ("image", "weights"))
        error = np.abs(arrays["out"] - ndimage.correlate(image, weights, mode="constant"))
        scale = ndimage.correlate(np.abs(image), np.abs(weights), mode="constant")
        right = error <= (taps + 4) * np.finfo(dtype).eps * scale
        assert right.all(), (size, dtype, config, memory_in, memory_out, streamed)
    runner.release()


def _sample_for_oclgrind():
    device = list_devices()[0]
    queue = open_queue(device)
    sizes = itertools.cycle([(13, 44, 3), (1, 1, 5), (11, 37, 5), (20, 24, 1), (3, 70, 7)])
    strategies = itertools.cycle(device.memory)
    shapes = itertools.product(["none", "plain", "padded"], [False, True], [False, True], [2, 4])
    for seed, (local_tile, window, interior, vec) in enumerate(shapes):
        check(
            device,
            queue,
            next(sizes),
            "float32" if seed % 3 else "float64",
            seed,
            [(next(strategies), next(strategies))],
            local_tile=local_tile,
            window=window,
            interior=interior,
            vec=[vec] if window else [1, vec, 8],
            group_x=[1, 4],
            group_y=[1, 2],
            tile_y=[1, 2],
            tile_x=[1, 2],
        )
    print(f"checked on {tuner.devices()[0].name}")


if __name__ == "__main__":
    _sample_for_oclgrind()
