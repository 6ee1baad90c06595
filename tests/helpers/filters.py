"""Checks random configs of `convolution` and `separable`, with random options, against SciPy.

As a script it is the sample that Oclgrind watches.
"""

import sys

import numpy as np
from operations import as_kind
from scipy import ndimage

from tuner.frontends import catalog
from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem

BORDERS = ["constant", "nearest", "reflect", "mirror", "wrap"]
SPECIAL = [np.nan, np.inf, -np.inf]
DTYPES = ["float32", "uint8", "float64", "uint16", "uint8", "int16"]


def pixels(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return (100 * rng.standard_normal(shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_equals_scipy(out, image, weights, border="constant", cval=0, axes=(0, 1), note=""):
    """`axes` are the image's y and x."""
    shape = [1] * image.ndim
    shape[axes[0]], shape[axes[1]] = weights.shape
    wide, taps = image.astype(float), weights.astype(float).reshape(shape)
    exact = ndimage.correlate(wide, taps, mode=border, cval=cval)
    eps = max(np.finfo(x).eps for x in (weights.dtype, out.dtype) if x.kind == "f")
    finite, outside = (abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in (wide, cval))
    size = ndimage.correlate(finite, abs(taps), mode=border, cval=outside)
    slack = (sum(weights.shape) + 4) * eps * size
    if out.dtype.kind != "f":
        exact = np.nan_to_num(exact).clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        slack += 0.5
    assert out.shape == image.shape, note
    is_finite = np.isfinite(exact)
    assert np.array_equal(out[~is_finite], exact[~is_finite], equal_nan=True), note
    assert (abs(out[is_finite] - exact[is_finite]) <= slack[is_finite]).all(), note


def with_holes(rng, image, taps):
    """Puts NaNs and infinities into a float image, and zeros and tiny values into the filters."""
    if image.dtype.kind == "f":
        count = 1 + int(image.size * rng.choice([0.002, 0.03]))
        image.flat[rng.integers(image.size, size=count)] = rng.choice(SPECIAL, count)
    for weights in taps.values():
        weights[rng.random(weights.shape) < rng.choice([0, 0.4, 0.4, 0.4])] = 0
    # Beside a tiny weight alone, SciPy's sum is 0 and no tolerance is left.
    if (weights := taps.get("weights")) is not None and np.count_nonzero(weights) > 1:
        weights[weights == 0] = rng.choice([0, 1e-20])


def random_case(name, number, rng, longest):
    """Returns a size, a dtype, and values that pick one shape of the template."""
    most_taps = 62 if name == "separable" else 31
    if longest < 50 or number % 8:
        most_taps = rng.choice([3, 5, 5, 8])
    size = {
        "height": int(rng.integers(1, longest // 2)),
        "width": int(rng.choice([rng.integers(1, 5), rng.integers(1, longest), longest, longest])),
        "filter": int(rng.integers(1, most_taps + 1)),
        "filter_width": int(rng.integers(most_taps + 1)),
        "channels": int(rng.choice([1, 2, 3, 3, 4])),
        "batch": int(rng.choice([1, 1, 2])),
        "border": BORDERS[number % 5],
        "out_dtype": str(rng.choice(["usual", "usual", "float32", "uint8", "int16", "uint16"])),
    }
    values = {"tile_y": [1, 2, 4]}
    if name == "separable":
        family = ["local", "two_passes", "registers"][number % 3 if most_taps < 9 else number % 2]
        values |= {"family": family, "group": [1, 16, 64], "tile_x": [1, 2, 4, 16]}
    else:
        values |= {"group_x": [1, 4], "group_y": [1, 2], "tile_x": [1, 2], "read_from": "buffer"}
        values |= {
            "local_tile": ["none", "none", "padded"][number % 3],
            "interior": number % 4 != 1,
        }
        if number % 12 == 5:
            size |= {"channels": 1, "batch": 1}
            values |= {"read_from": "image", "interior": False}
    return size, DTYPES[number // 2 % 6] if number % 12 != 5 else "uint8", values


def check_random_filters(name, device, queue, seed, count, longest):
    space, rng = catalog.resolve(name), np.random.default_rng(seed)
    own_rng = np.random.default_rng(seed)
    kinds = ["cpu", "dgpu"] if device.kind == "cpu" else [device.kind]
    for number in range(seed * count, (seed + 1) * count):
        size, dtype, values = random_case(name, number, rng, longest)
        dtype = "float32" if dtype == "float64" and not device.float64 else dtype
        kind = kinds[int(rng.integers(len(kinds)))]
        problem = Problem(space, space.size(size, dtype), as_kind(device, kind), "kernel")
        domain = problem.narrowed(values)
        config = domain.config(domain.draw(rng, 1)[0])
        plan, cval = problem.plan(config), float(rng.choice([0, -3.5, 40]))
        first, *filters, last = problem.buffers
        taps = {b.name: (rng.random(b.shape) * 3 - 1).astype(b.dtype) / b.count for b in filters}
        image, out = pixels(rng, first.shape, first.dtype), np.full(last.shape, 99, last.dtype)
        program, axes = Program(queue, plan), (1, 2) if size["batch"] > 1 else (0, 1)
        for has_holes in (False, True):
            if has_holes:
                with_holes(own_rng, image, taps)
                if "f" in (image.dtype.kind, out.dtype.kind):
                    cval = float(own_rng.choice([cval, *SPECIAL]))
            arrays = {"image": image, **taps, "out": out}
            given = program.given({"cval": np.float64(cval)})
            Runner(queue, 1).call(given, plan, arrays, keep=False)
            weights = taps["weights"] if name == "convolution" else np.outer(*taps.values())
            note = (size, dtype, kind, config, cval, has_holes)
            assert_equals_scipy(out, image, weights, size["border"], cval, axes, note)


if __name__ == "__main__":
    simulator = list_devices()[0]
    check_random_filters(sys.argv[1], simulator, open_queue(simulator), *map(int, sys.argv[2:]))
    print(f"checked on {simulator.name}")
