"""Named scalars: their values, and their way into calls, streams and references."""

import re

import numpy as np
import pyopencl.array as cla
import pytest
from calls import everywhere
from pyopencl import cltypes

import tuner
from tuner.opencl import program

AXPY = """
__kernel void axpy(__global float *y, __global const float *x, float a, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] += (IGNORES ? 1 : a) * x[i];
}
"""
X, Y = np.random.default_rng(0).random((2, 1000), np.float32)
PAIR = np.dtype([("count", "i4"), ("scale", "f4", 2)])


def axpy(scalar, **changes):
    arguments = {
        "args": [tuner.InOut(Y), tuner.In(X), scalar, np.int32(X.size)],
        "params": {"IGNORES": [0]},
        "reference": lambda y, x, a: y + a * x,
    }
    return tuner.define(source=AXPY, kernel="axpy", global_size=X.size, **arguments | changes)


def test_a_call_and_a_stream_set_a_scalar_and_compile_nothing(device, monkeypatch):
    space = axpy(tuner.Scalar("a", np.float32(3)))
    result = tuner.search(space, device=device, trials=1, memory="copy")
    assert "(arg0, arg1, a=3.0)" in str(result)
    tuned = tuner.load(space, device=device, exact=True)
    x, y = cla.to_device(tuned.queue, X), cla.to_device(tuned.queue, Y)
    np.testing.assert_allclose(tuned(Y.copy(), X), Y + 3 * X, rtol=1e-6)
    monkeypatch.setattr(program, "build", None)
    for keywords, a in [({"a": 0.5}, 0.5), ({}, 3), ({"a": np.float64(-2)}, -2), ({"a": 7}, 7)]:
        np.testing.assert_allclose(tuned(Y.copy(), X, **keywords), Y + a * X, atol=1e-6)
        y.set(Y)
        np.testing.assert_allclose(tuned(y, x, **keywords).get(), Y + a * X, atol=1e-6)
    with tuned.stream(arg1=X, a=5) as stream:
        for keywords, a in [({"a": 2}, 2), ({}, 5)]:
            with stream.write() as frame:
                frame[...] = Y
            with stream.read(**keywords) as got:
                np.testing.assert_allclose(got, Y + a * X, rtol=1e-6)
    with pytest.raises(TypeError, match=r"no argument 'b'.*out, size, a"):
        tuned(Y.copy(), X, b=1)


@pytest.mark.parametrize("reference", [lambda a, y, x: y + a * x, None])
def test_a_variant_that_ignores_a_scalar_fails_at_a_test_value(device, reference):
    options = {"params": {"IGNORES": [0, 1]}, "reference": reference}
    space = axpy(tuner.Scalar("a", np.float32(1), test_values=[0.25]), **options)
    with pytest.raises(tuner.NotTunedError, match=r"your config IGNORES=1.*With a=0.25: arg0"):
        tuner.load(space, device=device, config={"IGNORES": 1})(Y.copy(), X)


def test_chunks_get_the_scalars(device, queue, tmp_path):
    space = tuner.Space(
        "axpy",
        source=AXPY,
        params={"IGNORES": [0]},
        dims={"n": 2**18},
        buffers=[tuner.Buffer("y", "inout", "n"), tuner.Buffer("x", "in", "n")],
        launches=[
            tuner.Launch("axpy", args=["y", "x", tuner.Scalar("a", 3.0), "n"], global_size="n")
        ],
        reference=lambda y, x, **scalars: y + scalars["a"] * x,
        any_size=True,
        split=tuner.Split("n"),
    )
    x = np.resize(X, 2**18)
    config = {"chunks": 4, "memory_in": "pinned"}
    tuned = tuner.load(space, device=device, config=config)
    np.testing.assert_array_equal(tuned(x.copy(), x, a=-1), 0)
    assert (tuned.found.match, tuned.found.config) == ("given", {"IGNORES": 0, **config})
    text = tuner.export(space, device=device, config=config).text
    assert (
        "axpy_run(axpy_state *state, float *y_array, const float *x_array, float a_value)" in text
    )


