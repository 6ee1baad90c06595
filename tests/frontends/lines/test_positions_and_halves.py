"""`argmin` and `argmax`, short rows, and arrays of float16."""

import numpy as np
import pytest
from one_line import any_config, call
from operations import as_kind
from scipy import ndimage
from support import soak_except

import tuner
from tuner.space.problem import Problem

RNG = np.random.default_rng(0)
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.fixture(params=soak_except(["cpu", "dgpu"], "cpu"))
def run(request, device, queue):
    """With the default config of that kind of device, and no check."""
    kind = as_kind(device, request.param)
    return lambda space, *inputs, **options: call(
        space, kind, queue, inputs, lambda problem: problem.default, **options
    )[0]


@pytest.mark.parametrize("op", ["argmin", "argmax"])
@pytest.mark.parametrize(
    "dtype",
    soak_except(
        ["float32", "float64", "float16", "int8", "uint32", "int64", "uint64", "bool"], "float64"
    ),
)
def test_ties_and_nan_give_numpys_position(run, op, dtype):
    if np.dtype(dtype).kind == "f":
        values = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1, np.finfo(dtype).tiny]
    elif dtype == "bool":
        values = [False, True]
    else:
        values = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1]
    # Each row has two of the values, each several times.
    pairs = np.array([(one, other) for one in values for other in values], dtype)
    rows = np.take_along_axis(pairs, (RNG.random((len(pairs), 70)) < 0.1).astype(int), 1)
    space = tuner.reduce("v", op)
    for array, axis in [
        (rows, 1),
        (rows.T.copy(), 0),
        (rows[:, :3], -1),
        (rows, None),
        (rows.T, None),
    ]:
        same(run(space, array, axis=axis), getattr(array, op)(axis))


@pytest.mark.parametrize("dtype", soak_except(["float32", "float64"], "float32"))
def test_the_first_of_equal_terms_wins_when_a_long_axis_is_split(device, queue, dtype):
    x = np.zeros((2, 50_000), dtype)
    x[:, [30_001, 30_002, 49_999]] = 1
    choose = any_config(RNG, group=[16], groups_per_unit=[32])
    for array, axis in [(x, 1), (x.T.copy(), 0), (x, None)]:
        (got,) = call(tuner.reduce("v", "argmax"), device, queue, [array], choose, axis=axis)
        same(got, np.asarray(array.argmax(axis)))


def test_a_position_from_a_checked_call(device):
    nearest = tuner.reduce("fabs(x - to)", "argmin", scalars={"to": 0.5})
    nearest, x = tuner.load(nearest, device=device), np.float32([[3, 1, 2], [1, 5, 2]])
    same(nearest(x, to=2), np.int64(2))
    with pytest.raises(tuner.RequestError, match="has no minimum along an empty axis"):
        nearest(x[:0])
    with pytest.raises(tuner.RequestError, match="an integer of 32 or 64 bits"):
        nearest(x, out_dtype="uint8")


@pytest.mark.parametrize("width", soak_except(range(1, 10), 3))
def test_short_rows_with_weights_that_repeat(run, width):
    x = RNG.integers(256, size=(7, 37, width), dtype=np.uint8)
    weights = RNG.integers(-5, 5, width).astype(np.float32)
    same(run(tuner.reduce("x * w"), x, weights, axis=-1), x @ weights)
    same(run(tuner.reduce("x", "max"), x, axis=-1), x.max(-1))


def test_a_reference_gets_repeated_weights_in_the_full_shape(device):
    space = tuner.reduce("x * w", axis=1, reference=lambda x, w, axis: np.einsum("ij,ij->i", x, w))
    x, weights = np.ones((50, 3), np.float32), np.float32([1, 2, 3])
    same(tuner.load(space, device=device)(x, weights), np.full(50, 6, np.float32))


def test_no_group_on_a_cpu_dwarfs_a_short_axis(device):
    space, cpu = tuner.reduce("x"), as_kind(device, "cpu")
    for dims, most_for_one in [("1000000x3,axis=1", "lanes"), ("3x1000000,axis=0", "rows")]:
        domain = Problem(space, space.size(dims), cpu, "kernel").domain
        for config in map(domain.config, domain.draw(RNG, 200)):
            shares = {"lanes": config["lanes"], "rows": config["group"] // config["lanes"]}
            assert shares[most_for_one] <= 3


def test_every_half_is_read_exactly(run):
    same(
        run(tuner.elementwise("out = x"), EVERY_HALF, out_dtype="float32"), EVERY_HALF.astype("f4")
    )


def test_a_half_is_rounded_as_in_numpy(run):
    finite = np.sort(EVERY_HALF[np.isfinite(EVERY_HALF)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    extremes = np.float32([65519.996, 65520, -65520, 1e38, np.inf, -np.inf, np.nan, 1e-45, -0.0])
    x = np.concatenate(
        [finite, ties, *(np.nextafter(ties, np.float32(to)) for to in (-1e9, 1e9)), extremes]
    )
    got = run(tuner.elementwise("out = x"), x, out_dtype="float16")
    with np.errstate(over="ignore"):
        same(got, x.astype("f2"))
    same(np.signbit(got[-1]), np.True_)


def test_a_double_is_rounded_only_once(run):
    finite = np.sort(EVERY_HALF[np.isfinite(EVERY_HALF)]).astype(np.float64)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([ties, ties * (1 + 2**-40), ties * (1 - 2**-40), [1e300, np.nan, 1e-300]])
    with np.errstate(over="ignore"):
        same(run(tuner.elementwise("out = x"), x, out_dtype="float16"), x.astype("f2"))
        same(run(tuner.reduce("x", "max"), x[:, None], axis=1, out_dtype="f2"), x.astype("f2"))


def test_halves_give_halves_unless_that_loses_a_value(run):
    x = RNG.integers(-20, 20, (5, 70)).astype(np.float16)
    same(run(tuner.elementwise("float d = x - y; out = d * 0.5"), x, x[0]), (x - x[0]) / 2)
    same(run(tuner.elementwise("out = x + y"), x, x.astype("f4")), 2 * x.astype("f4"))
    same(run(tuner.elementwise("out = x > 0 ? 70001 : 0"), x), np.float32(x > 0) * 70001)
    same(run(tuner.elementwise("out = x * a", scalars={"a": np.float16(2)}), x), x * 2)
    same(run(tuner.elementwise("x += 1"), x.copy()), x + 1)
    same(run(tuner.elementwise("out = t[i]"), x[0], np.arange(70)), x[0])
    same(run(tuner.reduce("x", "min"), x, axis=0), x.min(0))
    same(run(tuner.reduce("x"), np.full((2, 99), 1000, "f2"), axis=1), np.float32([99_000] * 2))


def test_a_stencil_of_halves_has_steps_and_a_border_value(device):
    x = RNG.integers(-20, 20, (5, 70)).astype(np.float16)
    expected = x.astype(float)
    for _ in range(2):
        expected = ndimage.correlate1d(expected, [1, 0, 1], mode="constant", cval=0.5)
    stencil = tuner.load(tuner.stencil("out = u[0,-1] + u[0,1]"), device=device)
    same(stencil(x, steps=2, cval=0.5), expected.astype("f2"))
