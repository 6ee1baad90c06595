"""Spaces from one line go through search, lookup, overlap, export and compare as any other."""

import re
import sys

import numpy as np
import pyopencl.array
import pytest
from headers import run_headers
from one_line import call
from scipy import ndimage
from support import cltune, cltune_json, store

import tuner
from tuner.opencl.discovery import open_queue
from tuner.space.fingerprint import check_key, geometry_key
from tuner.space.problem import Problem

X, Y = np.random.default_rng(0).random((2, 37, 52), np.float32)
FIVE = "out = (u[-1,0] + u[1,0] + u[0,-1] + u[0,1]) / 4"
CROSS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4


def ramp(**changes):
    return tuner.elementwise("out = fmax(a * x + y, 0)", scalars={"a": np.float32(1)}, **changes)


def test_search_then_call_by_position_or_by_name(device):
    result = tuner.search(ramp(), device=device, size=X.shape, objective="kernel", trials=3)
    assert all(trial.right for trial in result.trials) and "weak" not in str(result)
    tuned, expected = tuner.load(ramp(), device=device, exact=True), np.maximum(Y - 2 * X, 0)
    for got in (tuned(X, Y, a=-2), tuned(y=Y, x=X, a=-2), tuned(Y, x=X, a=-2)):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    # A default comes back after a call with another value.
    np.testing.assert_allclose(tuned(X, Y), X + Y)
    x, y = (pyopencl.array.to_device(tuned.queue, each) for each in (X, Y))
    np.testing.assert_allclose(tuned(x, y=y, a=-2).get(), expected, atol=1e-6)
    assert len(tuner.compare(ramp()).devices) == 1
    for arrays, named, message in (
        ((X,), {"z": Y}, "takes the arrays (x, y)"),
        ((X, Y), {"y": Y}, "Give it once"),
    ):
        with pytest.raises(tuner.RequestError, match=re.escape(message)):
            tuned(*arrays, **named)


def test_broadcasting_other_types_and_a_change_in_place(device):
    photo, gain = (X[..., None] * [255, 99, 9]).astype(np.uint8), np.float32([1, 2, 0.5])
    scale = tuner.load(tuner.elementwise("out = rint(x * gain)"), device=device)
    np.testing.assert_array_equal(scale(photo, gain), np.rint(photo * gain), strict=True)
    # A Python number takes on the array's type.
    np.testing.assert_array_equal(tuner.load("add", device=device)(X, 0.5), X + 0.5, strict=True)
    out = pyopencl.array.empty(scale.queue, photo.shape, np.uint8)
    scale(pyopencl.array.to_device(scale.queue, photo), gain, out=out)
    np.testing.assert_array_equal(out.get(), np.rint(photo * gain))
    add_to, total = (
        tuner.load(tuner.elementwise("out += x"), device=device),
        np.ones((4, 6, 10), "f4"),
    )
    assert add_to(X[0, :5], out=total[..., ::2]).base is total
    np.testing.assert_array_equal(total[3, 5], np.ravel([1 + X[0, :5], [1] * 5], "F"))
    with pytest.raises(tuner.RequestError, match="out is changed in place, so it must have"):
        add_to(X[0], X)


def test_a_count_a_shape_or_test_data_gives_the_size_of_such_a_call(device):
    assert ramp().size(2**20).text == ramp().size((4, 512, 512)).text == "height=1024,width=1024"
    assert tuner.reduce("x", axis=0).size().optional == {"axis": 0}
    assert tuner.reduce("x", axis=1).size("3x5x7").text == "height=5,width=7,axis=0,batch=3"
    inputs = {"x": (X * 255).astype("u1"), "y": Y[0]}
    result = tuner.search(ramp(), device=device, inputs=inputs, objective="kernel", trials=1)
    assert str(result.size) == "height=37,width=52,y_repeats=2,y_dtype=float32 uint8"
    got = tuner.load(ramp(), device=device, exact=True)(**inputs)
    np.testing.assert_allclose(got, inputs["x"] + Y[0], 1e-6)


@pytest.mark.soak
def test_the_users_reference_decides(device):
    right = ramp(reference=lambda a, x, y: np.maximum(a * x + y, 0))
    np.testing.assert_allclose(tuner.load(right, device=device)(X, Y[0]), X + Y[0])
    wrong = tuner.reduce("x * y", axis=0, reference=lambda x, y, axis: (x + y).sum(axis))
    with pytest.raises(tuner.NotTunedError), pytest.warns(RuntimeWarning, match="wrong"):
        tuner.load(wrong, device=device)(X, Y)


