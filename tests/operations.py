"""Checks configs of the built-in spaces against NumPy and SciPy.

As a script it is the sample that Oclgrind watches.
"""

import itertools
import sys

import numpy as np
from scipy import ndimage

from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space import catalog
from tuner.space.problem import Problem

SPACES = ["add", "convolution", "gemm", "histogram", "reduction", "transpose"]
COPIES = [("copy", "copy")]


def random_inputs(buffers, rng):
    return {
        b.name: rng.integers(256, size=b.shape).astype(b.dtype)
        if b.dtype.kind == "u"
        else (rng.standard_normal(b.shape) / (b.shape[0] if b.name == "weights" else 1)).astype(
            b.dtype
        )
        for b in buffers
        if b.is_input
    }


def is_right(name, out, *inputs):
    """Judged apart from the spaces' own references and bounds."""
    wide = [x.astype(float) for x in inputs]
    eps = np.finfo(inputs[-1].dtype).eps if inputs[-1].dtype.kind == "f" else 0
    if name == "add":
        return np.array_equal(out, inputs[0] + inputs[1])
    if name == "transpose":
        return np.array_equal(out, inputs[0].T)
    if name == "histogram":
        return np.array_equal(out, np.bincount(inputs[0].ravel(), minlength=256))
    if name == "reduction":
        return abs(out - wide[0].sum()) <= 8 * eps * np.abs(wide[0]).sum()
    if name == "gemm":
        exact, scale = wide[0] @ wide[1], np.abs(wide[0]) @ np.abs(wide[1])
        return (np.abs(out - exact) <= (4 + len(wide[1]) ** 0.5) * eps * scale).all()
    exact = ndimage.correlate(*wide, mode="constant")
    slack = (len(wide[1]) + 4) * eps * ndimage.correlate(*map(np.abs, wide), mode="constant")
    if out.dtype == np.uint8:
        exact, slack = exact.clip(0, 255), slack + 0.5
    return (np.abs(out - exact) <= slack).all()


def problem_of(name, device, size, dtype=None):
    space = catalog.resolve(name)
    dtype = "float32" if dtype == "float64" and not device.float64 else dtype
    return Problem(space, space.size(size, dtype), device, "call")


def check(name, device, queue, size, dtype, seed, pairs=COPIES, chunks=(1,), **values):
    """One random config, run through each pair of strategies under `call` and under `stream`."""
    problem = problem_of(name, device, size, dtype)
    rng = np.random.default_rng(seed)
    domain = problem.narrowed({"memory_in": "copy", "memory_out": "copy", **values})
    config = domain.config(domain.draw(rng, 1)[0])
    program, runner = Program(queue, problem.plan(config)), Runner(queue, 2)
    for (memory_in, memory_out), count in itertools.product(pairs, chunks):
        config |= {"memory_in": memory_in, "memory_out": memory_out, "chunks": count}
        plan = problem.plan(config)
        program.check(plan)
        for streamed in (False, False, True, True):
            inputs, result = random_inputs(plan.buffers, rng), problem.buffers[-1]
            out = np.full(result.shape, np.nan if result.dtype.kind == "f" else 99, result.dtype)
            if streamed:
                runner.stream(
                    program,
                    plan,
                    lambda name, lent, inputs=inputs: np.copyto(lent, inputs[name]),
                    lambda name, lent, out=out: np.copyto(out, lent),
                )
            else:
                runner.call(program, plan, {**inputs, "out": out})
            assert is_right(name, out, *inputs.values()), (size, dtype, config, streamed)
    runner.release()


def structures(name):
    """Each shape that a template can take, with sizes that have whole and ragged blocks."""

    def product(**values):
        return [
            dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())
        ]

    both, small = [False, True], {"group_x": [1, 4], "group_y": [1, 2]}
    spreads = ["contiguous", "group", "grid"]
    if name == "add":
        shapes = product(strided=both, streaming=both, group=[16], items=[[2, 4]])
        return shapes, [(33, 67), (1, 1), (16, 64)]
    if name == "reduction":
        shapes = product(
            spread=spreads,
            second_stage=["tree", "serial", "last_group"],
            group=[[1, 16], [16, 64]],
            groups_per_unit=[2],
        )
        return shapes, [(33, 167), (1, 1), (16, 64), (1, 3)]
    if name == "histogram":
        counters = ["global", "local", "private"]
        shapes = product(counters=counters, spread=spreads, group=[16], groups_per_unit=[2])
        return shapes, [(33, 67), (1, 1), (16, 64), (1, 19)]
    if name == "transpose":
        shapes = product(
            order=["rows", "columns", "diagonal"], local_tile=["none", "none", "padded"]
        )
        return [{**s, **small, "tile": 16} for s in shapes], [(36, 52), (35, 50), (1, 1), (48, 19)]
    if name == "gemm":
        shapes = product(local_tiles=["none", "single", "double"], pack_a=both, pack_b=both)
        limits = {"group_x": 8, "group_y": 8, "tile_m": [2, 4], "tile_n": [1, 2], "depth": 8}
        sizes = [(20, 36, 12), (35, 19, 21), (1, 1, 1), (9, 66, 16), (17, 8, 7)]
        return [{**s, **limits} for s in shapes], sizes
    tiles = ["none", "plain", "padded"]
    shapes = product(local_tile=tiles, window=both, interior=both, vec=[[2, 4], [1, 4, 8]])
    shapes = [
        {**s, **small, "tile_y": [1, 2], "tile_x": [1, 2], "read_from": "buffer"} for s in shapes
    ]
    images = product(local_tile=tiles[:2], window=both, read_from=["image"], vec=[[1, 2, 4]])
    sizes = [(13, 44, 3), (1, 1, 5), (11, 37, 5), (20, 24, 1), (3, 70, 7)]
    return shapes + [{**s, **small} for s in images], sizes


def check_structures(name, device, queue, strategies):
    shapes, sizes = structures(name)
    sizes, strategies = itertools.cycle(sizes), itertools.cycle(strategies)
    for seed, shape in enumerate(shapes):
        dtypes = catalog.resolve(name).dtypes
        dtypes = ["float32", "uint8"] if shape.get("read_from") == "image" else dtypes
        dtype, pairs = (
            dtypes[(seed + seed // 4) % len(dtypes)],
            [(next(strategies), next(strategies))],
        )
        check(name, device, queue, next(sizes), dtype, seed, pairs, **shape)


if __name__ == "__main__":
    simulator = list_devices()[0]
    check_structures(sys.argv[1], simulator, open_queue(simulator), simulator.memory)
    print(f"checked on {simulator.name}")
