"""`define` with named dimensions, and test data that follows them."""

import re

import numpy as np
import pytest
from support import DOUBLE, doubling

import tuner

X = np.random.default_rng(0).random(640, np.float32) + 1
GATHER = """
__kernel void gather(__global const int *starts, __global const float *x, __global float *y, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] = log(x[starts[i]]) + starts[i + 1];
}
"""


def gather(**changes):
    starts = np.arange(101, dtype=np.int32) * 6
    arguments = {
        "args": [tuner.In(starts, "n + 1"), tuner.In(X, "m"), tuner.Out(X[:100]), "n"],
        "params": {"WG": [16]},
        "reference": lambda starts, x: np.log(x[starts[:-1]]) + starts[1:],
    }
    sizes = {"global_size": "n", "local_size": "WG"}
    return tuner.define(source=GATHER, kernel="gather", **arguments | sizes | changes)


@pytest.mark.parametrize(
    "fill", [None, lambda rng, n, m: {"arg0": rng.integers(m, size=n + 1)}], ids=["given", "fill"]
)
def test_dimensions_come_from_the_arrays_of_each_call(device, fill):
    space = gather(fill=fill)
    assert space.dims == {"n": 100, "m": 640}
    tuned = tuner.load(space, device=device)
    for n, m in [(7, 3), (1500, 20)]:
        starts, x = np.arange(n + 1, dtype=np.int32) % m, X[:m]
        np.testing.assert_allclose(tuned(starts, x), np.log(x[starts[:-1]]) + starts[1:], rtol=1e-5)


@pytest.mark.parametrize(
    ("axis", "length", "n"), [("2 * n + 1", 201, 100), ("n * n", 49, 7), ("n // 2", 50, 100)]
)
def test_an_axis_gives_its_dimension_if_only_one_value_fits(axis, length, n):
    buffers = [tuner.Buffer("x", "in", [axis]), tuner.Buffer("y", "out", "n")]
    launches = [tuner.Launch("twice", args=[], global_size=1)]
    space = tuner.Space("s", source=DOUBLE, dims={"n": 100}, buffers=buffers, launches=launches)
    assert space.size(arrays={"x": X[:length]}).dims == {"n": n}
    with pytest.raises(tuner.RequestError, match=re.escape(f"must have ({axis})")):
        space.size(arrays={"x": X[: length + 1]})


def test_a_winner_for_round_sizes_is_not_served_for_a_ragged_one(device):
    source = DOUBLE.replace("i < n", "i < (ROUND ? n & ~63 : n)")
    changes = {"args": [tuner.Out(X), tuner.In(X), "n"], "dims": {"n": 640}, "global_size": "n"}
    space = tuner.define(**doubling(source=source, params={"ROUND": [0, 1], "WG": [16]}, **changes))
    # The second time, the check at the round size is remembered from the first.
    for _ in range(2):
        tuned = tuner.load(space, device=device, config={"ROUND": 1})
        np.testing.assert_array_equal(tuned(X[:128]), 2 * X[:128])
        with pytest.raises(tuner.NotTunedError, match="n=100 float32, your config ROUND=1"):
            tuned(X[:100])


def test_data_with_an_order_is_checked_on_the_callers_own_until_a_size_is_ragged(device):
    source = DOUBLE.replace("2 * x[i]", "x[i] - x[0]").replace("i < n", "i < (n & ~15)")
    ordered = np.sort(X)
    changes = {"args": [tuner.Out(X), tuner.In(ordered, "n"), "n"], "global_size": "n"}
    space = tuner.define(**doubling(source=source, reference=lambda x: x - x.min(), **changes))
    tuned = tuner.load(space, device=device, config={})
    np.testing.assert_array_equal(tuned(ordered[:64]), ordered[:64] - ordered[0])
    with pytest.raises(tuner.NotTunedError, match=r"arg0\[\d+\] is nan"):
        tuned(ordered[:100])


def test_tuning_on_demand_takes_the_calls_data_and_not_drawn_values(device):
    source, ordered = DOUBLE.replace("2 * x[i]", "x[i] - x[0]"), np.sort(X)
    changes = {"args": [tuner.Out(X), tuner.In(ordered, "n"), "n"], "global_size": "n"}
    space = tuner.define(**doubling(source=source, reference=lambda x: x - x.min(), **changes))
    tuned = tuner.load(space, device=device, objective="kernel", tune=5)
    np.testing.assert_array_equal(tuned(ordered[:99]), ordered[:99] - ordered[0])
    assert tuned.found.match == "exact"


@pytest.mark.soak
def test_a_range_of_sizes(device):
    space = gather(fill=lambda rng, n, m: {"arg0": rng.integers(m, size=n + 1)})
    options = {"device": device, "objective": "kernel", "trials": 12}
    assert tuner.search(space, size="n=10..5000,m=640", **options).rule


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"args": [tuner.In(X, "n"), tuner.Out(X), np.int32(640)]}, 'Give "n" in its place'),
        ({"args": [tuner.Out(X)], "dims": {"h": 640, "w": 640}}, "could be h or w"),
        ({"args": [tuner.In(X, "n"), tuner.Out(X[:9], "n")]}, "must have (n) = (640,)"),
        ({"args": [tuner.Out(X, "n * m")]}, "do not tell the dimension n"),
        ({"fill": lambda rng: {"start": 1}}, "'start', which is no input"),
        ({"fill": lambda rng, n: {"arg0": np.ones(n)}}, "shape (9,), and it must have (10,)"),
        ({"fill": lambda rng: 5}, "must return a dict by name, or a tuple of arg0, arg1"),
        ({"fill": lambda rng, rows: 5}, "fill raised TypeError"),
    ],
)
def test_mistakes_are_named(device, changes, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.search(gather(**changes), device=device, size="n=9")
