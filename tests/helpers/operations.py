"""Checks configs of the built-in spaces against NumPy and SciPy.

As a script it is the sample that Oclgrind watches.
"""

import itertools
import sys
from dataclasses import replace

import numpy as np
from scipy import ndimage

from tuner.frontends import catalog
from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem

SPACES = ["add", "convolution", "gemm", "histogram", "reduction", "separable", "transpose"]
COPIES = [("copy", "copy")]


def random_inputs(buffers, rng):
    def values(buffer):
        if buffer.dtype.kind in "iu":
            return rng.integers(256, size=buffer.shape)
        scale = buffer.shape[0] if buffer.name == "weights" else 1
        return rng.standard_normal(buffer.shape) / scale

    return {b.name: values(b).astype(b.dtype) for b in buffers if b.is_input}


def is_right(name, out, *inputs, **dims):
    """Judged apart from the spaces' own references and bounds. `dims` are the optional ones."""
    wide = [x.astype(float) for x in inputs]
    eps = np.finfo(inputs[-1].dtype).eps if inputs[-1].dtype.kind == "f" else 0
    if name == "add":
        return np.array_equal(out, inputs[0] + inputs[1])
    if name == "transpose":
        return np.array_equal(out, inputs[0].T)
    if name == "histogram":
        return np.array_equal(out, np.bincount(inputs[0].ravel(), minlength=256))
    if name == "reduction":
        axis = dims["axis"] - 2 if "axis" in dims else None
        return (abs(out - wide[0].sum(axis)) <= 8 * eps * np.abs(wide[0]).sum(axis)).all()
    if name == "gemm":
        a, b = (
            np.resize(x, (dims.get("batch", 1), *x.shape[-2:])).swapaxes(1, 1 + turned)
            for x, turned in zip(wide, (dims.get(f"{s}_transposed", 0) for s in "ab"), strict=True)
        )
        summing = (4 + a.shape[2] ** 0.5) * min(eps, np.finfo("f4").eps) * (np.abs(a) @ np.abs(b))
        stored = np.spacing(np.abs(a @ b).astype(out.dtype)).astype(float)
        return (np.abs(out - a @ b) <= summing + stored).all()
    if name == "separable":
        wide[1:] = [np.outer(*wide[1:])]
    exact = ndimage.correlate(*wide, mode="constant")
    slack = (len(wide[1]) + 4) * eps * ndimage.correlate(*map(np.abs, wide), mode="constant")
    if out.dtype.kind != "f":
        exact, slack = exact.clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max), slack + 0.5
    return (np.abs(out - exact) <= slack).all()


def problem_of(name, device, size, dtype=None):
    space = catalog.resolve(name)
    dtype = "float32" if dtype == "float64" and not device.float64 else dtype
    return Problem(space, space.size(size, dtype), device, "call")


def check(name, device, queue, size, dtype, seed, pairs=COPIES, chunks=(1,), calls=4, **values):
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
        for streamed in (False, False, True, True)[:calls]:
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
            right = is_right(name, out, *inputs.values(), **problem.size.optional)
            assert right, (size, dtype, config, streamed)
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
        return [{**s, **small, "tile": 16, "family": "tiles"} for s in shapes], [
            (36, 52),
            (35, 50),
            (1, 1),
            (48, 19),
        ]
    if name == "gemm":
        shapes = product(local_tiles=["none", "single", "double"], pack_a=both, pack_b=both)
        limits = {"group_x": 8, "group_y": 8, "tile_m": [2, 4], "tile_n": [1, 2], "depth": 8}
        limits |= {"family": "blocked", "split_k": 0}
        sizes = [(20, 36, 12), (35, 19, 21), (1, 1, 1), (9, 66, 16), (17, 8, 7)]
        return [{**s, **limits} for s in shapes], sizes
    if name == "separable":
        families = ["local", "registers", "two_passes"]
        shapes = product(family=families, vec=[[2, 4], [8, 16]], group=[[1, 16]], tile_y=[[2, 3]])
        return shapes, [(13, 144, 3), (1, 1, 5), (11, 37, 6), (20, 24, 1)]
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


