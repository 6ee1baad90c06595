"""Checks random lines with subscripts against NumPy, at random shapes, borders and configs.

As a script it is the sample that Oclgrind watches.
"""

import itertools
import sys

import numpy as np
from filters import BORDERS
from one_line import any_config, call, small_numbers
from operations import as_kind

import tuner
from tuner.opencl.discovery import list_devices, open_queue

NUMBERS = ["uint8", "float32", "int16", "float16", "uint8", "int64", "int32", "float64"]
CVAL = 7
# NumPy's names of SciPy's borders.
_PADDING = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def resolved(at, length, border):
    """Where NumPy's padding reads. It is periodic, so one period on each side is enough."""
    padded = np.pad(np.arange(length), 2 * length, _PADDING[border])
    if border == "nearest":
        return padded[np.clip(at, -1, length) + 2 * length]
    period = {"wrap": length, "reflect": 2 * length, "mirror": max(2 * length - 2, 1)}[border]
    return padded[at % period + 2 * length]


def read(array, subscripts, border, cval=CVAL):
    pairs = [*zip(np.broadcast_arrays(*subscripts), array.shape, strict=True)]
    if border != "constant":
        return array[*(resolved(at, length, border) for at, length in pairs)]
    inside = np.all([(at >= 0) & (at < length) for at, length in pairs], axis=0)
    return np.where(inside, array[*(np.clip(at, 0, length - 1) for at, length in pairs)], cval)


def _random_subscript(rng, name, length, is_linear):
    """C and Python read each of these alike. `d` is a loop's counter, and `v` an array."""
    shift, factor = rng.integers(-3, 4), rng.choice([2, 3, 4])
    linear = [
        *[name] * 3,
        f"{name} + {shift}",
        f"{factor} * {name}",
        f"{factor} * {name} + {abs(shift)}",
        f"{length} - 1 - {name}",
        f"{name} + d",
        f"{name} - k",
        f"{name} + k * 2 - d",
        f"{abs(shift)}",
    ]
    others = ["v", f"{name} + v", f"({name} >> 1)", f"{name} * {name} - 4", f"k * {name}", "big"]
    return str(rng.choice(linear if is_linear else linear + 2 * others))


def _some_variant(rng, is_on_a_gpu):
    def choose(problem):
        wanted = {
            "vector": rng.choice([1, 2, 4, 8, 16, 16]),
            "merge_x": rng.choice([1, 1, 2]),
            "merge_y": rng.choice([1, 1, 2]),
            "local_x": rng.choice([32, 64] if is_on_a_gpu else [1, 4]),
            "local_y": rng.choice([1, 2]),
            "local_z": 1,
        }
        assert "vector" in problem.choices
        offered = {name: int(x) for name, x in wanted.items() if name in problem.choices}
        # A long line may be too large to merge as well.
        unmerged = {**offered, **dict.fromkeys({"merge_x", "merge_y"} & offered.keys(), 1)}
        config = problem.from_stored({**problem.baseline, **offered})
        return config or problem.completed(unmerged)

    return choose


def check_subscripts(device, queue, rng, number, longest):
    index = [["y", "x"], ["i"], ["y", "x", "c"], ["y", "x"], ["n", "z", "y", "x"]][rng.integers(5)]
    border, op = BORDERS[number % 5], [None, None, "sum", None, "argmax", None][number % 6]
    shape = [int(n) for n in rng.choice([1, 2, 3, 5], len(index))]
    shape[-2 if "c" in index else -1] = int(rng.choice([3, 16, longest, longest + 1, longest]))
    # A table may have one more axis, for channels.
    names = [*index, "0"][: len(index) + (number % 3 == 0)]
    is_linear = number % 4 < 2
    reads = [
        [_random_subscript(rng, x, f"u_dim{axis}", is_linear) for axis, x in enumerate(names)]
        for _ in range(rng.integers(1, 3))
    ]
    factor = rng.choice([1, 1, 2, 4])
    own = [max(n * factor + rng.integers(-1, 2), 1) for n in shape]
    if "c" in index:
        own[-1] = rng.integers(1, 5)
    dtype = NUMBERS[number % len(NUMBERS)]
    u = small_numbers(rng, [*own, rng.integers(1, 5)][: len(names)], dtype)
    v_shape = [1 if rng.random() < 0.3 else n for n in shape]
    v = rng.integers(-longest, 2 * longest, v_shape).astype(rng.choice(["int16", "int32", "int64"]))
    big = rng.choice([-(2**62), -(2**32) + 1, -1, 0, 2, 2**31, 2**32, 2**63 - 1], shape)
    k = int(rng.integers(-2, 4))

    terms = " + ".join(f"u[{', '.join(each)}]" for each in reads)
    line = f"float s = k; for (int d = -1; d <= 1; d++) s += {terms}; "
    arrays = {"u": u, **{name: x for name, x in [("v", v), ("big", big)] if name in terms}}
    known = dict(zip(index, np.indices(shape), strict=True))
    known |= {f"u_dim{axis}": length for axis, length in enumerate(u.shape)}
    known |= {"v": v.astype(int), "big": big, "k": k}
    expected = np.full(shape, k, np.float64)
    for d, each in itertools.product([-1, 0, 1], reads):
        expected += read(u, [eval(text, {"d": d, **known}) for text in each], border)

    options = {"k": k, "border": border, "cval": CVAL, "shape": shape}
    if op:
        space = tuner.reduce(line + "s", op, index=index, scalars={"k": np.int32(0)})
        axes = [None, 0, -1, (0, -1) if op == "sum" and len(shape) > 1 else -1]
        options["axis"] = axes[rng.integers(4)]
        expected = getattr(expected, op)(options["axis"])
        choose = any_config(rng, group=[1, 16], groups_per_unit=[1, 4], accumulators=[1, 2])
    else:
        stored = ["int16", "float32", "float16"][number % 3]
        types, scalars = {"out": stored}, {"k": np.int32(0)}
        space = tuner.elementwise(line + "out = s", index=index, scalars=scalars, types=types)
        choose = _some_variant(rng, device.kind != "cpu")
    inputs = [arrays[buffer.name] for buffer in space.inputs]
    (got,) = call(space, device, queue, inputs, choose, **options)
    np.testing.assert_array_equal(got, expected, f"{line} {index} {options} {u.shape} {dtype}")


def check_random_subscripts(device, queue, seed, count, longest):
    rng = np.random.default_rng(seed)
    kinds = ["cpu", "cpu", "dgpu"] if device.kind == "cpu" else [device.kind]
    for number in range(seed * count, (seed + 1) * count):
        check_subscripts(as_kind(device, rng.choice(kinds)), queue, rng, number, longest)


if __name__ == "__main__":
    simulator = list_devices()[0]
    check_random_subscripts(simulator, open_queue(simulator), *map(int, sys.argv[1:]))
    print(f"checked on {simulator.name}")