BY_VALUE = """
typedef struct { int count; float scale[2]; } Pair;
__kernel void values(__global float *y, float3 v, Pair pair, float2 z, uchar small, long large,
                     int2 fixed, Pair other, __global const float *missing)
{
    y[0] = v.x + 10 * v.y + 100 * v.z;
    y[1] = pair.count * pair.scale[0] + pair.scale[1];
    y[2] = z.x - z.y;
    y[3] = small + (large >> 40);
    y[4] = fixed.x * fixed.y + other.count + other.scale[1] + (missing ? 1000 : 0);
}
"""


@pytest.mark.parametrize("language", ["c", "c++"])
def test_vectors_structs_and_null_by_value(device, queue, tmp_path, language):
    args = [
        tuner.Out(np.empty(5, np.float32)),
        tuner.Scalar("v", np.array([1, 2, 3], np.float32)),
        tuner.Scalar("pair", np.array((2, [3, 4]), PAIR)),
        tuner.Scalar("z", np.complex64(5 + 1j)),
        tuner.Scalar("small", np.uint8(200)),
        tuner.Scalar("large", np.int64(2**41)),
        cltypes.make_int2(6, 7),
        np.array([(1, [0, 8])], PAIR),
        None,
    ]
    space = tuner.define(source=BY_VALUE, kernel="values", args=args, global_size=1)
    changed = {"v": (4, 5, 6), "pair": {"count": 5}, "z": 2j, "small": 1, "large": -(2**42)}
    results = everywhere(space, queue, device, ["copy"], [{}, changed], tmp_path, language)
    for _, given, got in results:
        assert got.tolist() == ([654, 19, -2, -3, 51] if given else [321, 10, 4, 202, 51])


@pytest.mark.parametrize(
    ("default", "value", "message"),
    [
        (np.int32(1), 2.5, "a value that int32 can hold"),
        (np.int32(1), 2**31, "a value that int32 can hold"),
        pytest.param(np.int64(1), 10**400, "Give a number", id="huge"),
        (np.uint8(1), -1, "a value that uint8 can hold"),
        (np.float32(1), 1e60, "a value that float32 can hold"),
        (np.float32(1), "3", "Give a number"),
        (np.float32(1), None, "Give a number"),
        (np.float32(1), 1j, "Give a number"),
        (np.float32(1), [1, 2], "Give a number"),
        (np.ones(4, np.float32), [1, 2], "Give 4 values"),
        (np.zeros((), PAIR), {"cuont": 1}, "Did you mean 'count'?"),
        (np.zeros((), PAIR), {"scale": 1}, "Give 2 numbers"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(default, value, message):
    with pytest.raises(tuner.RequestError, match=f"scalar a cannot be .*{re.escape(message)}"):
        tuner.Scalar("a", default).converted(value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tuner.Scalar("out", 1), "cannot have the name 'out'"),
        (lambda: tuner.Scalar("a", np.ones(5)), "Give a NumPy number, vector or struct"),
        (lambda: tuner.Scalar("a", 1, test_values=range(17)), "at most 16"),
        (lambda: axpy(tuner.Scalar("IGNORES", 1)), "already in use"),
        (lambda: axpy(tuner.Scalar("a", 1), scalars=[tuner.Scalar("a", 2)]), "in two ways"),
        (lambda: axpy("float32(v)", scalars=[tuner.Scalar("v", np.ones(2))]), "no real number"),
        (lambda: axpy("a"), "no buffer, dimension or named scalar"),
    ],
)
def test_mistakes_in_a_declaration_are_named(make, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"IGNORE": 0}}, "Did you mean 'IGNORES'?"),
        ({"config": {"IGNORES": 7}}, "Choose from 0, 1"),
        ({"config": {"IGNORES": 1}}, "constraint 1 rules out IGNORES=1"),
        ({"config": {"memory_in": "fast"}}, "memory_in cannot be 'fast'"),
        ({"config": {}, "exact": True}, "Leave out exact and tune"),
    ],
)
def test_a_config_that_cannot_run_is_refused(device, options, message):
    space = axpy(tuner.Scalar("a", 3.0), params={"IGNORES": [0, 1]}, constraints=["not IGNORES"])
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.load(space, device=device, **options)(Y.copy(), X)
