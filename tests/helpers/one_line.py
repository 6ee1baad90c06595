"""Checks random configs of spaces from one line, at random shapes, against NumPy and SciPy.

As a script it is the sample that Oclgrind watches.
"""

import sys

import numpy as np
from filters import BORDERS
from operations import as_kind
from scipy import ndimage

import tuner
from tuner.opencl.direct import pool_of
from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.call import PreparedCall
from tuner.space.layout import Layout, arrange
from tuner.space.problem import Problem
from tuner.space.scalars import take_scalars

NUMBERS = ["float32", "uint8", "float64", "int16", "int32", "int8", "uint16", "int64", "float16"]


def call(space, device, queue, inputs, choose, **options):
    """As `tuner.load` would call it, with no check. `choose` gives the config for a problem."""
    scalars = take_scalars(space.scalars, options)
    layouts = [Layout(at, x.shape, x.strides, x.dtype) for at, x in enumerate(inputs)]
    arranged = arrange(space, layouts, None, options)
    problem = Problem(space, arranged.size, device, "kernel")
    plan = problem.plan(choose(problem))
    prepared = PreparedCall(space, arranged, layouts)
    results, arrays = prepared.on_host(inputs, None, pool_of(queue, not device.shares_host))
    (runner := Runner(queue, 1)).call(Program(queue, plan).given(scalars), plan, arrays)
    runner.release()
    prepared.completed(results, arrays, None)
    return [results[name] for name in prepared.outputs]


def any_config(rng, **values):
    def choose(problem):
        domain = problem.narrowed({k: x for k, x in values.items() if k in problem.choices})
        return domain.config(domain.draw(rng, 1)[0])

    return choose


def small_numbers(rng, shape, dtype):
    """Whole numbers, whose sums and products are exact in every type and order."""
    least = 0 if np.dtype(dtype).kind == "u" else -5
    return np.asarray(rng.integers(least, 11, shape), dtype)


def random_shape(rng, rank, longest):
    lengths = [*rng.choice([1, 2, 3, 5, 8], rank - 1), rng.choice([1, 3, 16, longest, longest + 1])]
    return tuple(map(int, lengths))


def check_elementwise(device, queue, rng, number, longest):
    shape = random_shape(rng, 1 + number % 4, longest)
    parts = [tuple(1 if rng.random() < 0.4 else n for n in shape)[rng.integers(2) :] for _ in "xy"]
    if number % 3 == 0:
        parts = [shape, shape]
    x, y, total = (small_numbers(rng, own, rng.choice(NUMBERS)) for own in (*parts, shape))
    space = tuner.elementwise(
        "total += x * y; larger = x > y ? x : y; is_odd = (int)x & 1",
        types={"larger": "float32", "is_odd": "bool"},
    )
    wide = [np.broadcast_to(each, shape).astype(int) for each in (total, x, y)]
    expected = [
        (wide[0] + wide[1] * wide[2]).astype(total.dtype),
        np.maximum(*wide[1:]),
        wide[1] & 1,
    ]
    choose = any_config(rng, group=[1, 16], items=[1, 2, 4])
    got = call(space, device, queue, [total, x, y], choose)
    assert got[0] is total
    for own, right in zip(got, expected, strict=True):
        np.testing.assert_array_equal(own, right, strict=False)


def check_reduce(device, queue, rng, number, longest):
    op = ["sum", "min", "max", "argmax", "argmin"][number % 5]
    shape = random_shape(rng, 1 + number // 3 % 3, longest)
    if number % 2:
        shape = (shape[-1] * 9, *shape[:-1])
    axis = [None, 0, -1, tuple(range(len(shape)))[1:] or None][rng.integers(4)]
    if op.startswith("arg") and isinstance(axis, tuple):
        axis = axis[0]
    x = small_numbers(rng, shape, NUMBERS[number // 2 % 9])
    y = small_numbers(rng, shape[rng.integers(2) :], rng.choice(NUMBERS))
    if x.dtype.kind == "f" and op != "sum" and number % 4 == 1:
        x.flat[x.size // 2] = np.nan
    line, inputs, terms = (
        ("x * y", [x, y], x.astype(float) * y) if rng.random() < 0.5 else ("x", [x], x)
    )
    choose = any_config(rng, group=[1, 16, 64], groups_per_unit=[1, 4])
    (got,) = call(tuner.reduce(line, op), device, queue, inputs, choose, axis=axis)
    np.testing.assert_array_equal(got, getattr(terms.astype(float), op)(axis))
    assert np.shape(got) == terms.sum(axis).shape


def check_stencil(device, queue, rng, number, longest):
    rank, border = 1 + number % 3, BORDERS[number % 5]
    dtype = ["float32", "int32", "float64", "int16"][number % 4]
    shape, steps = random_shape(rng, rank, longest), int(rng.choice([1, 1, 2, 3]))
    weights = np.zeros((5,) * rank, int)
    weights.flat[rng.integers(weights.size, size=4)] = rng.choice([-2, -1, 1, 2], 4)
    taps = (f"{weights[*at]} * u[{','.join(map(str, at - 2))}]" for at in np.argwhere(weights))
    adds_up = number % 7 == 0
    line = f"out = {' + '.join(taps)} + f"
    space = tuner.stencil(f"{line}; total += out" if adds_up else line, border="mirror")
    u, f, total = (small_numbers(rng, shape, dtype) for _ in range(3))
    expected, expected_total = u.astype(float), total.astype(float)
    for _ in range(steps):
        expected = ndimage.correlate(expected, weights, mode=border, cval=3) + f
        expected_total += expected
    small = {"group_x": [1, 4, 8], **({"group_y": [1, 2], "tile_y": [1, 2, 4]} if rank > 1 else {})}
    inputs = [u, f, total] if adds_up else [u, f]
    options = {"border": border, "cval": 3, "steps": steps}
    got = call(space, device, queue, inputs, any_config(rng, **small), **options)
    np.testing.assert_array_equal(got[-1], expected)
    assert not adds_up or np.array_equal(total, expected_total)


CHECKS = {"elementwise": check_elementwise, "reduce": check_reduce, "stencil": check_stencil}


def check_random_lines(name, device, queue, seed, count, longest):
    rng = np.random.default_rng(seed)
    kinds = ["cpu", "dgpu"] if device.kind == "cpu" else [device.kind]
    for number in range(seed * count, (seed + 1) * count):
        CHECKS[name](as_kind(device, kinds[rng.integers(len(kinds))]), queue, rng, number, longest)


if __name__ == "__main__":
    simulator = list_devices()[0]
    check_random_lines(sys.argv[1], simulator, open_queue(simulator), *map(int, sys.argv[2:]))
    print(f"checked on {simulator.name}")