@pytest.mark.parametrize(
    ("space", "dtype", "built_in", "size", "learnt", "expected"),
    [
        (
            tuner.elementwise("out = x > 9"),
            "uint8",
            "add",
            None,
            {"vec": 4, "items": 8},
            {"vec": 16, "items": 8},
        ),
        (tuner.reduce("x * y"), "float32", "reduction", None, {"accumulators": 8}, {}),
        (tuner.stencil(FIVE), "float32", "convolution", "4096x4096x3", {"vec": 8, "tile_y": 2}, {}),
    ],
)
def test_it_starts_from_what_a_built_in_space_learnt(
    device, db, space, dtype, built_in, size, learnt, expected
):
    assert tuner.best(space, device=device, dtype=dtype).match == "default"
    store(db, built_in, device, size, ({**learnt, "memory_in": "map"}, 1.0))
    found = tuner.best(space, device=device, dtype=dtype)
    assert (found.match, found.is_exact) == ("built_in", False)
    assert found.config.items() >= {**learnt, **expected, "memory_in": "map"}.items()


def test_a_search_tries_the_built_in_winner_early(device, db):
    store(db, "add", device, X.shape, ({"vec": 8, "items": 16}, 1.0), objective="kernel")
    result = tuner.search(ramp(), device=device, size=X.shape, objective="kernel", trials=3)
    assert (8, 16) in [(trial.config["vec"], trial.config["items"]) for trial in result.trials]


def test_chunks_give_the_same_result_and_never_cut_a_wrapped_border(device):
    u = np.random.default_rng(0).random((700, 400), np.float32)
    smooth = tuner.load(
        tuner.stencil(FIVE, border="mirror", steps=3), device=device, config={"chunks": 4}
    )
    for border, chunks in (("mirror", 4), ("wrap", 1)):
        expected = u.astype(float)
        for _ in range(3):
            expected = ndimage.correlate(expected, CROSS, mode=border)
        np.testing.assert_allclose(smooth(u, border=border), expected, 1e-5)
        assert smooth.found.config["chunks"] == chunks
    peak = tuner.load(tuner.reduce("x - y", "min"), device=device, config={"chunks": 4})
    assert (peak(u, u[::-1].copy()), peak.found.config["chunks"]) == ((u - u[::-1]).min(), 4)


@pytest.mark.parametrize(
    ("space", "inputs", "expected"),
    [
        (ramp(), {"x": X, "y": Y, "a": -2}, np.maximum(Y - 2 * X, 0)),
        (tuner.reduce("x", types={"out": "int16"}), {"x": X}, np.int16(X.sum())),
        (tuner.reduce("x > 0.5", axis=0), {"x": X}, (X > 0.5).sum(0)),
        (
            tuner.stencil(FIVE, steps=2),
            {"u": X, "cval": 1},
            ndimage.correlate(
                ndimage.correlate(X, CROSS, mode="constant", cval=1), CROSS, mode="constant", cval=1
            ),
        ),
    ],
    ids=["elementwise", "converted", "reduce", "stencil"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="tests/portable builds headers elsewhere")
@pytest.mark.soak
def test_a_header_for_any_size(device, tmp_path, space, inputs, expected):
    tuner.export(space, device="all", size="any", name="own", out=tmp_path / "own.h")
    problem = Problem(space, space.size(X.shape), device, "call")
    (got,) = run_headers(tmp_path, "c", problem, ["own"], [inputs], any_size=True).values()
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.soak
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.skipif(sys.platform != "linux", reason="tests/portable builds headers elsewhere")
def test_a_header_has_the_exact_border_value(device, tmp_path, dtype):
    space, u = tuner.stencil("out = u[0,-1]", dtypes=[dtype]), np.zeros((3, 5), dtype)
    tuner.export(space, device="all", size="any", name="own", out=tmp_path / "own.h")
    problem, inputs = (
        Problem(space, space.size(u.shape), device, "call"),
        {"u": u, "cval": 2**31 - 1},
    )
    (got,) = run_headers(tmp_path, "c", problem, ["own"], [inputs], any_size=True).values()
    assert np.ravel(got)[:2].tolist() == [2**31 - 1, 0]


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="tests/portable builds headers elsewhere")
def test_a_header_refuses_a_python_int_that_would_be_cut(device, tmp_path):
    space = tuner.elementwise("out = x * k", scalars={"k": 2}, dtypes=["uint8"])
    tuner.export(space, device="all", size="any", name="own", out=tmp_path / "own.h")
    x = np.ones((3, 5), "u1")
    problem = Problem(space, space.size(x.shape), device, "call")

    def run(k):
        return run_headers(tmp_path, "c", problem, ["own"], [{"x": x, "k": k}], any_size=True)

    assert np.ravel([*run(255).values()]).tolist() == [255] * 15
    with pytest.raises(AssertionError, match="-30"):
        run(300)