def check_eager_parts(device, queue):
    """The last part of k is shorter than a tile, and that tile is fetched again without checks."""
    chosen = {"family": "blocked", "eager_fetch": True, "scalar_stores": True, "split_k": 16}
    chosen |= {"vec": 4, "tile_m": 8, "depth": 8, "group_x": 8, "group_y": 8}
    for number, lengths in enumerate([(9, 19, 33), (21, 7, 65), (5, 18, 68), (6, 5, 9)]):
        size = dict(zip("mnk", lengths, strict=True))
        size |= {"a_transposed": number % 2, "b_transposed": int(number in (1, 2))}
        gpu, tile_n = as_kind(device, "dgpu"), 1 + number // 2
        check("gemm", gpu, queue, size, "float32", number, calls=1, tile_n=tile_n, **chosen)


def as_kind(device, kind):
    """The same device, for which the templates write a CPU's kernels or a GPU's."""
    width = 16 if kind == "cpu" else 1
    # A GPU's groups are kept small, because the simulator takes long over large ones.
    group = device.max_group_size if device.kind != "cpu" else min(device.max_group_size, 256)
    return replace(device, kind=kind, vector_width=width, max_group_size=group, compute_units=4)


def random_cases(name, seed, count, longest):
    """Sizes from 1 up, each with the values that pick one family of kernels."""
    rng = np.random.default_rng(seed)

    def length(most):
        value = int(np.exp(rng.uniform(0, np.log(most + 1))))
        return value if rng.random() < 0.6 else -(-value // 4) * 4

    families = [
        {"family": "matvec"},
        {"family": "vecmat"},
        {"family": "small"},
        {"family": "blocked", "local_tiles": "none"},
        {"family": "blocked", "local_tiles": ["single", "double"], "depth": 8, "tile_m": [2, 4]},
        {"family": "axpy"},
    ]
    for number in range(count):
        values, size = {}, {"height": length(longest), "width": length(longest)}
        if name == "gemm":
            values = {**families[number % 6], "group_x": [1, 4, 8, 32], "group_y": [1, 4, 8]}
            is_split = (number + number // 6) % 3 == 0 and values["family"] != "small"
            values["split_k"] = [4, 16] if is_split else 0
            size = {"m": length(longest), "n": length(longest), "k": length(longest)}
            size |= {"k": size["k"] + 5 * longest} if is_split else {}
            size |= {f"{side}_transposed": int(rng.random() < 0.4) for side in "ab"}
            if rng.random() < 0.4:
                size |= {"batch": 4, str(rng.choice(["a_repeats", "b_repeats"])): length(4)}
                size |= {"m": length(longest // 3), "n": length(longest // 3)}
            if values["family"] == "axpy":
                # In every other case, n spans more than one tile.
                wider = number // 6 % 2 * 260
                values |= {"vec": [1, 2], "tile_n": 1} if wider else {}
                size |= {"m": length(9), "n": size["n"] + wider, "b_transposed": 0}
        elif name == "reduction":
            summed = "width" if number % 2 else "height"
            size |= {"axis": number % 2, summed: length(60 * longest)}
            size |= {"batch": 3} if number % 6 == 0 else {}
            values = {"group": [1, 16, 64]}
        else:
            size[("height", "width")[number % 2]] = int(rng.choice([1, 2, 3, 3, 3, 4, 7, 16]))
            values = {"family": "narrow", "group_x": [1, 8], "group_y": [1, 4]}
        yield size, values


def check_random_shapes(name, device, queue, seed, count, longest):
    dtypes = catalog.resolve(name).dtypes
    kinds = ["cpu", "dgpu"] if device.kind == "cpu" else [device.kind]
    for number, (size, values) in enumerate(random_cases(name, seed, count, longest)):
        # In 24 cases, each of gemm's six families gets each kind and each dtype.
        kind = kinds[(number + number // 6) % len(kinds)]
        dtype = dtypes[(number // 4 + number // 12) % len(dtypes)]
        if values.get("family") == "axpy":
            if device.kind != "cpu":
                continue
            kind = "cpu"
        check(name, as_kind(device, kind), queue, size, dtype, seed + number, calls=1, **values)


if __name__ == "__main__":
    simulator, name = list_devices()[0], sys.argv[1]
    queue = open_queue(simulator)
    if sys.argv[2:]:
        check_random_shapes(name, simulator, queue, *map(int, sys.argv[2:]))
    else:
        check_structures(name, simulator, queue, simulator.memory)
        if name == "gemm":
            check_eager_parts(simulator, queue)
    print(f"checked on {simulator.name}")