def test_a_passed_check_is_found_again_by_the_same_line(device):
    def keys(space):
        return check_key(space), geometry_key(space)

    before = keys(used := ramp())
    call(used, device, open_queue(device), [X, Y.astype("u1")], lambda problem: problem.default)
    assert keys(used) == keys(ramp()) == before != keys(ramp(rtol=0.1))


def test_a_header_has_one_type_for_each_array():
    with pytest.raises(tuner.RequestError, match="y_dtype changes the type of y"):
        tuner.export(ramp(), device="all", size="any", include={"y_dtype": "uint8,int16"})


def test_a_toml_file_holds_a_line(device, tmp_path):
    path = tmp_path / "heat.toml"
    text = """kind = "stencil"
line = '''
float around = u[-1] + u[1];  // the rod's neighbours
out = u + rate * (around - two * u);
'''
border = "nearest"
[scalars]
two = 2
rate = { dtype = "float32", default = 0.25, test_values = [0.1] }
"""
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    request = ["--space", path, "--device", device.index, "--size", "500,steps=2"]
    assert (
        cltune_json("search", *request, "--trials", 2, "--objective", "kernel")["space"] == "heat"
    )
    expected = ndimage.correlate1d(X[0], [0.5, 0, 0.5], mode="nearest")
    np.testing.assert_allclose(tuner.load(path, device=device)(X[0], rate=0.5), expected, atol=1e-6)
    path.write_text(text.replace("border", "boarder"))
    assert "Did you mean 'border'" in cltune("search", *request, status=2).stderr


@pytest.mark.parametrize(
    ("kind", "line", "options", "message"),
    [
        ("elementwise", "", {}, "assigns to no array"),
        ("elementwise", "x + y", {}, "assigns to no array"),
        ("elementwise", "out = 1", {}, "reads no array"),
        (
            "elementwise",
            "out = x;\nlow = (x + 1;",
            {},
            "never closed. Check its brackets.\n    low = (x + 1;",
        ),
        ("elementwise", "out[i] = x[i]", {}, "Assign to an array without subscripts"),
        ("elementwise", "out = x ** 2", {}, "and not Python"),
        ("elementwise", "out = x \N{MINUS SIGN} 1", {}, "which is not OpenCL C"),
        ("elementwise", "return x", {}, "has a return"),
        ("elementwise", "out = b * x", {"scalars": {"a": 1}}, "does not use the scalar 'a'"),
        ("elementwise", "a = x", {"scalars": {"a": 1}}, "assigns to the scalar a"),
        ("elementwise", "out = x", {"types": {"put": "u1"}}, "Did you mean 'out'"),
        ("elementwise", "out = x", {"types": {"x": "complex64"}}, "x cannot be complex64"),
        ("elementwise", "out = x * width", {}, "'width' is already in use"),
        ("elementwise", "out = x" + " + x" * 6000, {}, "over 20,000 characters"),
        ("reduce", "d = x - y; d * d", {}, "Declare a variable"),
        ("reduce", "x", {"op": "mean"}, "op cannot be 'mean'"),
        ("stencil", "out = u", {}, "has no offset"),
        ("stencil", "out = u[-1] + u[0,1]", {}, "mixes 1 and 2 offsets"),
        ("stencil", "out = u[-1][0]", {}, "as in u[-1,0]"),
        ("stencil", "out = u[i - 1]", {}, "whole numbers as offsets"),
        ("stencil", "out = u[32]", {}, "reaches too far"),
        ("stencil", "u = u[-1] + u[1]", {}, "writes u while its neighbours are read"),
        ("stencil", "out = u[1]", {"border": "edge"}, "border cannot be 'edge'"),
        ("stencil", "out = u[1]", {"swap": {"out": "u"}}, "'out', which is no input"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(kind, line, options, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        getattr(tuner, kind)(line, **options)


@pytest.mark.parametrize(
    ("line", "preamble", "place", "shown"),
    [
        (
            "float t = u;\nout = t + * u[0,-1] * 0.5",
            "",
            "your code, line 2",
            "out = t + * u[0,-1] * 0.5",
        ),
        (
            "out = f(u[1,0])",
            "float f(float v)\n{\n  return w;\n}",
            "your preamble, line 3",
            "return w;",
        ),
    ],
)
def test_a_compilers_error_points_to_the_line(device, line, preamble, place, shown):
    with pytest.raises(tuner.RequestError) as caught:
        tuner.load(tuner.stencil(line, preamble=preamble), device=device)(X)
    assert place in str(caught.value) and str(caught.value).endswith(f"\n    {shown}")
